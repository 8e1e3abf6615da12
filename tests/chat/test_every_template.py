"""What each of llama.cpp's templates says that a model wrote is parsed back, and fits the grammar.

The model's turn is cut out of real prompts here, without the code that derives formats.
"""

import json
import random
import re
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from caravan.chat.model import ChatModel
from caravan.chat.prompt.template import Template
from caravan.chat.request import ChatError, ChatRequest, Constraint, Named
from tests.chat.helpers import (
    SmallVocabulary,
    allows,
    babble,
    calling,
    decoded,
    parse,
    parse_chunks,
    prompt_text,
    says,
    tool,
)
from tests.support.templates import real_template, template_names

# These can render a call, but not every call comes back. docs/tools.md names them too.
EXCEPTIONS = {
    "MiniMax-M3": "it leaves out a null, so only calls without one come back",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "it needs null content, and arguments as text",
    "meetkai-functionary-medium-v3.2": "it needs arguments as text",
}
# These show one call in a turn, so a history's parallel calls become a series of turns.
ONE_CALL_A_TURN = {
    *("GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B", "openai-gpt-oss-120b"),
    *(f"meta-llama-Llama-{size}-Instruct" for size in ("3.1-8B", "3.2-3B", "3.3-70B")),
}
# The tokens that stop these models, and which a parser therefore never sees.
STOPS = re.compile(
    r"</s>|<\|(im_end|eot_id|eom_id|eot|call|calls|return|observation|user|end_of_text|role_end"
    r"|end_of_msg|END_OF_TURN_TOKEN|content_model_end_sampling|ifm\|im_end|assistant_end)\|>"
    r"|<\|tool_response>|<turn\|>|<seed:eos>|<end_of_sentence>|\[e~\[|<SPECIAL_12>|<sep>"
    r"|(?<=<\|tools_suffix\|>)|(?<=```\n)<\|START_OF_TURN_TOKEN\|>"
    r"|</assistant>|<.end.of.sentence.>|<.hy_eos:opensource.>|\n<\|end\|>"
    r"|<\|message_sep\|>(?!\n\nfunction call)|<\|end\|>(?=<\|begin\|>user)"
)
TAG = re.compile(r"\]<\]minimax\[>\[|<[^<>\s=]+>|\[/?[A-Z][A-Z_]+\]|\uff5cDSML\uff5c")
THINKING_IN_PROMPTS = [
    ("<think>", "</think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("reasoning steps:", "[BEGIN FINAL RESPONSE]"),
]
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
NO_THINKING = {"enable_thinking": False, "thinking": False}

SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer"},
        "deep": {
            "type": "object",
            "properties": {
                "flags": {"type": "array", "items": {"type": ["boolean", "null"]}},
                "inner": {"type": "object"},
            },
        },
        "digits": {"type": "string"},
        "flag": {"type": "boolean"},
        "list": {"type": "array", "items": {"type": "string"}},
        "nothing": {"type": ["integer", "null"]},
        "ratio": {"type": "number"},
        "text": {"type": "string"},
        "unit": {"type": "string", "enum": ["c", "cf"]},
    },
}
TOOLS = [tool("get", SCHEMA), tool("get_time")]
TEXT = 'It\'s "São Paulo", 東京 🙂\n\t<b a="1">x</b> &amp; {y: [1]}, f(z) C:\\new\\'
WITHOUT_NULLS = {
    "count": -3,
    "deep": {"flags": [True, False], "inner": {"a": [{"b": 1.5}], "c": TEXT}},
    "digits": "007",
    "flag": True,
    "list": [TEXT, "", "1"],
    "ratio": 2.5e-07,
    "text": f" {TEXT}\n",
    "unit": "cf",
}
RICH = ("get", WITHOUT_NULLS)
NULLS = (
    "get",
    {"deep": {"flags": [None]}, "digits": "12", "list": [], "nothing": None, "text": ""},
)
TIME = ("get_time", {})
ASK = [says("user", "Weather?")]
THOUGHT, SAID = "Let me think.\nYes.", "I will look."

