"""A schema's keywords: the grammar takes a value exactly when `jsonschema` does."""

import json
import random
import re
from fractions import Fraction
from itertools import combinations, permutations

import jsonschema
import numpy as np
import pytest

from caravan.chat.request import ChatError, ChatRequest, Constraint
from caravan.llama.grammar import tokenize_continuation
from tests.chat.helpers import (
    ADDED_TAGS,
    allows,
    babble,
    chat_model,
    compiler_of,
    parse,
    says,
    tool,
)
from tests.chat.libraries.test_generated_schemas import NOTATIONS, every_notation, random_values
from tests.support.templates import real_vocabulary

BOOLEAN, STRING = {"type": "boolean"}, {"type": "string"}
ASK = [says("user", "Go.")]


def grammar_of(schema):
    return chat_model().compile(Constraint("json_schema", schema, "response_format"))


def holding(part, **more):
    return {"type": "object", "properties": {"v": part}, "required": ["v"], **more}


def assert_same_verdicts(schema, values):
    grammar, validator = grammar_of(schema), jsonschema.Draft202012Validator(schema)
    verdicts = {
        json.dumps(value, ensure_ascii=False): validator.is_valid(value) for value in values
    }
    assert {text: allows(grammar, text) for text in verdicts} == verdicts
    assert set(verdicts.values()) == {True, False}


@every_notation
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": STRING, "additionalProperties": {"type": "number"}},
        holding({"anyOf": [{"not": {}}, BOOLEAN]}),
        holding({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
        holding(BOOLEAN, additionalProperties=False, patternProperties={"^v$": BOOLEAN}),
        holding({"const": {"a": [1, "2", None], "b": {"c": True}}}),
    ],
)
def test_replies_to_what_servers_of_tools_write_are_valid(schema, notation):
    for value in random_values(schema, notation):
        jsonschema.validate(value, schema)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            [2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 0, 1.5],
        ),
        ({"type": "number", "maximum": 1.7976931348623157e308}, [1e-7, 2.5e30, "1"]),
        ({"type": "number", "multipleOf": 0.25, "maximum": 1}, [-7, 0.75, 0.8, 1.25]),
        (
            {"type": "integer", "multipleOf": 2, "minimum": 10**18 + 2},
            [10**18, 10**18 + 128, 10**18 + 129, 8 * 10**18],
        ),
        ({"type": "integer", "allOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, range(-7, 13)),
        (
            {"type": ["string", "integer"], "enum": ["a", "bb", 1, True], "maxLength": 1},
            ["a", "bb", 1, True],
        ),
        ({"enum": ["ab", "ba", 0], "pattern": "^a"}, ["ab", "ba", 0, False]),
        ({"enum": [[1], [1, 2], {"a": 1}], "maxItems": 1}, [[1], [1, 2], [], {"a": 1}, {}]),
        (
            {"type": "array", "items": {"enum": [1, 2, "c"]}, "uniqueItems": True, "minItems": 2},
            [[], [1], [1, 1], [2, 1, 2], *permutations([1, 2, "c"]), ["c", 1]],
        ),
        (
            {
                "prefixItems": [BOOLEAN, STRING],
                "items": {"type": "null"},
                "minItems": 1,
                "maxItems": 3,
            },
            [[], [True], [1], [True, ""], [True, "", None], [True, "", 1], [True, "", None, None]],
        ),
        (
            {
                "properties": {"ab": BOOLEAN},
                "patternProperties": {"^a": {"const": True}, "z$": STRING},
                "additionalProperties": {"type": "null"},
            },
            [{key: value} for key in ("ab", "ac", "bz", "b") for value in (True, False, "", None)],
        ),
        (
            {
                "propertyNames": {"maxLength": 1},
                "properties": {"ab": {}},
                "additionalProperties": True,
            },
            [{"ab": 1}, {"c": 1}, {"cd": 1}],
        ),
        (
            {
                "oneOf": [
                    holding(BOOLEAN),
                    {"type": "object", "properties": {"w": {}}, "required": ["w"]},
                ]
            },
            [{"v": True}, {"w": 1}, {"v": True, "w": 1}, {}],
        ),
        (
            {
                "$id": "https://example.com/s",
                "prefixItems": [{"$ref": "#a"}, {"$ref": "t"}, {"$ref": "#/prefixItems/0"}],
                "$defs": {
                    "a": {"$anchor": "a", "const": 1},
                    "t": {"$id": "t", "$ref": "#/$defs/a%20b", "$defs": {"a b": {"const": 2}}},
                },
            },
            [[1, 2, 1], [1, 1, 1], [1, 2, 2]],
        ),
    ],
)
def test_keywords(schema, values):
    assert_same_verdicts(schema, json.loads(json.dumps(list(values))))


