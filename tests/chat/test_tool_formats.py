"""Each call format, against the real templates that use it."""

import logging
from itertools import takewhile

import jsonschema
import pytest

from caravan.chat.model import ChatModel
from caravan.chat.request import ChatError, ChatRequest, Constraint, Named
from tests.chat.helpers import (
    ADDED_TAGS,
    CONTROL_TAGS,
    allows,
    babble,
    calling,
    chat_model,
    parse,
    prompt_text,
    says,
    tool,
)
from tests.support.templates import real_template, real_vocabulary

FORMATS = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "openai-gpt-oss-120b": "harmony",
    "google-gemma-4-31B-it": "gemma",
    "google-gemma-2-2b-it": "generic",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "moonshotai-Kimi-K2": "json",
    "GLM-4.7-Flash": "tagged",
    "LFM2.5-8B-A1B": "python",
    "meetkai-functionary-medium-v3.2": "unrecognised",
}
TURN_ENDS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|call|>"),
    *("<|tool_response>", "<end_of_turn>", "<|observation|>"),
)
ANSWER_HEADERS = {"harmony": "<|channel|>final<|message|>", "unrecognised": "all\n"}
ONE_CALL_A_TURN = ("llama3", "harmony")

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "place": {"$ref": "#/$defs/Place"},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 5}, "maxItems": 2},
        "unit": {"$ref": "#/$defs/Unit"},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{3}$"}, {"type": "null"}]},
    },
    "required": ["city", "days"],
    "$defs": {
        "Unit": {"enum": ["c", "cf", "f"]},
        "Place": {
            "type": "object",
            "properties": {"inside": {"$ref": "#/$defs/Place"}, "open": {"type": "boolean"}},
            "required": ["open"],
        },
    },
}
SCHEMAS = {"get": WEATHER, "get_time": {"type": "object", "additionalProperties": False}}
TOOLS = [tool("get", WEATHER), tool("get_time")]
GET = (
    "get",
    {
        "city": ' São "Paulo" <b>\n{42}\\',
        "days": 3,
        "place": {"inside": {"open": False}, "open": True},
        "tags": ["a,b", "}"],
        "unit": "cf",
        "zip": "007",
    },
)
TIME = ("get_time", {})
ASK = [says("user", "Weather?")]
NO_THINKING = {"enable_thinking": False}

every_template = pytest.mark.parametrize("template", FORMATS)
both_vocabularies = pytest.mark.parametrize(
    "vocabulary", [ADDED_TAGS, CONTROL_TAGS], ids=["added", "control"]
)


def models_turn(model, vocabulary, calls):
    """What the template says that the model wrote, when it made these calls."""
    kwargs = {"template_kwargs": NO_THINKING}
    before = prompt_text(model.prepare(ChatRequest(ASK, TOOLS, **kwargs)), vocabulary)
    history = ASK + calling(*calls)
    after = prompt_text(model.prepare(ChatRequest(history, TOOLS, **kwargs)), vocabulary)
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))
    turn = after[len(list(shared)) :]
    if model.format_name in ("gemma", "hermes") and not turn.startswith("<"):
        turn = after[after.rindex("<", 0, len(after) - len(turn)) :]  # it diverged inside a tag
    ends = (*TURN_ENDS, "<|end|>")
    return turn[: min(turn.index(end) for end in ends if end in turn)]


@every_template
def test_the_format_is_recognised(template):
    assert chat_model(template).format_name == FORMATS[template]


@every_template
@both_vocabularies
@pytest.mark.parametrize("calls", [[GET], [TIME], [GET, TIME]], ids=["rich", "empty", "parallel"])
def test_the_templates_own_calls_parse_and_fit_the_grammar(template, vocabulary, calls):
    model = chat_model(template, vocabulary)
    turn = models_turn(model, vocabulary, calls)
    expected = calls[:1] if model.format_name in ONE_CALL_A_TURN else calls
    tokens = vocabulary.tokenize(turn, parse_special=True)
    for choice in ("auto", "required"):
        prepared = model.prepare(ChatRequest(ASK, TOOLS, choice, template_kwargs=NO_THINKING))
        assert parse(prepared, tokens, vocabulary) == ("", "", expected)
    assert allows(prepared.grammar, turn, vocabulary)
    assert not allows(prepared.grammar, turn.replace("get", "put"), vocabulary)
    assert not allows(prepared.grammar, "It is sunny.", vocabulary)


