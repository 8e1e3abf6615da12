"""What it costs to refuse a prompt, counted in characters that reach the tokeniser."""

import re
from dataclasses import replace
from pydoc_data.topics import topics

import pytest

from caravan.chat.model import ChatModel
from caravan.chat.request import ChatRequest
from caravan.server.dialects.conversation import prepare
from caravan.server.errors import TooLongError
from tests.support.api import HI

PROSE = "".join(topics.values())
CONTEXT_TOKENS = 131_072


@pytest.fixture
def read_chars(vocabulary, monkeypatch):
    lengths, tokenize = [], vocabulary.tokenize

    def counting(text, **options):
        lengths.append(len(text))
        return tokenize(text, **options)

    monkeypatch.setattr(vocabulary, "tokenize", counting)
    return lengths


@pytest.mark.parametrize(
    ("unit", "times"),
    [(PROSE[:100_000], 7), (PROSE[:100_000], 100), ("-" * 4096, 3000), ("猫が😀。" * 100, 400)],
    ids=["a little over", "far over", "few tokens for its size", "many tokens for its size"],
)
def test_a_long_context_costs_no_more(http, gateway, vocabulary, read_chars, unit, times):
    gateway.context, tokens = CONTEXT_TOKENS, len(vocabulary.tokenize(unit)) * times
    read_chars.clear()
    response = http.post("/v1/completions", json={"prompt": unit * times})
    limit, estimate = map(int, re.findall(r"\d+", response.json()["error"]["message"]))
    assert (limit, estimate) == (CONTEXT_TOKENS, pytest.approx(tokens, rel=0.1))
    assert sum(read_chars) < 60_000


@pytest.mark.parametrize(
    "text",
    [
        PROSE[:70_000],
        "<|im_start|>" * 6000,
        "-" * 70_000,
        " " * 70_000 + "😀" * 300,
        ("1234567" * 10 + " " * 186) * 300,
    ],
    ids=["prose", "special tokens", "long tokens", "one dense place", "periodic"],
)
def test_a_text_that_just_fits_is_served(http, gateway, vocabulary, text):
    tokens = vocabulary.tokenize(text, parse_special=True)
    gateway.context = len(tokens) + 1
    assert http.post("/v1/completions", json={"prompt": text}).status_code == 200
    assert gateway.sequence.prompt == tokens


def test_a_prompt_near_the_limit_is_counted_once_and_exactly(http, gateway, vocabulary, read_chars):
    text = PROSE[:150_000]
    gateway.context = len(vocabulary.tokenize(text)) - 1
    read_chars.clear()
    response = http.post("/v1/completions", json={"prompt": text})
    assert f"resulted in {gateway.context + 1} tokens" in response.json()["error"]["message"]
    assert sum(read_chars) < len(text) + 60_000


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_the_prompts_before_a_refused_one_are_not_read(http, read_chars, path):
    prompts = ["cat " * 1000] * 100
    assert http.post(path, json={"prompt": [*prompts, "cat " * 3000]}).status_code == 400
    assert http.post(path, json={"prompt": prompts, "n": 100}).status_code == 400
    assert read_chars == [12_000]


def test_the_length_is_checked_before_the_grammar_is_compiled(http):
    body = {"messages": [HI[0] | {"content": "cat " * 3000}], "guided_regex": "(?=a)b"}
    response = http.post("/v1/chat/completions", json=body)
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_thinking_that_the_template_cuts_out_does_not_count(thinker):
    answer = {"role": "assistant", "content": f"<think>{'cat ' * 200_000}</think>So."}
    chat = prepare(thinker, ChatRequest([*HI, answer, *HI]), 2048, "messages")
    assert len(chat.prompt) < 50


def test_many_messages_are_refused_before_a_slow_template_sees_them(served):
    failing = replace(served, chat=ChatModel(served.vocabulary, "{{ raise_exception('slow') }}"))
    with pytest.raises(TooLongError):
        prepare(failing, ChatRequest([HI[0] | {"content": PROSE[:100]}] * 1000), 2048, "messages")
