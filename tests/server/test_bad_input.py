import gzip
import json
import re
from dataclasses import replace

import pytest

from caravan.chat.model import ChatModel
from caravan.server import limits
from caravan.server.dialects import body as body_module
from tests.support.api import GENERATING, HI

CHAT, TEXT, RESPONSES, MESSAGES, LLAMA = GENERATING
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}
OBJECT = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.fixture(scope="module")
def models(served, thinker):
    noting = ChatModel(served.vocabulary, "{{ note }}{{ messages[-1].content }}")
    return [served, replace(thinker, name="thinker"), replace(served, name="noting", chat=noting)]


def message_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": IMAGE}, "messages[0].content[0]"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"logit_bias": {"99999999": 5}}, "logit_bias"),
        (CHAT, {"logit_bias": {"five": "much"}}, "logit_bias"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "nan"}, "temperature"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"n": limits.CHOICES + 1}, "n"),
        (CHAT, {"top_logprobs": limits.TOP_LOGPROBS + 1}, "top_logprobs"),
        (CHAT, {"stop": ["x"] * (limits.STOPS + 1)}, "stop"),
        (CHAT, {"stop": "x" * (limits.STOP_CHARS + 1)}, "stop"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"json_schema": IMPOSSIBLE}, "json_schema"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [[]]}, "prompt[0]"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
        (TEXT, {"prompt": [[1], 5]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 17, "n": 128}, "prompt"),
        (TEXT, {"grammar": "root ::= ("}, "grammar"),
        (TEXT, {"stop_token_ids": [10**6]}, "stop_token_ids"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": ""}, "input"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].id"),
        (RESPONSES, {"input": [{"type": "novel"}]}, "input[0].type"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": IMAGE}, "messages[0].content[0]"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (LLAMA, {"prompt": ["a", -1]}, "prompt"),
        (LLAMA, {"samplers": ["magic"]}, "samplers"),
        (LLAMA, {"samplers": ["top_p", "hiccup"]}, "samplers"),
        (RESPONSES, {"input": "cat " * 3000, "truncation": "auto"}, "input"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"n": 2}, "n"),
        (MESSAGES, {"grammar": 'root ::= "a"'}, "grammar"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -1}}, "budget_tokens"),
        (LLAMA, {"prompt": ["a", 5] * (limits.SEQUENCES + 1)}, "prompt"),
        (TEXT, {"add_special_tokens": False}, "add_special_tokens"),
        (TEXT, {"grammar": 'root ::= "a"', "guided_grammar": 'root ::= "b"'}, "grammar"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        (RESPONSES, {"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"n_cmpl": 2}, "n_cmpl"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES, {"resumption": {"type": "enabled"}}, "resumption"),
        (MESSAGES, {"output_config": {"format": OBJECT}, "output_format": OBJECT}, "output_format"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_wrong_field_is_named_before_any_stream(http, gateway, path, fields, field):
    response = http.post(path, json=GENERATING[path] | fields | {"stream": True})
    assert re.search(rf"(?<!\w){re.escape(field)}(?!\w)", message_of(response))
    if path == MESSAGES:
        assert response.json()["type"] == "error"
    else:
        assert response.json()["error"]["param"] == field
    assert not gateway.runs
    assert http.post(path, json=GENERATING[path]).status_code == 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud83e and so on"}', "prompt"),
        (b'{"prompt": "Hi", "top_p": NaN}', "top_p"),
        (b'{"prompt": "Hi", "top_p": -Infinity}', "top_p"),
        (b'{"prompt": "Hi", "top_p": 1e999}', "top_p"),
        (b'{"prompt": "Hi", "x": %b}' % (b"[" * 64 + b"]" * 64), "nested deeper"),
        (b'{"prompt": [%b1]}' % (b"1," * limits.JSON_VALUES), "JSON values"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_broken_body_is_explained(http, body, cause):
    assert cause in message_of(http.post(TEXT, content=body))


def test_a_compressed_body_is_named(http):
    response = http.post(TEXT, content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    assert "Content-Encoding" in message_of(response, 415)


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, LLAMA])
@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_token_limit_holds_under_any_of_its_names(http, gateway, path, name):
    http.post(path, json=GENERATING[path] | {name: 2})
    assert gateway.sequence.max_tokens == 2


def test_a_bom_and_brackets_in_text_are_ordinary(http, prompt_text):
    prompt = '\\"' + "[" * 100 + "\\"
    body = json.dumps({"prompt": prompt, "x": "{" * 100}).encode("utf-8-sig")
    assert http.post(TEXT, content=body).status_code == 200
    assert prompt_text() == prompt


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_has_a_limit(http, chunked):
    body = b" " * (limits.BODY_BYTES + 1)
    response = http.post(TEXT, content=iter([body]) if chunked else body)
    assert str(limits.BODY_BYTES) in message_of(response, 413)


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, LLAMA])
def test_a_prompt_must_leave_room_for_a_reply(http, gateway, path):
    http.post(path, json=GENERATING[path])
    tokens = len(gateway.sequence.prompt)
    for gateway.context in (tokens - 1, tokens):
        response = http.post(path, json=GENERATING[path] | {"stream": True})
        assert re.findall(r"\d+", message_of(response)) == [str(gateway.context), str(tokens)]
        assert response.json()["error"]["code"] == "context_length_exceeded"
    gateway.context = tokens + 1
    assert http.post(path, json=GENERATING[path]).status_code == 200


def thought(words):
    return {"role": "assistant", "content": "So.", "reasoning_content": "cat " * words}


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"messages": [HI[0] | {"content": "cat " * 2_000_000}]}, "about 200"),
        ({"messages": HI * limits.MESSAGES}, "about "),
        ({"messages": [*HI, thought(500_000)], "model": "thinker"}, "about "),
        ({"chat_template_kwargs": {"note": "cat " * 500_000}, "model": "noting"}, "about 50"),
    ],
    ids=["content", "messages", "reasoning", "kwargs"],
)
def test_a_huge_prompt_is_refused_from_its_beginning(http, vocabulary, monkeypatch, fields, length):
    read_chars, tokenize = [], vocabulary.tokenize

    def counting(text, **options):
        read_chars.append(len(text))
        return tokenize(text, **options)

    monkeypatch.setattr(vocabulary, "tokenize", counting)
    assert length in message_of(http.post(CHAT, json={"messages": HI} | fields))
    assert 0 < sum(read_chars) < 100_000


def test_reasoning_that_the_template_drops_counts_only_against_a_fixed_limit(http):
    def send(words):
        return http.post(CHAT, json={"model": "thinker", "messages": [*HI, thought(words), *HI]})

    assert send(100_000).status_code == 200
    assert str(limits.TOKENIZED_CHARS) in message_of(send(limits.TOKENIZED_CHARS // 4 + 1))


def test_unknown_routes_and_methods_get_an_error_body(http):
    assert "/v1/nothing" in message_of(http.get("/v1/nothing"), 404)
    assert "GET" in message_of(http.get(CHAT), 405)


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 5, 1000])
def test_a_bodys_structure_is_the_same_in_slices_of_any_size(monkeypatch, slice_bytes):
    monkeypatch.setattr(body_module, "_SLICE_BYTES", slice_bytes)
    data = rb'{"a\\":["\\\"\n","\"\\\\"]}'
    assert b"".join(body_module._structure(data)) == b'{""["",""]}'