@every_template
@both_vocabularies
def test_whatever_a_required_call_allows_parses_and_validates(template, vocabulary):
    prepared = chat_model(template, vocabulary).prepare(ChatRequest(ASK, TOOLS, "required"))
    replies = [babble(prepared.grammar, seed, vocabulary) for seed in range(6)]
    finished = [reply for reply in replies if reply is not None]
    assert len(finished) >= 3
    for reply in finished:
        _, content, calls = parse(prepared, reply, vocabulary)
        assert content == ""
        assert calls
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])


@every_template
def test_a_named_choice_is_one_call_of_that_tool(template):
    prepared = chat_model(template).prepare(ChatRequest(ASK, TOOLS, Named("get_time")))
    for seed in range(3):
        assert parse(prepared, babble(prepared.grammar, seed))[2] == [TIME]


@every_template
def test_without_parallel_calls_there_is_one(template):
    model = chat_model(template)
    options = {"parallel_tool_calls": False, "template_kwargs": NO_THINKING}
    one, two = (models_turn(model, ADDED_TAGS, calls) for calls in ([TIME], [TIME, GET]))
    automatic = model.prepare(ChatRequest(ASK, TOOLS, **options))
    assert parse(automatic, ADDED_TAGS.tokenize(two))[2] == [TIME]
    grammar = model.prepare(ChatRequest(ASK, TOOLS, "required", **options)).grammar
    assert allows(grammar, one)
    assert allows(grammar, two) == (one == two)


@every_template
@both_vocabularies
def test_beside_a_schema_or_a_strict_tool_the_model_may_call_or_answer(template, vocabulary):
    model = chat_model(template, vocabulary)
    header = ANSWER_HEADERS.get(model.format_name, "")
    call = models_turn(model, vocabulary, [GET])
    schema = Constraint("json_schema", {"properties": {"name": {"type": "string"}}}, "format")
    strict = [tool("get", WEATHER, strict=True)]
    for request, answer in [
        (ChatRequest(ASK, TOOLS, constraint=schema, template_kwargs=NO_THINKING), '{"name": "go"}'),
        (ChatRequest(ASK, strict, template_kwargs=NO_THINKING), "It is <b>sunny</b>.\n"),
    ]:
        prepared = model.prepare(request)
        for reply, expected in [(call, ("", "", [GET])), (header + answer, ("", answer, []))]:
            assert allows(prepared.grammar, reply, vocabulary)
            tokens = vocabulary.tokenize(reply, parse_special=True)
            assert parse(prepared, tokens, vocabulary) == expected
        assert not allows(prepared.grammar, call.replace("days", "weeks"), vocabulary)


@every_template
def test_parallel_calls_and_all_their_results_reach_the_prompt(template):
    history = [*ASK, *calling(GET, ("get", {"city": "Oslo", "days": 1})), says("user", "Thanks!")]
    text = prompt_text(chat_model(template).prepare(ChatRequest(history, TOOLS)))
    for part in (
        "Runs get_time.",
        "Paulo",
        "Oslo",
        "result of call_0",
        "result of call_1",
        "Thanks!",
    ):
        assert text.count(part) == 1, part


@every_template
def test_tool_choice_none_shows_no_tools_and_finds_no_calls(template):
    model = chat_model(template)
    prepared = model.prepare(ChatRequest(ASK, TOOLS, "none", template_kwargs=NO_THINKING))
    assert "get_time" not in prompt_text(prepared)
    assert parse(prepared, ADDED_TAGS.tokenize(models_turn(model, ADDED_TAGS, [GET])))[2] == []


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("google-gemma-4-31B-it", "gemma-4"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"),
        ("Qwen3.5-4B", "qwen35"),
    ],
)
def test_calls_work_in_the_models_real_vocabulary(template, name):
    vocabulary = real_vocabulary(name)
    model = chat_model(template, vocabulary)
    turn = models_turn(model, vocabulary, [GET])
    prepared = model.prepare(ChatRequest(ASK, TOOLS, "required", template_kwargs=NO_THINKING))
    assert allows(prepared.grammar, turn, vocabulary)
    assert parse(prepared, vocabulary.tokenize(turn, parse_special=True), vocabulary)[2] == [GET]


