import random
from functools import partial

import pytest

from caravan.chat.formats.harmony import HARMONY
from caravan.chat.formats.registry import GEMMA, HERMES, LLAMA3, MISTRAL, QWEN_XML
from caravan.chat.formats.reply import Layout
from caravan.chat.output.layout import ThinkTags
from caravan.chat.output.parser import (
    CallArguments,
    CallStart,
    Content,
    Reasoning,
    ReplyParser,
    merged,
)
from caravan.chat.prompt.capabilities import probe
from caravan.chat.prompt.template import Template
from tests.support.templates import real_template


def format_of(template):
    return probe(Template(real_template(template), {"bos_token": "", "eos_token": ""})).format


GLM, KIMI, SEED = map(format_of, ["GLM-4.6", "moonshotai-Kimi-K2", "ByteDance-Seed-OSS"])
LFM, DSML, NESTED = map(format_of, ["LFM2.5-8B-A1B", "deepseek-ai-DeepSeek-V4", "MiniMax-M3"])
M3 = "]<]minimax[>["

THINK = ThinkTags("<think>", "</think>", "\n\n")
TOOLS = {
    "f": {
        "properties": {
            "s": {"type": "string"},
            "n": {"type": "number"},
            "o": {"type": "object"},
            "maybe": {"type": ["string", "null"]},
        }
    }
}


def parser(form, start="may_think", tools=TOOLS):
    layout = Layout(start, THINK, form.syntax if tools else None, constrained=False)
    return ReplyParser(partial(form.read, layout), tools)


def run(reading, chunks):
    return merged([delta for chunk in chunks for delta in reading.feed(chunk)] + reading.finish())


def call(arguments, index=0, name="f"):
    return [CallStart(index, name), CallArguments(index, arguments)]


