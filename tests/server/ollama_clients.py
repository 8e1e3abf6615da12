"""The real `ollama` and `langchain-ollama` packages. `test_ollama_clients.py` runs these."""

import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import ollama
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from pydantic import BaseModel

from caravan.server.app import create_app
from tests.support.api import HI, call_text, listening


class City(BaseModel):
    name: str
    people: int | None = None


def weather(city: str) -> str:
    """Says what the weather is.

    Args:
        city: Where
    """
    return f"Rain in {city}"


@pytest.fixture(scope="module")
def models(served, thinker):
    embedder = replace(served, name="embedder", task="embed", chat=None)
    return [replace(thinker, name="qwen:0.6b"), served, embedder]


@pytest.fixture
def api(url):
    return ollama.Client(url)


def test_chat_and_generate_whole_and_streamed(api, url, gateway):
    whole = api.chat("small", HI, options={"num_predict": 2, "seed": 7})
    assert (whole.message.content, whole.done_reason, whole.eval_count) == (
        "Hello there",
        "length",
        2,
    )
    assert gateway.sequence.sampling.seed == 7
    parts = list(api.chat("small:latest", HI, stream=True))
    assert "".join(part.message.content for part in parts) == "Hello there."
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    first = api.generate("small", "Hi", system="Be brief")
    api.generate("small", "More", context=first.context)
    assert gateway.sequence.prompt[: len(first.context)] == first.context

    async def stream():
        lines = await ollama.AsyncClient(url).generate("small", "Hi", stream=True)
        return "".join([line.response async for line in lines])

    assert asyncio.run(stream()) == "Hello there."


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_and_thinking_make_the_round_trip(api, gateway, prompt_text, stream):
    gateway.reply = "<think>\nI should look.\n</think>\n\n" + call_text("weather", city="Oslo")
    reply = api.chat("qwen:0.6b", HI, tools=[weather], think=True, stream=stream)
    messages = [part.message for part in (reply if stream else [reply])]
    assert "".join(message.thinking or "" for message in messages) == "I should look."
    [turn] = [message for message in messages if message.tool_calls]
    [call] = turn.tool_calls
    result = {"role": "tool", "content": weather(**call.function.arguments), "tool_name": "weather"}
    api.chat("qwen:0.6b", [*HI, turn, result], tools=[weather])
    assert '{"city": "Oslo"}' in prompt_text()
    assert "Rain in Oslo" in prompt_text()


def test_models_are_listed_and_described(api):
    listed = {model.model: model for model in api.list().models}
    assert list(listed) == ["qwen:0.6b", "small:latest", "embedder:latest"]
    details = listed["small:latest"].details
    assert (details.family, details.quantization_level) == ("llama", "Q8_0")
    assert details.parameter_size == "134.52M"
    shown = api.show("qwen:0.6b")
    assert shown.modelinfo["llama.context_length"] == 8192
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert all(model.expires_at > datetime.now(UTC) for model in api.ps().models)
    assert api.pull("small").status == "success"
    assert [line.status for line in api.pull("small", stream=True)] == ["success"]


def test_errors_reach_the_caller_as_text(api, gateway):
    with pytest.raises(ollama.ResponseError, match="does not exist") as raised:
        api.chat("absent", HI)
    assert raised.value.status_code == 404
    gateway.fail_after = 1
    with pytest.raises(ollama.ResponseError, match="the target broke"):
        list(api.chat("small", HI, stream=True))


def test_heartbeats_are_lines_that_both_clients_read(models, gateway):
    gateway.hold_after = 1
    with listening(create_app(models, gateway, keep_alive_s=0.01)) as url:
        texts = []
        for part in ollama.Client(url).chat("small", HI, stream=True):
            texts.append(part.message.content)
            if texts.count("") == 3:
                gateway.release()
        assert "".join(texts) == "Hello there."
        gateway.hold_after, texts = 1, []
        for chunk in ChatOllama(model="small", base_url=url).stream("Hi"):
            texts.append(chunk.content)
            if texts.count("") == 3:
                gateway.release()
        assert "".join(texts) == "Hello there."


def test_embeddings(api, url):
    vectors = api.embed("embedder", ["one", "two " * 5000], dimensions=4).embeddings
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 1])
    raw = np.array(api.embeddings("embedder", "one").embedding)
    embeddings = OllamaEmbeddings(model="embedder", base_url=url, validate_model_on_init=True)
    assert embeddings.embed_query("one") == pytest.approx(raw / np.linalg.norm(raw), abs=1e-6)


def test_langchain_chats_calls_tools_and_fills_a_model(url, gateway, prompt_text, allows):
    assert OllamaLLM(model="small", base_url=url).invoke("Hi") == "Hello there."
    chat = ChatOllama(model="qwen:0.6b", base_url=url, reasoning=True, validate_model_on_init=True)
    gateway.reply = "<think>\nHm.\n</think>\n\n" + call_text("weather", city="Oslo")
    asked, bound = HumanMessage("Weather?"), chat.bind_tools([tool(weather)])
    turn = bound.invoke([asked])
    assert turn.additional_kwargs["reasoning_content"] == "Hm."
    assert turn.usage_metadata["input_tokens"] == len(gateway.sequence.prompt)
    bound.invoke([asked, turn, tool(weather).invoke(turn.tool_calls[0])])
    assert "Rain in Oslo" in prompt_text()

    gateway.reply = json.dumps({"name": "Oslo"})
    structured = ChatOllama(model="small", base_url=url).with_structured_output(City)
    assert structured.invoke("A city") == City(name="Oslo")
    assert allows('{"name": "')
    assert not allows('{"name": 1')
