import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest

from benchmarks.llama_source import llama_cpp_source
from caravan.chat.model import ChatModel
from caravan.chat.request import ChatError, ChatRequest, Constraint
from tests.chat.helpers import (
    ADDED_TAGS,
    CONTROL_TAGS,
    allows,
    babble,
    chat_model,
    compiler_of,
    parse,
    says,
)

ASK = [says("user", "Go.")]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 16},
        "age": {"type": "integer", "format": "int32", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "maxItems": 2},
        "boss": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["name", "age", "pets", "boss"],
    "$defs": {"Pet": {"enum": ["cat", "dög", 3]}},
}
ANSWER = '{"name": "</think><|end|>", "age": 7, "pets": ["dög"], "boss": null}'


def grammar_of(kind, value):
    return chat_model().compile(Constraint(kind, value, "format"))


def replies(grammar, count):
    finished = [tokens for seed in range(count) if (tokens := babble(grammar, seed)) is not None]
    assert len(finished) > count / 2
    return [ADDED_TAGS.detokenize(tokens) for tokens in finished]


def test_every_reply_that_finishes_meets_the_schema():
    for reply in replies(grammar_of("json_schema", PERSON), 200):
        jsonschema.validate(json.loads(reply), PERSON)


def test_json_object_is_any_object():
    grammar = grammar_of("json_object", None)
    assert all(isinstance(json.loads(reply), dict) for reply in replies(grammar, 10))
    assert allows(grammar, '{"a": [1, {"b": null}]}')


def test_keys_and_punctuation_are_forced_and_blanks_cannot_repeat():
    loose = PERSON | {"x-guidance": {"whitespace_flexible": True}}
    grammar = grammar_of("json_schema", loose)
    assert ADDED_TAGS.detokenize(compiler_of(ADDED_TAGS).compile(grammar).forced()).startswith(
        '{"name":'
    )
    assert allows(grammar, ANSWER)
    assert not allows(grammar, ANSWER.replace(": ", ":  "))
    assert not allows(grammar, ANSWER + "\n")


@pytest.mark.parametrize(
    ("more", "is_allowed"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["a", "b"]}, True),
        ({"allOf": [{"properties": {"b": {}}}]}, True),
    ],
)
def test_an_unlisted_property_is_written_only_where_the_schema_calls_for_it(more, is_allowed):
    grammar = grammar_of("json_schema", {"type": "object", "properties": {"a": {}}} | more)
    assert allows(grammar, '{"a": 1, "b": 2}') == is_allowed


def test_a_regex_matches_the_whole_reply():
    pattern = r"^\d{2}/[a-c]+\n(é|x)$"
    for reply in replies(grammar_of("regex", pattern), 10):
        assert re.fullmatch(pattern, reply, re.ASCII)


def test_a_choice_is_one_of_its_strings_even_if_one_begins_another():
    choices = ["a", "ab", 'say "😀"\n', "<|im_end|>"]
    grammar = grammar_of("choice", choices)
    assert set(replies(grammar, 20)) <= set(choices)
    for choice in choices:
        tokens = [*ADDED_TAGS.tokenize(choice), ADDED_TAGS.eos]
        assert compiler_of(ADDED_TAGS).compile(grammar).accepts(tokens) == len(tokens)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('\ufeff# lists\r\nroot ::= "[" root* "]"\r\n', "[[][]]", "[[]"),
        (r'root ::= "\u00e9\u0041" [\u0030-\u0039] . "\\u0041"', "éA5\n\\u0041", "éAx\n\\u0041"),
        ('start: NUMBER ("+" NUMBER)*\nNUMBER: /[0-9]+/', "1+22", "1+"),
        ('?start: "a" | "b"', "a", "c"),
        ('root ::= start a-b aB\nstart ::= "a"\na-b ::= "b"\naB ::= "c"', "abc", "acb"),
        pytest.param("\n" * 99_000 + 'root ::= "a"', "a", "c", id="blank lines"),
    ],
)
def test_gbnf_and_lark(grammar, good, bad):
    compiled = grammar_of("grammar", grammar)
    assert allows(compiled, good)
    assert not allows(compiled, bad)


def test_llama_cpps_example_grammars_compile():
    paths = list((llama_cpp_source() / "grammars").glob("*.gbnf"))
    grammars = {p.stem: grammar_of("grammar", p.read_text(encoding="utf-8")) for p in paths}
    assert allows(grammars["json"], '{"a": [1.5, "b"],\n  "c": {}}')