@pytest.mark.parametrize("others", [False, BOOLEAN])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (2, 2), (2, 9), (3, 4), (1, 3)])
@pytest.mark.parametrize("required", [[], ["b"]])
def test_properties_are_counted(low, high, required, others):
    schema = {"properties": dict.fromkeys("abc", BOOLEAN), "additionalProperties": others}
    schema |= {"required": required, "minProperties": low, "maxProperties": high}
    subsets = (keys for size in range(6) for keys in combinations("abcde", size))
    assert_same_verdicts(schema, [dict.fromkeys(keys, True) for keys in subsets])


@pytest.mark.parametrize("size", [63, 64])
def test_a_set_repeats_no_value_of_an_enum_up_to_the_limit(size):
    grammar = grammar_of({"type": "array", "items": {"enum": [*range(size)]}, "uniqueItems": True})
    assert allows(grammar, json.dumps([*reversed(range(size))]))
    assert allows(grammar, "[62, 1, 62]") == (size > 63)


@pytest.mark.parametrize("as_tool", [False, True])
def test_sets_and_multiples_work_after_a_thinking_budget(as_tool):
    even = {"type": ["integer", "null"], "multipleOf": 2}
    letters = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
    schema = holding({"anyOf": [even, letters, STRING]})
    asked = {"constraint": Constraint("json_schema", schema, "response_format")}
    frame = "<think>a</think>\n\n%s"
    if as_tool:
        asked = {"tools": [tool("f", schema)], "tool_choice": "required"}
        frame %= '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    request = ChatRequest(ASK, thinking_budget_tokens=5, **asked)
    grammar = chat_model("Qwen-Qwen3-0.6B").prepare(request).grammar
    values = [4, None, ["b", "a"], "x", 3, ["a", "a"]]
    verdicts = [allows(grammar, frame % json.dumps({"v": value})) for value in values]
    assert verdicts == [True] * 4 + [False] * 2


@pytest.mark.parametrize(("step", "triple"), [(0.07, "0.21"), (0.28, "0.84"), (0.009, "0.027")])
def test_a_step_need_not_be_exact_as_a_double(step, triple):
    grammar = grammar_of({"type": "number", "multipleOf": step})
    assert allows(grammar, triple)
    assert not allows(grammar, triple[:-1] + "5")


def test_the_options_of_one_of_may_differ_far_down():
    options = [{"const": 1}, {"const": 2}]
    values = [1, 2, 3]
    for _ in range(8):
        options, values = list(map(holding, options)), [{"v": value} for value in values]
    assert_same_verdicts({"oneOf": options}, values)


def test_a_required_property_ends_a_run_of_optional_ones():
    schema = {"properties": {str(i): BOOLEAN for i in range(1200)}, "required": ["600"]}
    assert_same_verdicts(schema, [{"0": True, "600": True, "1199": False}, {"1199": False}])


def test_random_ranges_hold_exactly_their_numbers():
    rng = random.Random(0)
    for _ in range(40):
        low, high = sorted(
            rng.sample([0, 9, 10, -100, *(rng.randint(-2000, 2000) for _ in "ab")], 2)
        )
        kind, scale = rng.choice([("integer", 1), ("number", 1), ("number", 1000)])
        keywords = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": kind, keywords[0]: low / scale, keywords[1]: (high + 2) / scale}
        near = [edge + Fraction(step, 2) for edge in (low, high + 2, 0) for step in range(-2, 3)]
        values = [one / scale for one in [*near, *map(Fraction, rng.sample(range(-3000, 3000), 9))]]
        assert_same_verdicts(schema, [int(one) if one % 1 == 0 else float(one) for one in values])


