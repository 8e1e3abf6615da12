import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.api import HI, WEATHER, call_text, events_of

TOOLS = [{"name": "weather", "description": "Looks outside.", "input_schema": WEATHER}]
ASK = {"model": "any", "max_tokens": 200, "messages": HI}
FULL_REPLY = f"<think>\nLook it up.\n</think>\n\nOne moment.\n{call_text('weather', city='Oslo')}"


@pytest.fixture(scope="module")
def models(thinker):
    return [thinker]


def essence(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage


def test_thinking_text_and_calls_come_as_blocks(claude, http, gateway):
    gateway.reply, gateway.cached_tokens = FULL_REPLY, 7
    raw = http.post("/v1/messages", json=ASK | {"tools": TOOLS})
    message = Message.model_validate_json(raw.content, strict=True)
    assert essence(message)[:2] == (
        [
            {"type": "thinking", "thinking": "Look it up.", "signature": ""},
            {"type": "text", "text": "One moment."},
            {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
        ],
        "tool_use",
    )
    assert message.usage.cache_read_input_tokens == 7
    assert message.usage.input_tokens == len(gateway.sequence.prompt) - 7
    with claude.messages.stream(**ASK, tools=TOOLS) as stream:
        assert essence(stream.get_final_message()) == essence(message)


def test_every_event_validates_and_is_named(http, gateway):
    gateway.reply = FULL_REPLY
    response = http.post("/v1/messages", json=ASK | {"tools": TOOLS, "stream": True})
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events_of(response))
    names = [line[7:] for line in response.text.split("\n") if line.startswith("event: ")]
    assert names == [event.type for event in events]
    assert [name for name in names if name != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "Hello there.", "end_turn", None),
        ({"max_tokens": 1}, "Hello", "max_tokens", None),
        ({"stop_sequences": ["there"]}, "Hello ", "stop_sequence", "there"),
    ],
)
def test_why_a_message_ends(claude, fields, text, reason, sequence):
    message = claude.messages.create(**ASK | fields)
    assert essence(message)[:3] == ([{"type": "text", "text": text}], reason, sequence)


def test_a_reply_can_be_sent_back_with_its_result(claude, gateway, prompt_text):
    gateway.reply = FULL_REPLY
    reply = claude.messages.create(**ASK, tools=TOOLS)
    first_turn = prompt_text() + FULL_REPLY
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "mild"}
    history = [
        *HI,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result]},
    ]
    claude.messages.create(**ASK | {"messages": history}, tools=TOOLS)
    assert prompt_text().startswith(f"{first_turn}<|im_end|>")
    assert "<tool_response>\nmild\n</tool_response>" in prompt_text()


def test_a_prefill_is_continued(claude, prompt_text):
    claude.messages.create(**ASK | {"messages": [*HI, {"role": "assistant", "content": "Well,"}]})
    assert prompt_text().endswith("Well,")


def test_tool_choice_and_output_format_bind_the_reply(claude, allows):
    claude.messages.create(**ASK, tools=TOOLS, tool_choice={"type": "any"})
    assert allows(call_text("weather", city="Oslo"))
    assert not allows("Sunny")
    answer = {"type": "json_schema", "schema": WEATHER}
    claude.messages.create(**ASK, output_config={"format": answer})
    assert allows('{"city": "Oslo"}')
    assert not allows('{"city": 5')


def test_count_tokens_counts_the_prompt_even_past_the_context(claude, gateway):
    fields = {"model": "any", "messages": HI, "system": "Be brief.", "tools": TOOLS}
    claude.messages.create(**fields, max_tokens=1)
    gateway.context = 10
    tokens = claude.messages.count_tokens(**fields).input_tokens
    assert tokens == len(gateway.sequence.prompt)
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**fields, max_tokens=1, stream=True)
    assert caught.value.body["error"] == {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {tokens} tokens > 10 maximum",
    }


def test_thinking_stops_at_its_budget(claude, gateway, allows):
    claude.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 8})
    assert allows("<think> So.</think>\n\nYes.")
    assert not allows("<think>" + " cat" * 12)
    claude.messages.create(**ASK, thinking={"type": "enabled", "budget_tokens": 199})
    assert gateway.sequence.grammar is None


def test_chat_completions_take_the_same_budget(client, allows):
    thinking = {"type": "enabled", "budget_tokens": 8}
    client.chat.completions.create(model="any", messages=HI, extra_body={"thinking": thinking})
    assert allows("<think> So.</think>\n\nYes.")
    assert not allows("<think>" + " cat" * 12)