def xml(**values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def pythonic(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


def as_content(form, text):
    return form, text, [Content(text)]


CASES = [
    as_content(HERMES, " \n a <think> b <tool_cal \n"),
    as_content(HERMES, "Write <tool_call> and then JSON."),
    as_content(HERMES, '<tool_call>{"name": 5}</tool_call>'),
    as_content(HERMES, "<thin"),
    (HERMES, "\n<think>\na\n\nb\n</think>\n\nc\n", [Reasoning("a\n\nb"), Content("c\n")]),
    (HERMES, "<think>a <tool_call> </thi", [Reasoning("a <tool_call> </thi")]),
    (
        HERMES,
        'Ok.\n<tool_call>\n{"name": "f", "arguments": {"s": "</tool_call>\\"}"}}\n</tool_call>\n'
        '<tool_call>{"arguments": {"n": [1]}, "name": "g"}}</tool_call>\n',
        [Content("Ok."), *call('{"s": "</tool_call>\\"}"}'), *call('{"n": [1]}', 1, "g")],
    ),
    (HERMES, '<tool_call>{"name": "f"}</tool_call> Done.', [*call("{}"), Content("Done.")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', call('{"n": 1}')),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>', call('{"n": 1')),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "cut', call('{"s": "cut')),
    as_content(LLAMA3, '{"name": "Bob", "parameters": {}}'),
    as_content(LLAMA3, ' {"answer": 1}'),
    as_content(LLAMA3, 'Like {"name": "f", "parameters": {}}'),
    (
        LLAMA3,
        '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; {"name": "f"}',
        [*call("{}"), *call("{}", 1)],
    ),
    (
        MISTRAL,
        '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abc"}, {"name": "f"} ]',
        [*call('{"n": 1}'), *call("{}", 1)],
    ),
    (
        MISTRAL,
        'So[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}',
        [Content("So"), *call('{"n": 1}'), *call("{}", 1, "g")],
    ),
    (QWEN_XML, xml(s="007", n="7"), call('{"s": "007", "n": 7}')),
    (QWEN_XML, xml(s='\n "a" \n', n="NaN"), call('{"s": "\\n \\"a\\" \\n", "n": "NaN"}')),
    (QWEN_XML, xml(maybe="None", other="True"), call('{"maybe": null, "other": true}')),
    (QWEN_XML, xml(maybe="12", s=""), call('{"maybe": "12", "s": ""}')),
    (QWEN_XML, xml(o='{"a": "</parameter>"}'), call('{"o": {"a": "</parameter>"}}')),
    (QWEN_XML, xml().removeprefix("<tool_call>\n"), call("{}")),
    (QWEN_XML, "<function=f>\n<parameter=s>\ncut", call('{"s": "cut')),
    as_content(QWEN_XML, "<function=main>"),
    (
        GEMMA,
        '<|tool_call>call:f{s:<|"|>a,}"<|"|>, o:{<|"|>k:<|"|>:[1,None,{}]},w:word}<tool_call|>',
        call('{"s": "a,}\\"", "o": {"k:": [1, null, {}]}, "w": "word"}'),
    ),
    (GEMMA, "<|tool_call>call:f{o:{n:1}<tool_call|>", call('{"o": {"n": 1}}')),
    as_content(GEMMA, "<|tool_call>no"),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Looking.<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json"
        '<|message|>{"s": "<|end|>"}',
        [Reasoning("Hmm."), Content("Looking."), *call('{"s": "<|end|>"}')],
    ),
    (HARMONY, "<|channel|>analysis to=python<|message|>1+1", [Reasoning("1+1")]),
    (HARMONY, "<|channel|>final<|message|> Hi\n", [Content(" Hi\n")]),
    (HARMONY, "<|channel|>fin", []),
    as_content(HARMONY, "No header."),
    as_content(GLM, "Write <tool_call> and then a name."),
    (
        GLM,
        "<tool_call>f<arg_key>n</arg_key> <arg_value>1</arg_value></tool_call>",
        call('{"n": 1}'),
    ),
    (GLM, "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>", call('{"n": 1')),
    (GLM, "<tool_call>f\n<arg_key>n", call("{")),
    (
        KIMI,
        "<|tool_calls_section_begin|> <|tool_call_begin|> functions.a.b:c:12 "
        "<|tool_call_argument_begin|> {} <|tool_call_end|> <|tool_calls_section_end|>Done.",
        [*call("{}", name="a.b:c"), Content("Done.")],
    ),
    (
        SEED,
        "<seed:tool_call><function=f><parameter=o>{'a': '</parameter>'}</parameter>"
        "<parameter=x>['a', None]</parameter><parameter=y>[1] See.</parameter></function>",
        call('{"o": {"a": "</parameter>"}, "x": ["a", null], "y": "[1] See."}'),
    ),
    (
        DSML,
        (
            '<|DSML|tool_calls><|DSML|invoke name="f">'
            '<|DSML|parameter name="x" string="true">1</|DSML|parameter>'
            '<|DSML|parameter name="y" string="false">1</|DSML|parameter></|DSML|invoke>'
        ).replace("|", "\uff5c"),
        call('{"x": "1", "y": 1}'),
    ),
    (LFM, pythonic("s='it's (so), isn't it', n=1"), call('{"s": "it\'s (so), isn\'t it", "n": 1}')),
    (LFM, pythonic(r's="\n\x41\U0001f642\d\u12"'), call(r'{"s": "\n\u0041🙂\\d\\u12"}')),
    (LFM, pythonic("o={'a': (1, None)}, w = True,"), call('{"o": {"a": [1, null]}, "w": true}')),
    (LFM, "<|tool_call_start|>[f(s='cut", call('{"s": "cut')),
    as_content(LFM, "<|tool_call_start|>[1, 2]"),
    (
        NESTED,
        f'{M3}<tool_call>{M3}<invoke name="f">{M3}<o>{M3}<item>1{M3}</item>{M3}</o>{M3}<s>cut',
        call('{"o": {"item": 1}, "s": "cut'),
    ),
]


@pytest.mark.parametrize(("form", "text", "deltas"), CASES)
def test_a_reply_parses_whole_and_by_character(form, text, deltas):
    assert run(parser(form), [text]) == deltas
    assert run(parser(form), text) == deltas


def test_any_text_parses_the_same_however_it_is_cut():
    chance = random.Random(0)

    def cuts(text, count):
        places = sorted(chance.choices(range(len(text) + 1), k=count))
        return [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]

    for _ in range(2000):
        form, text, _ = chance.choice(CASES)
        pieces = cuts(text, 3)
        pieces[chance.randrange(4)] = chance.choice(cuts(chance.choice(CASES)[1], 3))
        text = "".join(pieces) * chance.randint(1, 2)
        start = chance.choice(["may_think", "may_think", "thinking", "thought", "answering"])
        whole = run(parser(form, start), [text])
        assert run(parser(form, start), cuts(text, chance.randint(1, 40))) == whole, text


@pytest.mark.parametrize(
    ("form", "opening"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "'),
        (LLAMA3, '{"name": "f", "parameters": {"s": "'),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "'),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=s>\nx"),
        (GEMMA, '<|tool_call>call:f{s:<|"|>'),
        (HARMONY, '<|channel|>commentary to=functions.f<|message|>{"s": "'),
        (GLM, "<tool_call>f<arg_key>s</arg_key><arg_value>x"),
        (LFM, "<|tool_call_start|>[f(s='"),
        (NESTED, f'{M3}<tool_call>{M3}<invoke name="f">{M3}<s>x'),
    ],
)
def test_arguments_stream_as_they_arrive(form, opening):
    reading = parser(form)
    assert reading.feed(opening)[0] == CallStart(0, "f")
    assert reading.feed("abc") == [CallArguments(0, "abc")]


def test_content_is_held_only_while_it_may_be_a_tag():
    reading = parser(HERMES)
    assert reading.feed("a <tool") == [Content("a")]
    assert reading.feed("box> ") == [Content(" <toolbox>")]
    assert reading.finish() == [Content(" ")]
    assert parser(HERMES, tools={}).feed("a <tool_call> ") == [Content("a <tool_call> ")]


def test_thinking_that_the_prompt_opened_is_reasoning():
    assert run(parser(HERMES, "thinking"), ["a</think>b"]) == [Reasoning("a"), Content("b")]


@pytest.mark.parametrize(
    ("form", "opening", "unit"),
    [
        (HERMES, "", " "),
        (HERMES, "<think>", "</thin"),
        (HERMES, "", "<tool_call>{"),
        (HERMES, '<tool_call>{"arguments": ', "{["),
        (QWEN_XML, "<function=f><parameter=o>", "[1,"),
        (GEMMA, "<|tool_call>call:f{a:", "["),
        (HARMONY, "", "<|channel|>"),
        (GLM, "", "<tool_call>f "),
        (LFM, "<|tool_call_start|>[f(s='", "', "),
        (NESTED, f'{M3}<tool_call>{M3}<invoke name="f">', f"{M3}<a>"),
    ],
)
def test_no_text_waits_to_be_scanned_again(form, opening, unit):
    """The reader's buffer is all that a later chunk rescans, so its bound makes parsing linear."""
    reading = parser(form)
    reading.feed(opening)
    for _ in range(2000):
        reading.feed(unit)
        assert len(reading._reader._text) < 40