@pytest.mark.parametrize(
    "pattern",
    [
        # pydantic 2.12's decimals, and the email and the duration of zod 4.1.
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,1}|(?=[\d.]{1,4}0*$)\d{0,1}\.\d{0,2}0*$)",
        r"^(?!\.)(?!.*\.\.)([a-z0-9_'+\-\.]*)[a-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$",
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$",
        *(r"^a|1$", r"(^|\.)a", r"^(a+(\.|$))+$", r"^$|^a{2}", r"a(?!1)", r"(?i)^A[^B]"),
        *(r'^["\\\n]+$', r"^[^a-]\.?\Z", r"\é{,|\x61\u0031", r"[&&~~[]"),
        *(r"^[]a]+$", r"^[^]a]$", r"^[^][]$"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_matches_what_pythons_engine_does(pattern):
    rng = random.Random(0)
    pieces = [*'aa11..0-+b"\\é&', "@b.cc", "P", "1D", "T", "1H", "1W", "\na", "é{,"]
    texts = {"".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(400)}
    texts |= {"P1W", "P1DT1H", "PT", "P1DT", "a..a@b.cc", ".a@b.cc", "1.110", "1.111"}
    schema = {"type": "string", "pattern": pattern}
    assert_same_verdicts(schema, texts)
    assert_same_verdicts(schema | {"enum": sorted(texts)}, texts)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, "2000-02-29", "1900-02-29"),
        ({"format": "date-time"}, "2024-12-31T23:59:59.5+02:00", "2024-12-31T23:59:60Z"),
        ({"format": "time"}, "14:30:00Z", "14:30:00"),
        ({"format": "duration"}, "P1DT2H30M", "PT"),
        ({"format": "email"}, "o'neil+x@mail.example.org", "a@b"),
        ({"format": "uri"}, "https://u:p@xn--a.example:8080/a%20b?c=d/e#f", "http://a:65536"),
        ({"format": "uri"}, "file:///tmp/a.txt", "http:"),
        ({"format": "uri"}, "mailto:a@b.org", "a b"),
        ({"format": "ipv6"}, "fe80::1", "1::2::3"),
        ({"format": "path", "nullable": True}, None, 1),
        ({"pattern": r"^[\w-.]\uD83D\uDE00[^]$"}, "-😀\n", "/😀\n"),
        ({"pattern": r"^(?<n>\p{Lu})[[:digit:]]\z"}, "É1", "é1"),
        ({"pattern": r"^\p{ASCII}$"}, '"', "é"),
        ({"pattern": r"^\p{Han}$", "enum": ["中", "a"]}, "中", "a"),
        ({"pattern": r"^[^\W\d]$"}, "a", "\ue000"),
        ({"pattern": r"^[^\x00-\ud7ff\ue000-\uffff]$"}, "😀", "\ud7ff"),
        ({"format": "email", "enum": ["root@localhost"]}, "root@localhost", "a@b.org"),
    ],
)
def test_strings(schema, good, bad):
    grammar = grammar_of(STRING | schema)
    assert allows(grammar, json.dumps(good, ensure_ascii=False))
    assert not allows(grammar, json.dumps(bad, ensure_ascii=False))


