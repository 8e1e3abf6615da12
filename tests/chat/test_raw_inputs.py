"""Tools whose one argument is text under a grammar."""

import json

import pytest

from caravan.chat.request import ChatError, ChatRequest, Constraint, Named
from tests.chat.helpers import allows, babble, chat_model, parse, tool
from tests.chat.test_tool_formats import (
    ANSWER_HEADERS,
    ASK,
    NO_THINKING,
    TOOLS,
    both_vocabularies,
    every_template,
    models_turn,
)

EDITS = r"""
start: "*** Begin" LF edit+ "*** End" LF?  // a patch, as coding agents write them
edit: "*** Add: " path LF line+ -> add
    | "*** Delete: " path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
EDIT = '*** Begin\n*** Add: a/é.py\n+\tsay("\\n")\n-\n*** Delete: b\n*** End\n'
RAW = tool("edit", {"properties": {"input": {"type": "string"}}, "required": ["input"]})


def prepare(model, kind, value, choice="auto", tools=(RAW,)):
    inputs = {"edit": Constraint(kind, value, "format")}
    request = ChatRequest(ASK, tools, choice, template_kwargs=NO_THINKING, input_constraints=inputs)
    return model.prepare(request)


@every_template
@both_vocabularies
def test_an_input_is_held_to_its_grammar_and_all_else_is_free(template, vocabulary):
    model = chat_model(template, vocabulary)
    prepared = prepare(model, "grammar", EDITS, tools=[RAW, *TOOLS])
    for call, is_allowed in [
        (("edit", {"input": EDIT}), True),
        (("edit", {"input": EDIT.rstrip()}), True),
        (("edit", {"input": EDIT.replace("\n-", "\n?")}), False),
        (("get", {"days": 99, "unlisted": "any"}), True),
    ]:
        turn = models_turn(model, vocabulary, [call])
        if model.format_name == "python" and call[0] == "edit":  # it must use JSON's quotes here
            text = json.dumps(call[1]["input"], ensure_ascii=False)
            turn = f"<|tool_call_start|>[edit(input={text})]<|tool_call_end|>"
        assert allows(prepared.grammar, turn, vocabulary) == is_allowed, turn
    header = ANSWER_HEADERS.get(model.format_name, "")
    assert allows(prepared.grammar, f"{header}No edit is needed.", vocabulary)


@pytest.mark.parametrize("template", [None, "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_whatever_is_written_matches_a_regex(template):
    prepared = prepare(chat_model(template), "regex", r'^a"\n$|^\\b$', Named("edit"))
    calls = [parse(prepared, babble(prepared.grammar, seed))[2][0] for seed in range(12)]
    assert {arguments["input"] for _, arguments in calls} == {'a"\n', "\\b"}


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: "a.b"i ["!"] "0".."3"~2..3', "A.b012", "axb01"),
        ('?start: X{2} Y{,1}\r\nX: /[\\/#]/\r\nY: "\\x41\\t"  # note', "/#A\t", "/#A\tA\t"),
        ('start: start "," N | N\n%import common.INT -> N', "1,22,3", "1,"),
        ('start: "-" start | WORD\n%import common (WORD, WS)', "--ab", "a-"),
        ('start: K "=" K\nK: "a" "b"\n%import common.WS\n%ignore WS', " ab =\nab ", "a b=ab"),
        ("start: /[ \\t]*\\/\\/ @run:[^\\r\\n]*/ /\\r?\\n/ /[\\s\\S]+/", "// @run:\nf()\n", "f()"),
        ("start: /a.b/s", "a\nb", "a\n\nb"),
    ],
)
def test_larks_notation(grammar, good, bad):
    compiled = prepare(chat_model(), "grammar", grammar, "required").grammar
    for text in (good, bad):
        call = json.dumps({"name": "edit", "arguments": {"input": text}})
        assert allows(compiled, f"<tool_call>\n{call}\n</tool_call>") == (text == good)


DOUBLING = "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40))


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("grammar", 'start: "(" start ")" | "x"', "nested inside itself"),
        ("grammar", 'start: "x" start', "never ends"),
        ("grammar", "start: missing", "'missing' is not defined"),
        ("grammar", 'start: ("a"', "not closed"),
        ("grammar", 'start: "' + '\\"' * 40_000, '" is not closed'),
        ("grammar", 'start: "a" & "b"', "cannot read '&'"),
        ("grammar", "%import .secrets.KEY", "cannot read the line"),
        ("grammar", f'start: r0\n{DOUBLING}r40: "a"', "too large"),
        ("grammar", "start: " + "(" * 40_000 + ")" * 40_000, "too large"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a)|(b", "unopened group"),
        ("regex", "a" * 100_001, "limit is 100000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_name(kind, value, cause):
    with pytest.raises(ChatError, match=cause) as refusal:
        prepare(chat_model(), kind, value)
    assert refusal.value.field == "format"
