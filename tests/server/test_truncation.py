"""Input is cut only when a request asks for it, and the reply says so."""

import random
import threading
from dataclasses import replace
from itertools import pairwise

import pytest

from caravan.server.pairs import PairEncoder
from tests.support.api import WEATHER, events_of
from tests.support.templates import real_vocabulary

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "Keep this rule."}
# How each API asks, and where it has the conversation.
ASKING = {
    CHAT: ({"truncate_prompt_tokens": -1}, "messages"),
    "/v1/responses": ({"truncation": "auto"}, "input"),
    "/api/chat": ({"stream": False}, "messages"),
}


@pytest.fixture(scope="module")
def bert():
    return real_vocabulary("bert-bge")


@pytest.fixture(scope="module")
def models(thinker, bert):
    encoder = replace(thinker, vocabulary=bert, chat=None)
    return [
        thinker,
        replace(encoder, name="embedder", task="embed"),
        replace(encoder, name="ranker", task="rerank", pairs=PairEncoder(bert, {})),
    ]


def turns(count, seed=0):
    rng = random.Random(seed)
    return [
        {"role": ("user", "assistant")[i % 2], "content": f"<{i}> " + "word " * rng.randint(5, 60)}
        for i in range(count)
    ]


@pytest.mark.parametrize("path", ASKING)
def test_old_messages_go_when_asked_and_the_reply_says_so(http, gateway, prompt_text, path):
    (asking, field), messages = ASKING[path], turns(101)
    body = {field: [SYSTEM, *messages]}
    assert http.post(path, json=body | {"truncate": False}).status_code == 400
    response = http.post(path, json=body | asking)
    dropped = response.json()["truncation_report"]["messages"]
    assert response.headers["x-caravan-truncated"] == f"messages={dropped}"
    assert [f"<{i}>" in prompt_text() for i in range(101)] == [i >= dropped for i in range(101)]
    assert (messages[dropped]["role"], "Keep this rule." in prompt_text()) == ("user", True)
    assert gateway.sequence.max_tokens >= 2048 // 8

    short = http.post(path, json={field: messages[:3]} | asking)
    assert "truncation_report" not in short.json()
    assert "x-caravan-truncated" not in short.headers


def test_a_stream_reports_it_too(http):
    body = {"messages": turns(101), "truncate_prompt_tokens": 300, "stream": True}
    response = http.post(CHAT, json=body | {"stream_options": {"include_usage": True}})
    last = events_of(response)[-1]
    assert last["usage"]["prompt_tokens"] <= 300
    assert response.headers["x-caravan-truncated"].endswith(
        f"={last['truncation_report']['messages']}"
    )


@pytest.mark.parametrize("rule_words", [3, 800])
def test_most_turns_of_a_long_chat_continue_the_last_prompt(http, gateway, rule_words):
    system, messages = {"role": "system", "content": "rule " * rule_words}, turns(161, seed=1)
    for count in range(1, len(messages) + 1, 2):
        body = {"messages": [system, *messages[:count]], "truncate_prompt_tokens": -1}
        assert http.post(CHAT, json=body).is_success
    prompts = [run.sequences[0].prompt for run in gateway.runs]
    restarts = sum(after[: len(before)] != before for before, after in pairwise(prompts))
    room, history = 2048 * 7 // 8 - rule_words, sum(m["content"].count(" ") + 8 for m in messages)
    assert 0 < restarts <= history / (room / 2)
    assert min(map(len, prompts[40:])) > rule_words + room / 4


def test_an_agent_keeps_its_task_and_no_result_loses_its_call(http, prompt_text):
    messages = [SYSTEM, {"role": "user", "content": "The task."}]
    for step in range(40):
        call = {
            "id": f"c{step}",
            "function": {"name": "f", "arguments": {"city": f"<call {step}>"}},
        }
        result = {
            "role": "tool",
            "tool_call_id": f"c{step}",
            "content": f"<result {step}>" + " x" * 80,
        }
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    tools = [{"function": {"name": "f", "parameters": WEATHER}}]
    http.post(CHAT, json={"messages": messages, "tools": tools, "truncate_prompt_tokens": -1})
    text = prompt_text()
    kept = [step for step in range(40) if f"<call {step}>" in text]
    assert kept == [step for step in range(40) if f"<result {step}>" in text]
    assert 0 < kept[0] < kept[-1] == 39
    assert "The task." in text


