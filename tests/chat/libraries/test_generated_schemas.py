"""Random replies to the schemas that pydantic and zod generate, checked by those libraries."""

import json
import subprocess
from itertools import islice
from pathlib import Path

import pytest

from caravan.chat.request import ChatRequest, Constraint, Named
from tests.chat.helpers import (
    TAGS,
    SmallVocabulary,
    babble,
    chat_model,
    parse,
    says,
    tool,
)
from tests.chat.libraries.pydantic_types import MODELS, WithDecimalPatterns
from tests.support.programs import find_program

WALKS = 3
ZOD_TYPES = [
    *(f"zod{version}-{group}" for version in "34" for group in ("optional", "choices")),
    *(f"zod{v}-{group}" for v in "34" for group in ("containers", "numbers", "strings")),
    *("zod3-converted", "zod4-ranges", "zod4-formats", "zod4-objects"),
]
NOTATIONS = {
    "response_format": None,
    "json": "Qwen-Qwen2.5-7B-Instruct",
    "tagged": "Qwen3-Coder",
    "typed-tags": "deepseek-ai-DeepSeek-V3.2",
    "python": "LFM2.5-8B-A1B",
    "gemma": "google-gemma-4-31B-it",
    "nested": "MiniMax-M3",
}
# The notations' closing tags are tokens, so that a random string or name soon ends.
VOCABULARY = SmallVocabulary(
    False, [*TAGS, "]<]minimax[>[", "</", "x>", "</\uff5cDSML\uff5cparameter>"]
)
every_notation = pytest.mark.parametrize("notation", NOTATIONS)


def random_values(schema, notation):
    model = chat_model(NOTATIONS[notation], VOCABULARY)
    if notation == "response_format":
        grammar = model.compile(Constraint("json_schema", schema, "response_format"))
    else:
        requests = [
            ChatRequest(
                [says("user", "Go.")],
                [tool("f", schema, strict=strict)],
                Named("f"),
                template_kwargs={"enable_thinking": False},
            )
            for strict in (True, False)
        ]
        prepared, lenient = map(model.prepare, requests)
        grammar = prepared.grammar
        assert lenient.grammar == grammar
    replies = (babble(grammar, seed, VOCABULARY) for seed in range(10 * WALKS))
    finished = list(islice(filter(None, replies), WALKS))
    assert len(finished) == WALKS
    if notation == "response_format":
        return [json.loads(VOCABULARY.detokenize(reply)) for reply in finished]
    return [parse(prepared, reply, VOCABULARY)[2][0][1] for reply in finished]


@pytest.fixture(scope="module")
def zod():
    """Its schemas by name, and a function that gives its complaint about a value."""
    node = find_program("node-with-zod")
    with subprocess.Popen(
        [node, Path(__file__).with_name("zod_types.cjs")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    ) as process:

        def complaint(name, value):
            print(json.dumps([name, value]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield json.loads(process.stdout.readline()), complaint


@every_notation
@pytest.mark.parametrize("model", MODELS)
def test_pydantic_takes_every_reply(model, notation):
    schema = model.model_json_schema(schema_generator=WithDecimalPatterns)
    for value in random_values(schema, notation):
        model.model_validate_json(json.dumps(value))


@every_notation
@pytest.mark.parametrize("name", ZOD_TYPES)
def test_zod_takes_every_reply(zod, name, notation):
    schemas, complaint = zod
    for value in random_values(schemas[name], notation):
        assert not complaint(name, value), value


def test_every_zod_type_is_tried_and_can_complain(zod):
    schemas, complaint = zod
    assert sorted(schemas) == sorted(ZOD_TYPES)
    assert all(complaint(name, {}) for name in schemas)