@pytest.mark.parametrize("template", ["google-gemma-4-31B-it", "openai-gpt-oss-120b"])
def test_text_beside_a_call_stays_before_it(template):
    history = ASK + calling(TIME, reasoning_content="Hmm.")
    history[1]["content"] = "Let me look."
    text = prompt_text(chat_model(template).prepare(ChatRequest(history, TOOLS)))
    assert text.index("Hmm.") < text.index("Let me look.") < text.index("result of call_0")


@every_template
@pytest.mark.parametrize("role", [None, "system", "user", "assistant"])
def test_the_system_message_is_still_there_after_a_result(template, role):
    history = [says("system", "Be brief."), *ASK, *calling(TIME)]
    history += [says(role, "Well")] if role else []
    request = ChatRequest(history, TOOLS, continue_final_message=role == "assistant")
    assert "Be brief." in prompt_text(chat_model(template).prepare(request))


@pytest.mark.parametrize("template", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_a_null_keyword_is_absent(template):
    listed = {"a": {"type": "string", "enum": None}, "b": {"const": None}}
    schema = {"type": None, "properties": listed, "required": None}
    model = chat_model(template)
    request = ChatRequest(ASK, [tool("get", schema, strict=True)], "required")
    grammar = model.prepare(request).grammar
    assert allows(grammar, models_turn(model, ADDED_TAGS, [("get", {"a": "x"})]))
    assert not allows(grammar, models_turn(model, ADDED_TAGS, [("get", {"b": 1})]))


def test_a_schema_whose_references_multiply_is_refused():
    listed = {f"p{i}": {"$ref": "#/$defs/big"} for i in range(3000)}
    schema = {
        "properties": listed,
        "required": list(listed),
        "$defs": {"big": {"enum": list(range(20_000))}},
    }
    with pytest.raises(ChatError, match="too complex"):
        chat_model("Qwen3-Coder").prepare(ChatRequest(ASK, [tool("f", schema)], "required"))


def test_a_separate_tool_template_serves_only_requests_with_tools():
    model = ChatModel(ADDED_TAGS, None, real_template("Qwen3-Coder"))
    assert model.format_name == "qwen-xml"
    assert "<function=" in prompt_text(model.prepare(ChatRequest(ASK, TOOLS)))
    assert model.prepare(ChatRequest(ASK)).prompt == chat_model().prepare(ChatRequest(ASK)).prompt


def test_only_an_unrecognised_format_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING):
        ChatModel(ADDED_TAGS, real_template("google-gemma-2-2b-it"))
        assert not caplog.records
        ChatModel(ADDED_TAGS, real_template("meetkai-functionary-medium-v3.2"))
    assert "unrecognised" in caplog.text


def test_broken_arguments_in_the_history_do_not_end_the_conversation():
    history = ASK + calling(TIME)
    history[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    assert '{"city": "Os' in prompt_text(chat_model("Qwen3-Coder").prepare(ChatRequest(history)))


@pytest.mark.parametrize("template", ["Qwen3-Coder", "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it"])
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(template):
    schema = {"properties": {"id": {"type": "string", "pattern": r"^(.)\1$"}}}
    model = chat_model(template)
    assert model.prepare(ChatRequest(ASK, [tool("f", schema)], "required")).grammar
    with pytest.raises(ChatError, match="tools cannot be enforced"):
        model.prepare(ChatRequest(ASK, [tool("f", schema, strict=True)], "required"))


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        ([], "required", "tool_choice"),
        (TOOLS, Named("other"), "tool_choice"),
        ([tool("a"), tool("a")], "auto", "tools"),
        ([tool("a"), tool('a"b')], "auto", "tools[1]"),
        ([tool("a", {"type": "string"})], "auto", "tools[0]"),
        ([tool("a", {"properties": {"x": {"enum": []}}, "required": ["x"]})], "required", "tools"),
        ([tool("a", {"description": "x" * 600_000})], "required", "tools"),
    ],
)
@pytest.mark.parametrize("template", [None, "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_bad_tools_are_refused_by_name(template, tools, choice, field):
    with pytest.raises(ChatError) as refusal:
        chat_model(template).prepare(ChatRequest(ASK, tools, choice))
    assert refusal.value.field == field