# These show tools, but leave it to the client to write earlier calls.
SILENT_CALLERS = {
    "LFM2-8B-A1B": '<|tool_call_start|>[get(text="a\\n"), get_time()]<|tool_call_end|>',
    "LFM2.5-Instruct": '<|tool_call_start|>[get(text="a\\n"), get_time()]<|tool_call_end|>',
    "ibm-granite-granite-3.3-2B-Instruct": (
        '<|tool_call|>[{"name": "get", "arguments": {"text": "a\\n"}}, '
        '{"name": "get_time", "arguments": {}}]'
    ),
}
WITHOUT_CALLS = [
    *SILENT_CALLERS,
    *("HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "google-translategemma-4b-it"),
    *("llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct", "Qwen3-ASR"),
    *(name for name in template_names() if name.endswith("-tts")),
]
CALLERS = [name for name in template_names() if name not in WITHOUT_CALLS]
ROUND_TRIPPERS = [name for name in CALLERS if name not in EXCEPTIONS]
PLAIN = SmallVocabulary(False, [])


class Player:
    """Plays a model's part. Its template's tags are either control tokens or plain text."""

    def __init__(self, name, has_controls):
        self.name, self.vocabulary = name, PLAIN
        if has_controls:
            plain = player_of(name, False)
            turns = [plain.turn([("get", {"text": "a"}), TIME], SAID, THOUGHT), plain.turn([TIME])]
            turns.append(plain.turn([], SAID, THOUGHT))
            # MiniMax M3 writes keys as tags.
            tags = sorted(set(TAG.findall(" ".join(turns))) - {"<text>", "</text>"})
            self.vocabulary = SmallVocabulary(True, tags)
        self.model = ChatModel(self.vocabulary, real_template(name))

    def prepare(self, choice="auto", tools=TOOLS, kwargs=THINKING, messages=ASK, **more):
        request = ChatRequest(messages, tools, choice, template_kwargs=kwargs, **more)
        return self.model.prepare(request)

    def after_question(self, messages, kwargs):
        text = prompt_text(self.prepare(messages=messages, kwargs=kwargs), self.vocabulary)
        # Command R+ puts instructions between the last message and the reply.
        text = re.sub(r"(?s)<\|SYSTEM_TOKEN\|>Write 'Action.*?<\|START_OF_TURN_TOKEN\|>", "", text)
        return text.rpartition("Weather?")[2]

    def turn(self, calls, content="", thought="", kwargs=THINKING):
        """What the model wrote after its prompt, according to the template."""
        message, *results = calling(*calls, reasoning_content=thought)
        prompt = self.after_question(ASK, kwargs)
        text = self.after_question([*ASK, message | {"content": content}, *results], kwargs)
        if not calls:  # the next prompt may follow an open turn
            text = re.sub(r"(?s)<\|(assistant|assistant_start)\|>((?!look).)*$", "", text)
        size = max(n for n in range(len(prompt) + 1) if text.startswith(prompt[:n]))
        shared = re.sub(r"<[^<>]*$", "", prompt[:size])
        turn = STOPS.split(text.removeprefix(shared))[0].rstrip()
        # A history need not agree with the prompt on whether thinking was open.
        for opening, closing in THINKING_IN_PROMPTS:
            if prompt.rstrip().endswith(opening) and closing not in turn:
                return closing + turn
            if prompt.rstrip().endswith(closing):
                return re.sub(rf"^\s*{re.escape(closing)}", "", turn)
        return turn

    def parse(self, prepared, turn):
        """The result, which must be the same whole, at random splits and at every character."""
        tokens = self.vocabulary.tokenize(turn, parse_special=True)
        text = decoded(prepared, tokens, self.vocabulary)
        result = parse_chunks(prepared, text)
        assert parse_chunks(prepared, [text]) == result
        chance = random.Random(text)
        for count in (1, 1, 5, 30):
            cuts = sorted(chance.choices(range(len(text) + 1), k=count))
            chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            assert parse_chunks(prepared, chunks) == result
        return result

    def allows(self, prepared, turn):
        return allows(prepared.grammar, turn, self.vocabulary)


player_of = cache(Player)
both_vocabularies = pytest.mark.parametrize("has_controls", [False, True], ids=["plain", "control"])


def shown(text, turn):
    return text if text in turn else ""


def check_round_trip(player, samples):
    automatic, required = player.prepare(), player.prepare("required")
    strict = player.prepare(tools=[tool("get", SCHEMA, strict=True), TOOLS[1]])
    for calls, content, thought in samples:
        if player.name.startswith("meta-llama"):
            content = ""  # its call has no tag, so any text before it is a turn of its own
        turn = player.turn(calls, content, thought)
        if player.name in ONE_CALL_A_TURN:
            calls = calls[:1]  # the template has one call a turn
        reasoning, said, found = player.parse(automatic, turn)
        assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True), turn
        expected = (shown(thought, turn), shown(content, turn))
        if content in reasoning and content:  # some templates show it only as thinking
            expected = ("\n\n".join(filter(None, expected)), "")
        assert (reasoning, said.strip()) == expected, turn
        if not said:
            assert player.allows(required, turn), turn
        if not said or turn.index(said.strip()) < turn.index("get"):
            assert player.allows(strict, turn), turn