@pytest.mark.parametrize("template", [None, "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_the_widest_object_can_be_written_in_a_real_vocabulary(template):
    vocabulary = real_vocabulary("phi-3")
    schema = {"type": "object", "properties": {f"key_{i}": STRING for i in range(1000)}}
    request = ChatRequest(ASK, [tool("f", schema)], "required", False)
    state = compiler_of(vocabulary).compile(
        chat_model(template, vocabulary).prepare(request).grammar
    )
    prepared = chat_model(template).prepare(request)
    replies = (babble(prepared.grammar, seed) for seed in range(20))
    reply = next(one for one in replies if one and len(parse(prepared, one)[2][0][1]) > 1)
    for token in tokenize_continuation(vocabulary, ADDED_TAGS.detokenize(reply)):
        state.mask(np.zeros(vocabulary.size, np.float32))
        state.advance(token)
    assert state.accepts([vocabulary.eos])


# Each is a schema, the keyword to blame, and a word of the advice.
IGNORED_UNLESS_STRICT = [
    ({"not": STRING}, "not", "enum"),
    ({"if": STRING, "then": STRING}, "if", "anyOf"),
    ({"dependentRequired": {"a": ["b"]}}, "dependentRequired", "anyOf"),
    ({"contains": STRING}, "contains", "prefixItems"),
    ({"unevaluatedProperties": False}, "unevaluatedProperties", "additionalProperties"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", "anyOf"),
    ({"oneOf": [holding(STRING)] * 2, "discriminator": {"propertyName": "v"}}, "oneOf", "const"),
    ({"$ref": "https://example.com/other"}, "$ref", "$defs"),
    ({"type": "int"}, "type", "integer"),
    ({"type": "object", "required": True}, "required", "list of names"),
    (STRING | {"maxLength": "5"}, "maxLength", "whole number"),
    (STRING | {"pattern": "(?<=a)b"}, "pattern", "look-ahead"),
    (STRING | {"pattern": r"\bword"}, "pattern", "write the characters"),
    (STRING | {"pattern": "^((?!ab).)*$"}, "pattern", "before the repeated part"),
    (STRING | {"pattern": "(a"}, "pattern", "not closed"),
    (STRING | {"pattern": r"\p{Nonsense}"}, "pattern", "simpler"),
    (STRING | {"pattern": "".join(rf"\p{{L{i}}}" for i in range(65))}, "pattern", "wider"),
    ({"patternProperties": {"[": {}}}, "patternProperties", "not finished"),
    ({"type": "number", "multipleOf": 0.123456789012345}, "multipleOf", "rounder"),
]
ALWAYS_REFUSED = [
    ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "minimum", "widen"),
    (STRING | {"minLength": 3, "maxLength": 2}, "minLength", "lower"),
    (STRING | {"pattern": "^abc$", "maxLength": 2}, "pattern", "loosen"),
    (STRING | {"enum": [1]}, "enum", "add one"),
    (STRING | {"allOf": [BOOLEAN]}, "type", "anyOf"),
    ({"const": "a" * 10_001}, "const", "shorter"),
    ({"properties": {str(i): {} for i in range(1001)}}, "properties", "nested objects"),
    (holding({}, propertyNames={"const": "w"}), "propertyNames", "allow that name"),
]


@pytest.mark.parametrize(
    ("part", "keyword", "advice"),
    IGNORED_UNLESS_STRICT + ALWAYS_REFUSED,
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_keyword_its_path_and_a_remedy(part, keyword, advice):
    schema = holding({"$ref": "#/$defs/Part"}, **{"$defs": {"Part": part}})
    message = re.escape(f"`{keyword}` at #/$defs/Part ") + ".*" + re.escape(advice)
    with pytest.raises(ChatError, match=f"^response_format cannot be enforced: {message}"):
        grammar_of(schema)
    for template in NOTATIONS.values():
        with pytest.raises(ChatError, match=f"in the parameters of f, {message}") as refusal:
            chat_model(template).prepare(ChatRequest(ASK, [tool("f", schema, strict=True)]))
        assert refusal.value.field == "tools"


@pytest.mark.parametrize("part", [part for part, *_ in IGNORED_UNLESS_STRICT], ids=str)
def test_a_tool_that_is_not_strict_loses_only_that_keyword(part):
    digit = STRING | {"pattern": r"^\d$"}
    schema = {"properties": {"a": digit, "b": part}, "required": ["a"]}
    grammar = chat_model().prepare(ChatRequest(ASK, [tool("f", schema)], "required")).grammar
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>'
    assert allows(grammar, call)
    assert not allows(grammar, call.replace("1", "x"))


def test_an_optional_part_that_nothing_fits_is_never_begun():
    endless = {"type": "object", "properties": {"v": {"$ref": "#/properties/a"}}, "required": ["v"]}
    listed = {
        "a": endless,
        "b": STRING | {"pattern": "^(?=a)b"},
        "c": {"items": False, "type": "array"},
    }
    grammar = grammar_of({"type": "object", "properties": listed})
    state = compiler_of(ADDED_TAGS).compile(grammar)
    for dead_end in ('{"a', '{"b', '{"c": [1', '{"c": [],'):
        tokens = list(dead_end.encode())
        assert state.accepts(tokens) == len(tokens) - 1


def test_random_nonsense_is_refused_or_gives_valid_replies():
    rng = random.Random(0)
    refusals = []
    for _ in range(150):
        schema = random_schema(rng, 3)
        try:
            grammar = grammar_of(schema)
        except ChatError as error:
            refusals.append(str(error))
            continue
        for reply in filter(None, (babble(grammar, seed, max_tokens=200) for seed in range(2))):
            value = json.loads(ADDED_TAGS.detokenize(reply))
            assert jsonschema.Draft202012Validator(schema).is_valid(value), (schema, value)
    assert 0 < len(refusals) < 50
    assert all(re.search("at #|contain itself", refusal) for refusal in refusals)


def random_schema(rng, depth):
    def part():
        return (
            random_schema(rng, depth - 1) if depth else rng.choice([True, False, STRING, BOOLEAN])
        )

    makers = {
        "type": lambda: rng.sample(["string", "integer", "number", "array", "object", "null"], 2),
        "enum": lambda: rng.sample([1, 2.5, "a", "ab", None, True, [1], {"a": "a"}], 4),
        "pattern": lambda: rng.choice(["^a", "b$", "^(?!a)"]),
        "required": lambda: rng.sample("abc", 1),
        "properties": lambda: {key: rng.choice([part(), part(), {"$ref": "#"}]) for key in "ab"},
        "patternProperties": lambda: {rng.choice(["^a$", "^[bc]"]): part()},
        "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"enum": ["a", "c"]}]),
        **dict.fromkeys(["items", "additionalProperties"], part),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], lambda: [part(), part()]),
        **dict.fromkeys(
            [
                "minimum",
                "exclusiveMaximum",
                "minLength",
                "maxLength",
                "minItems",
                "maxItems",
                "maxProperties",
            ],
            lambda: rng.randint(0, 3),
        ),
    }
    return {key: makers[key]() for key in rng.sample(sorted(makers), rng.randint(1, 3))}