def test_the_last_turn_is_never_cut(http, gateway):
    def ask(words):
        last = {"role": "user", "content": "cat " * words}
        return http.post(CHAT, json={"messages": [*turns(4), last], "truncate_prompt_tokens": -1})

    assert ask(1900).json()["truncation_report"] == {"messages": 4}
    assert len(gateway.sequence.prompt) > 1900
    assert ask(2100).json()["error"]["code"] == "context_length_exceeded"


def test_a_document_that_fits_is_not_dropped_with_the_turn_before_it(http, prompt_text):
    document = {"role": "user", "content": "1,2,3,4,5,6\n" * 20 + "prose " * 1200}
    old, answer = {"role": "user", "content": "old " * 400}, {"role": "assistant", "content": "Ok"}
    messages = [old, answer, document, answer, {"role": "user", "content": "Sum it up"}]
    reply = http.post("/api/chat", json={"messages": messages, "stream": False}).json()
    assert reply["truncation_report"] == {"messages": 2}
    assert document["content"] in prompt_text()


@pytest.mark.parametrize("path", ASKING)
def test_a_stream_is_cut_to_the_real_context_of_a_model_that_wakes(
    http, gateway, monkeypatch, path
):
    monkeypatch.setattr("caravan.server.service._BRIEF_WAIT_S", 0.01)
    (asking, field), gateway.context = ASKING[path], None
    threading.Timer(0.2, setattr, (gateway, "context", 512)).start()
    response = http.post(path, json={field: turns(41)} | asking | {"stream": True})
    assert "there" in response.text
    assert len(gateway.sequence.prompt) < 512


def test_a_raw_prompt_loses_its_beginning(http, gateway, vocabulary):
    text = " ".join(map(str, range(50_000)))
    body = {"prompt": ["short", text], "truncate_prompt_tokens": 100, "echo": True}
    reply = http.post("/v1/completions", json=body).json()
    assert gateway.runs[-1].sequences[1].prompt == vocabulary.tokenize(text)[-100:]
    assert reply["truncation_report"] == {"prompts": [1]}
    assert reply["choices"][1]["text"].endswith("49999Hello there.")
    assert len(reply["choices"][1]["text"]) < 200


LONG = " ".join(f"w{i}" for i in range(20_000))


@pytest.mark.parametrize(
    ("path", "asking", "tokens", "keeps_end"),
    [
        ("/v1/embeddings", {"truncate_prompt_tokens": -1}, 2048, False),
        ("/v1/embeddings", {"truncate_prompt_tokens": 50, "truncation_side": "left"}, 50, True),
        ("/v1/embeddings", {"truncate": "START"}, 2048, True),
        ("/v1/embeddings", {"truncation": True}, 2048, False),
        ("/api/embed", {}, 2048, False),
        ("/api/embed", {"options": {"num_ctx": 50}}, 50, False),
    ],
)
def test_an_input_is_cut_between_its_special_tokens(
    http, gateway, bert, path, asking, tokens, keeps_end
):
    reply = http.post(path, json={"input": ["short", LONG]} | asking).json()
    first, *inner, last = bert.tokenize(LONG, add_special=True)
    kept = inner[2 - tokens :] if keeps_end else inner[: tokens - 2]
    assert gateway.runs[-1].sequences[1].prompt == [first, *kept, last]
    assert reply["truncation_report"] == {"inputs": [1]}


@pytest.mark.parametrize("bad", ["", LONG], ids=["empty", "long"])
def test_a_bad_input_among_many_is_named_by_its_index(http, bad):
    error = http.post("/v1/embeddings", json={"input": ["a", "b", bad]}).json()["error"]
    assert error["param"] == "input[2]"
    assert ("truncate_prompt_tokens" in error["message"]) == bool(bad)


def test_a_document_is_cut_and_its_query_is_not(http, gateway, bert, models):
    body = {"query": "a b c", "documents": [LONG, "short"]}
    assert http.post("/v2/rerank", json=body).json()["error"]["param"] == "documents[0]"
    *start, separator = models[2].pairs.encoder("a b c")("")
    for asking, room in (({"max_tokens_per_doc": 7}, 7), ({"truncate": True}, 2047 - len(start))):
        reply = http.post("/v2/rerank", json=body | asking).json()
        assert gateway.sequence.prompt == [*start, *bert.tokenize(LONG)[:room], separator]
        assert reply["truncation_report"] == {"inputs": [0]}
    too_few = http.post("/v2/rerank", json=body | {"truncate_prompt_tokens": 3})
    assert too_few.json()["error"]["param"] == "query"
