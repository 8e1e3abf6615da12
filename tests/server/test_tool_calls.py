"""Thinking and tool calls on /v1/chat/completions."""

import json

import pytest

from tests.support.api import HI, WEATHER, call_text, events_of

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
TWO_CALLS = f"{call_text('weather', city='Oslo')}\n{call_text('weather', city='Lima')}"


@pytest.fixture(scope="module")
def models(thinker):
    return [thinker]


@pytest.mark.parametrize("tokens_per_step", [1, 64])
def test_a_streamed_call_is_named_once(http, gateway, tokens_per_step):
    gateway.reply, gateway.tokens_per_step = TWO_CALLS, tokens_per_step
    body = {"messages": HI, "tools": TOOLS, "stream": True}
    choices = [e["choices"][0] for e in events_of(http.post("/v1/chat/completions", json=body))]
    deltas = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
    for index, city in enumerate(["Oslo", "Lima"]):
        first, *rest = [delta for delta in deltas if delta["index"] == index]
        assert first.keys() == {"index", "id", "type", "function"}
        assert first["function"] == {"name": "weather", "arguments": ""}
        assert all(
            [*delta, *delta["function"]] == ["index", "function", "arguments"] for delta in rest
        )
        assert json.loads("".join(delta["function"]["arguments"] for delta in rest)) == {
            "city": city
        }
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_a_reply_with_calls_can_be_sent_back(client, gateway, prompt_text):
    gateway.reply = f"<think>\nTwo cities.\n</think>\n\n{TWO_CALLS}"
    reply = client.chat.completions.create(model="any", messages=HI, tools=TOOLS)
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content) == (None, "Two cities.")
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 10
    first_turn = prompt_text() + gateway.reply
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "mild"} for c in message.tool_calls
    ]
    client.chat.completions.create(model="any", messages=[*HI, message, *results], tools=TOOLS)
    assert prompt_text().startswith(first_turn)
    assert prompt_text().count("mild") == 2


def test_a_call_that_is_cut_off_finishes_for_length(client, gateway):
    gateway.reply = TWO_CALLS
    reply = client.chat.completions.create(model="any", messages=HI, tools=TOOLS, max_tokens=19)
    assert reply.choices[0].message.tool_calls[0].function.name == "weather"
    assert reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]},
    ],
)
def test_demanded_and_strict_calls_are_held_to_their_schema(client, allows, fields):
    client.chat.completions.create(model="any", messages=HI, **fields)
    assert allows(call_text("weather", city="Oslo"))
    assert not allows(call_text("weather", city=5))


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_the_switch_for_thinking_reaches_the_template(client, prompt_text, fields):
    client.chat.completions.create(model="any", messages=HI, extra_body=fields)
    assert prompt_text().endswith("<think>\n\n</think>\n\n")