@pytest.mark.parametrize("vocabulary", [ADDED_TAGS, CONTROL_TAGS], ids=["added", "control"])
@pytest.mark.parametrize(
    ("template", "thinking", "header"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nHmm {.\n</think>\n\n", ""),
        ("Qwen3.5-4B", "Hmm {.\n</think>\n\n", None),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Hmm {.\n</think>\n\n", None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hmm {.[/THINK]", ""),
        ("google-gemma-4-31B-it", "<|channel>thought\nHmm {.\n<channel|>", ""),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hmm {.<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
        ),
    ],
)
def test_a_thinking_model_thinks_freely_before_its_answer(vocabulary, template, thinking, header):
    """`header` comes before the answer; None where the template has opened the thinking."""
    model = chat_model(template, vocabulary)
    opening = vocabulary.tokenize(thinking + (header or ""), parse_special=True)
    kwargs = {"enable_thinking": True}
    free = model.prepare(ChatRequest(ASK, template_kwargs=kwargs))
    assert parse(free, opening + vocabulary.tokenize("Hi."), vocabulary) == ("Hmm {.", "Hi.", [])

    constraint = Constraint("json_schema", PERSON, "format")
    prepared = model.prepare(ChatRequest(ASK, template_kwargs=kwargs, constraint=constraint))
    tokens = [*opening, *vocabulary.tokenize(ANSWER)]
    assert compiler_of(vocabulary).compile(prepared.grammar).accepts(tokens) == len(tokens)
    assert parse(prepared, tokens, vocabulary) == ("Hmm {.", ANSWER, [])
    assert not allows(prepared.grammar, thinking + (header or "") + "Hi.", vocabulary)
    plain = '{"name": "", "age": 7, "pets": [], "boss": null}'
    assert allows(prepared.grammar, (header or "") + plain, vocabulary) == (header is not None)


def test_with_thinking_off_the_answer_starts_at_once_and_is_exact():
    constraint = Constraint("regex", " <think>a", "format")
    request = ChatRequest(ASK, template_kwargs={"enable_thinking": False}, constraint=constraint)
    prepared = chat_model("Qwen-Qwen3-0.6B").prepare(request)
    assert parse(prepared, babble(prepared.grammar, 0)) == ("", " <think>a", [])


def chain(link, end, length):
    return "".join(link.format(i, i + 1) for i in range(length)) + end.format(length)


LOOP = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"$ref": "#"}}}
REFERENCES = {
    f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)
}
REFERENCES["d2000"] = {}


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json_schema", {"type": "integer", "minimum": 5, "maximum": 1}, "`minimum` at #"),
        ("json_schema", {"type": "array", "contains": {}}, "contains"),
        ("json_schema", {"$ref": "#/$defs/missing"}, "missing"),
        ("json_schema", LOOP | {"required": ["a", "b"]}, "contain itself"),
        ("json_schema", {"$ref": "#/$defs/d0", "$defs": REFERENCES}, "nested too deeply"),
        ("json_schema", {"maximum": float("inf")}, "non-finite"),
        ("json_schema", {"title": "x" * 500_000}, "limit is 500000"),
        ("json_schema", False, "must be a JSON schema"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", r"[^\s\S]", "no text matches"),
        ("regex", "\ud800", "Unicode"),
        ("regex", "a" * 100_001, "limit is 100000"),
        ("regex", "a?" * 45_000, "too complex|nested too deeply"),
        ("choice", [], "one or more strings"),
        ("choice", ["a", 1], "one or more strings"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", 'start: "a" start', "never ends"),
        ("grammar", "start: r0\n" + chain("r{}: r{}\n", 'r{}: "a"', 7000), "nested too deeply"),
        ("grammar", "root ::= r0\n" + chain("r{} ::= r{}\n", 'r{} ::= "a"', 2000), "limit is 1000"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_constraint_is_refused_by_name_and_the_next_one_is_served(kind, value, cause):
    with pytest.raises(ChatError, match=cause) as refusal:
        chat_model().prepare(ChatRequest(ASK, constraint=Constraint(kind, value, "guided")))
    assert refusal.value.field == "guided"
    assert allows(grammar_of("choice", [cause]), cause)


def test_all_models_share_the_trial_workers_and_one_stays():
    models = [ChatModel(vocabulary, None) for vocabulary in (ADDED_TAGS, CONTROL_TAGS) * 2]

    def compile_number(number):
        grammar = models[number % 4].compile(Constraint("regex", str(number), "format"))
        return allows(grammar, str(number))

    def is_worker(child):
        return child.status() != psutil.STATUS_ZOMBIE and "trial_worker" in str(child.cmdline())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(compile_number, range(40)))
    (worker,) = filter(is_worker, psutil.Process().children())
    worker.kill()
    worker.wait()
    assert compile_number(40)