@pytest.mark.parametrize("name", ROUND_TRIPPERS)
@both_vocabularies
def test_a_templates_own_calls_parse_back_and_fit_the_grammar(name, has_controls):
    player = player_of(name, has_controls)
    assert player.model.format_name not in ("generic", "unrecognised")
    samples = [
        ([RICH], "", ""),
        ([TIME], "", THOUGHT),
        ([NULLS, TIME, RICH], "", ""),
        ([NULLS], SAID, ""),
        ([RICH, TIME], SAID, THOUGHT),
    ]
    check_round_trip(player, samples)


def renders_calls(name):
    """Whether any of the shapes in which templates expect a call makes this one show it."""
    template = Template(real_template(name), {"bos_token": "", "eos_token": ""})
    for content, arguments in [("", {"text": "sought"}), (None, '{"text": "sought"}')]:
        message = calling(("get", {}), reasoning_content="")[0] | {"content": content}
        message["tool_calls"][0] |= {"id": "abcdefghi"}
        message["tool_calls"][0]["function"]["arguments"] = arguments
        variables = {
            "tools": [tool("get", {"type": "object", "properties": {}})],
            "functions": "",
            "datetime": "",
        }
        try:
            if "sought" in template.render({"messages": [*ASK, message], **variables}):
                return True
        except ChatError:
            pass
    return False


def test_only_templates_that_cannot_render_a_call_are_left_untried():
    assert [name for name in [*WITHOUT_CALLS, *EXCEPTIONS] if renders_calls(name)] == [*EXCEPTIONS]


def test_the_exceptions_are_few_and_the_docs_name_them():
    docs = (Path(__file__).parents[2] / "docs/tools.md").read_text(encoding="utf-8")
    assert len(EXCEPTIONS) <= 5
    assert f"For {len(ROUND_TRIPPERS)}, the calls" in docs
    assert [name for name in EXCEPTIONS if f"`{name}`" not in docs] == []


@both_vocabularies
def test_minimax_m3_gives_back_all_but_nulls(has_controls):
    empty = ("get", {"deep": {}, "digits": "12", "list": [], "text": ""})
    samples = [([RICH, TIME, empty], "", ""), ([RICH], SAID, THOUGHT)]
    check_round_trip(player_of("MiniMax-M3", has_controls), samples)


@pytest.mark.parametrize("name", SILENT_CALLERS)
def test_calls_that_a_template_cannot_render_are_written_in_its_models_format(name):
    calls, turn = [("get", {"text": "a\n"}), TIME], SILENT_CALLERS[name]
    player = player_of(name, True)
    assert player.turn(calls) == turn
    assert player.parse(player.prepare(), turn) == ("", "", calls)
    assert player.allows(player.prepare("required"), turn)


def test_tools_that_a_template_does_not_show_are_described_with_its_own_format():
    player = player_of("deepseek-ai-DeepSeek-V3.1", False)
    prompt = prompt_text(player.prepare(), player.vocabulary)
    assert "Runs get_time." in prompt
    example = player.turn([("function_name", {"argument_name": "value"})], kwargs=NO_THINKING)
    assert example in prompt


