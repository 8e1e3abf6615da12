import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.api import HI, WEATHER, call_text, events_of

FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
}
NAMESPACE = {"type": "namespace", "name": "maps", "description": "Places.", "tools": [FUNCTION]}
TOOLS = [FUNCTION, PATCH, NAMESPACE, {"type": "web_search"}]
CALLS = [
    call_text("weather", city="Oslo"),
    call_text("patch", input='+ say("hi")\n'),
    call_text("maps__weather", city="Lima"),
]
FULL_REPLY = "<think>\nLook it up.\n</think>\n\nOne moment.\n" + "\n".join(CALLS)


@pytest.fixture(scope="module")
def models(thinker):
    return [thinker]


def essence(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.usage


def test_each_kind_of_item_comes_back_as_it_was_declared(http, gateway, prompt_text):
    gateway.reply = FULL_REPLY
    raw = http.post("/v1/responses", json={"input": "Hi", "tools": TOOLS})
    response = Response.model_validate_json(raw.content)
    thought, _, function, custom, namespaced = response.output
    assert (response.status, response.output_text) == ("completed", "One moment.")
    assert thought.content[0].text == "Look it up."
    assert (function.name, function.arguments) == ("weather", '{"city": "Oslo"}')
    assert (custom.type, custom.input) == ("custom_tool_call", '+ say("hi")\n')
    assert (namespaced.namespace, namespaced.name) == ("maps", "weather")
    assert response.usage.input_tokens == len(gateway.sequence.prompt)
    assert "start: /.+/s" in prompt_text()
    assert "Places." in prompt_text()
    assert "web_search" not in prompt_text()


def test_events_validate_and_build_the_unstreamed_response(client, http, gateway):
    gateway.reply = FULL_REPLY
    whole = client.responses.create(model="any", input="Hi", tools=TOOLS)
    raw = http.post("/v1/responses", json={"input": "Hi", "tools": TOOLS, "stream": True})
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(raw))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert essence(events[-1].response) == essence(whole)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in done]
    assert joined == [
        "Look it up.",
        "One moment.",
        done[2].arguments,
        done[3].input,
        done[4].arguments,
    ]
    with client.responses.stream(model="any", input="Hi", tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == "One moment."


@pytest.mark.parametrize("dropped", ["content", "encrypted_content"])
def test_the_output_can_be_sent_back(client, gateway, prompt_text, dropped):
    gateway.reply = FULL_REPLY
    fields = {"model": "any", "tools": TOOLS, "include": ["reasoning.encrypted_content"]}
    output = [item.to_dict() for item in client.responses.create(input=HI, **fields).output]
    first_turn = prompt_text() + FULL_REPLY
    del output[0][dropped]
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "mild"}
        for call in output[2:]
    ]
    client.responses.create(input=[*HI, *output, *results], **fields)
    assert prompt_text().startswith(f"{first_turn}<|im_end|>")
    assert prompt_text().count("mild") == 3


def test_a_response_that_runs_out_of_tokens_is_incomplete(client):
    *_, last = client.responses.create(model="any", input="Hi", max_output_tokens=1, stream=True)
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_the_client_parses_structured_output(client, gateway, allows):
    class Place(BaseModel):
        city: str

    gateway.reply = '{"city": "Oslo"}'
    response = client.responses.parse(model="any", input="Hi", text_format=Place)
    assert response.output_parsed == Place(city="Oslo")
    assert allows(gateway.reply)
    assert not allows("Oslo")


def test_a_named_tool_must_be_called(client, allows):
    choice = {"type": "custom", "name": "patch"}
    client.responses.create(model="any", input="Hi", tools=TOOLS, tool_choice=choice)
    assert allows(CALLS[1])
    assert not allows(CALLS[0])


def test_a_custom_tool_is_held_to_its_format(client, gateway, allows):
    def offer(**fields):
        tool = PATCH | {"format": PATCH["format"] | fields}
        client.responses.create(model="any", input="Hi", tools=[FUNCTION, tool])

    offer(syntax="regex", definition=r"\d+")
    assert allows("Sure.\n" + call_text("patch", input="12") + "\n" + CALLS[0])
    assert not allows("Sure.\n" + call_text("patch", input="twelve"))
    offer(type="text")
    assert gateway.sequence.grammar is None
    for fields in ({"syntax": "ebnf"}, {"definition": 'start: "(" start? ")"'}):
        with pytest.raises(openai.BadRequestError) as caught:
            offer(**fields)
        assert caught.value.param == "tools.patch.format"
