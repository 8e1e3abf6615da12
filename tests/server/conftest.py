from dataclasses import replace

import anthropic
import httpx
import openai
import pytest

from caravan.chat.model import ChatModel
from caravan.config.schema import ModelConfig
from caravan.llama.grammar import GrammarCompiler
from caravan.server.app import create_app
from caravan.server.models import ServedModel
from tests.support.api import listening
from tests.support.gateway import ScriptedGateway
from tests.support.templates import real_template


@pytest.fixture(scope="session")
def served(small_model):
    return ServedModel.load(ModelConfig(model=str(small_model), name="small"), small_model)


@pytest.fixture(scope="session")
def thinker(served):
    """The same vocabulary under a template that has tools and thinking."""
    return replace(served, chat=ChatModel(served.vocabulary, real_template("Qwen-Qwen3-0.6B")))


@pytest.fixture(scope="session")
def vocabulary(served):
    return served.vocabulary


@pytest.fixture(scope="module")
def models(served):
    """A module overrides this to serve others."""
    return [served]


@pytest.fixture(scope="module")
def scripted(models):
    return ScriptedGateway(models)


@pytest.fixture(autouse=True)
def gateway(scripted):
    scripted.reset()
    return scripted


@pytest.fixture(scope="module")
def url(models, scripted):
    with listening(create_app(models, scripted)) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def prompt_text(gateway, vocabulary):
    """The latest prompt that reached the gateway."""
    return lambda: vocabulary.detokenize(gateway.sequence.prompt, special=True)


@pytest.fixture(scope="session")
def compiler(vocabulary):
    return GrammarCompiler(vocabulary)


@pytest.fixture
def allows(gateway, vocabulary, compiler):
    """Whether the latest request's grammar lets a reply begin with a text."""

    def check(text):
        grammar = compiler.compile(gateway.sequence.grammar)
        for token in vocabulary.tokenize(text):  # one at a time, so that a budget counts them
            if not grammar.accepts([token]):
                return False
            grammar.advance(token)
        return True

    return check