def test_a_schema_that_a_template_fails_on_is_still_shown_and_enforced():
    player = player_of("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", False)
    schema = {"properties": {"n": {"type": ["integer", "null"], "description": "How many."}}}
    prepared = player.prepare("required", [tool("get", schema)])
    assert json.dumps(schema["properties"]["n"]) in prompt_text(prepared, player.vocabulary)
    assert player.allows(prepared, player.turn([("get", {"n": None})]))
    assert not player.allows(prepared, player.turn([("get", {"n": "1"})]))


@pytest.mark.parametrize("name", [*ROUND_TRIPPERS, "MiniMax-M3"])
@both_vocabularies
def test_a_demanded_call_is_valid_whatever_the_model_prefers(name, has_controls):
    player = player_of(name, has_controls)
    named = player.prepare(Named("get"), kwargs=NO_THINKING, thinking_budget_tokens=2)
    turn = player.turn([("get", {"count": 42})], kwargs=NO_THINKING)
    assert player.allows(named, turn), turn
    assert player.parse(named, turn) == ("", "", [("get", {"count": 42})])
    for right, wrong in [("get", "get_time"), ("42", "4.5"), ("count", "other")]:
        assert not player.allows(named, turn.replace(right, wrong))
    replies = (babble(named.grammar, seed, player.vocabulary, 200) for seed in range(20))
    reply = next(reply for reply in replies if reply is not None)
    _, content, [(called, arguments)] = parse(named, reply, player.vocabulary)
    assert (content, called) == ("", "get")
    jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("name", CALLERS)
@both_vocabularies
def test_only_the_answer_is_content(name, has_controls):
    player = player_of(name, has_controls)
    for kwargs, thought in [(THINKING, THOUGHT), (NO_THINKING, "")]:
        turn = player.turn([], SAID, thought, kwargs)
        reasoning, content, calls = player.parse(player.prepare(tools=None, kwargs=kwargs), turn)
        assert (reasoning, content.strip(), calls) == (shown(thought, turn), SAID, []), turn


@pytest.mark.parametrize("name", ROUND_TRIPPERS)
def test_a_constrained_answer_follows_the_thinking_and_its_header(name):
    player = player_of(name, True)
    prepared = player.prepare(
        constraint=Constraint("choice", [SAID], "format"), thinking_budget_tokens=2, tools=None
    )
    reply = babble(prepared.grammar, 0, player.vocabulary)
    tokens = [token for token in reply if token < 128 or token >= 256]  # no half characters
    assert parse(prepared, tokens, player.vocabulary)[1:] == (SAID, [])


@pytest.mark.parametrize(
    ("name", "kwargs", "reply"),
    [
        ("IFM-K2-Horizon", {"reasoning_effort": "low"}, "Hmm.</ifm|think_faster>Yes."),
        ("Apertus-8B-Instruct", {}, "<|inner_prefix|>Hmm.<|inner_suffix|>Yes."),
        ("MiniMax-M1", {}, "<think>\nHmm.\n</think>\nYes."),
        ("ibm-granite-granite-3.3-2B-Instruct", {}, "<think>Hmm.</think><response>Yes.</response>"),
        (
            "unsloth-Apriel-1.5",
            {},
            "Here are my reasoning steps:\nHmm.\n[BEGIN FINAL RESPONSE]\nYes.[END FINAL RESPONSE]",
        ),
        (
            "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
            THINKING,
            "<|START_THINKING|>Hmm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>",
        ),
    ],
)
def test_thinking_that_a_template_does_not_render_before_an_answer(name, kwargs, reply):
    player = player_of(name, False)
    assert player.parse(player.prepare(kwargs=kwargs), reply) == ("Hmm.", "Yes.", [])


def test_apertus_may_call_without_closing_its_thinking():
    player = player_of("Apertus-8B-Instruct", False)
    reply = "<|inner_prefix|>Hmm." + player.turn([TIME])
    assert player.parse(player.prepare(), reply) == ("Hmm.", "", [TIME])
