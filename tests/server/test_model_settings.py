"""What a model or an alias adds to each request: a system prompt, stops, a cap and image notes."""

import pytest

from caravan.config.schema import ModelConfig
from caravan.server.models import ServedModel
from tests.support.api import GENERATING, HI

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
NOTE = "(an image)"
LOOK = {"type": "text", "text": "Look"}
URL = {"type": "image_url", "image_url": {"url": "data:,"}}
INPUT = {"type": "input_image", "image_url": "data:,"}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [LOOK, BLOCK]}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": [LOOK, INPUT]}


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


IMAGES = [
    (CHAT, {"messages": user([LOOK, URL])}, "messages[0].content[1]"),
    (CHAT, {"messages": user("Look", images=["AA=="])}, "messages[0].images"),
    (RESPONSES, {"input": user([LOOK, INPUT])}, "input[0].content[1]"),
    (RESPONSES, {"input": [OUTPUT]}, "input[0].output[1]"),
    (MESSAGES, {"messages": user([LOOK, BLOCK])}, "messages[0].content[1]"),
    (MESSAGES, {"messages": user([RESULT])}, "messages[0].content[0].content[1]"),
]


@pytest.fixture(scope="module")
def models(served, small_model):
    config = ModelConfig(
        model=str(small_model),
        name="pirate",
        system_prompt="Talk like a pirate.",
        stop="Arr",
        max_tokens=12,
        image_note=NOTE,
        aliases=[
            "same",
            {"name": "poet", "system_prompt": "Rhyme.", "stop": ["End"], "max_tokens": 14},
            {"name": "bare", "system_prompt": "", "stop": []},
        ],
    )
    return [served, ServedModel.load(config, small_model)]


@pytest.fixture
def post(http):
    return lambda path, model, **more: http.post(
        path, json=GENERATING[path] | {"model": model} | more
    )


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("name", "system"),
    [("pirate", "Talk like a pirate."), ("same", "Talk like a pirate."), ("poet", "Rhyme.")],
)
def test_the_system_prompt_opens_a_conversation(post, prompt_text, path, name, system):
    post(path, name).raise_for_status()
    assert prompt_text().startswith(f"<|im_start|>system\n{system}<|im_end|>")


@pytest.mark.parametrize(
    ("path", "name", "own"),
    [
        (CHAT, "pirate", {"messages": [{"role": "developer", "content": "Be brief."}, *HI]}),
        (RESPONSES, "pirate", {"instructions": "Be brief."}),
        (MESSAGES, "pirate", {"system": "Be brief."}),
        (CHAT, "bare", {}),
        ("/completion", "pirate", {}),
    ],
)
def test_the_system_prompt_gives_way(post, prompt_text, path, name, own):
    post(path, "small", **own).raise_for_status()
    plain = prompt_text()
    post(path, name, **own).raise_for_status()
    assert prompt_text() == plain


def test_a_count_includes_the_system_prompt(http, post, gateway):
    post(MESSAGES, "poet").raise_for_status()
    count = http.post(f"{MESSAGES}/count_tokens", json={"model": "poet", "messages": HI})
    assert count.json()["input_tokens"] == len(gateway.sequence.prompt)


@pytest.mark.parametrize(
    ("name", "stop", "text"),
    [
        ("pirate", [], "a End b "),
        ("pirate", ["b"], "a End "),
        ("poet", [], "a "),
        ("bare", [], "a End b Arr c"),
    ],
)
def test_a_models_stops_join_the_requests(post, gateway, name, stop, text):
    gateway.reply = "a End b Arr c"
    assert post(CHAT, name, stop=stop).json()["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("name", "asked", "allowed"), [("pirate", 500, 12), ("pirate", 3, 3), ("poet", 500, 14)]
)
def test_no_reply_is_longer_than_the_cap(post, gateway, path, name, asked, allowed):
    field = "max_output_tokens" if path == RESPONSES else "max_tokens"
    post(path, name, **{field: asked}).raise_for_status()
    assert gateway.sequence.max_tokens == allowed


def test_the_cap_ends_a_reply_that_set_no_limit(post, gateway):
    gateway.reply = "one two " * 20
    reply = post(CHAT, "same").json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == 12


@pytest.mark.parametrize(("path", "body", "field"), IMAGES)
def test_an_image_is_refused_or_becomes_the_note(post, prompt_text, path, body, field):
    refusal = post(path, "small", **body)
    assert refusal.status_code == 400
    assert refusal.json()["error"]["message"].startswith(f"Could not process image at {field}:")
    post(path, "same", **body).raise_for_status()
    assert f"Look\n{NOTE}" in prompt_text()
