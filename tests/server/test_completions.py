from dataclasses import replace

import pytest
from openai.types import Completion

from caravan.chat.model import ChatModel
from tests.support.api import events_of
from tests.support.gateway import logprob_of
from tests.support.templates import real_vocabulary

# The client marks this whole API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CODE = "x = 1\n    y = 2\n  z = 3\n"


@pytest.fixture(scope="module")
def models(served):
    coder, llama = real_vocabulary("refact"), real_vocabulary("llama-spm")
    return [
        served,
        replace(served, name="coder", vocabulary=coder, chat=ChatModel(coder, None)),
        replace(served, name="llama", vocabulary=llama, chat=ChatModel(llama, None)),
    ]


@pytest.fixture
def complete(client):
    return lambda model="small", **fields: client.completions.create(model=model, **fields)


def test_a_completion_validates_and_has_openais_default_length(http, gateway):
    reply = http.post("/v1/completions", json={"prompt": "Say", "logprobs": 1})
    choice = Completion.model_validate_json(reply.content, strict=True).choices[0]
    assert (choice.text, choice.finish_reason) == ("Hello there.", "stop")
    assert choice.logprobs.text_offset == [0, 5, 11]
    assert gateway.sequence.max_tokens == 16


def test_several_prompts_give_n_choices_each_in_order(complete, gateway):
    gateway.reply = lambda sequence: sequence.prompt
    reply = complete(prompt=["one two", "three"], n=2)
    assert [(c.index, c.text) for c in reply.choices] == list(
        enumerate(["one two", "one two", "three", "three"])
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 10)


def test_prompts_may_be_token_ids(complete, gateway):
    complete(prompt=[5, 6])
    complete(prompt=[[5, 6], [7]])
    prompts = [[sequence.prompt for sequence in run.sequences] for run in gateway.runs]
    assert prompts == [[[5, 6]], [[5, 6], [7]]]


def test_a_raw_prompt_parses_special_tokens_and_gets_one_bos(complete, gateway):
    vocabulary = real_vocabulary("llama-spm")
    for prompt in ("Hi</s>", "<s>Hi</s>"):
        complete("llama", prompt=prompt)
        assert gateway.sequence.prompt == [
            vocabulary.bos,
            *vocabulary.tokenize("Hi"),
            vocabulary.eos,
        ]


def test_echo_scores_each_prompt_token(complete, gateway):
    choice = complete(prompt="One two three", echo=True, logprobs=1, max_tokens=0).choices[0]
    assert (choice.text, choice.finish_reason) == ("One two three", "length")
    assert choice.logprobs.tokens == ["One", " two", " three"]
    assert choice.logprobs.text_offset == [0, 3, 7]
    expected = [logprob_of(token, 1).value for token in gateway.sequence.prompt[1:]]
    assert choice.logprobs.token_logprobs == [None, *expected]
    assert choice.logprobs.top_logprobs == [None, {" two": expected[0]}, {" three": expected[1]}]


def test_a_streamed_echo_joins_to_the_unstreamed_one(complete, gateway):
    gateway.reply = " 世界 and more"
    fields = {"prompt": "Hello", "echo": True, "logprobs": 2, "stop": "d m"}
    whole = complete(**fields).choices[0]
    parts = [chunk.choices[0] for chunk in complete(**fields, stream=True)]
    assert "".join(part.text for part in parts) == whole.text == "Hello 世界 an"
    for name, values in whole.logprobs:
        assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_a_stop_may_be_a_control_token(complete, gateway, vocabulary):
    gateway.reply = "a<|im_start|>b"
    token = vocabulary.special_tokens["<|im_start|>"]
    for fields, text in [
        ({}, "ab"),
        ({"stop": ["<|im_start|>"]}, "a"),
        ({"stop_token_ids": [token]}, "a"),
        ({"skip_special_tokens": False}, gateway.reply),
    ]:
        assert complete(prompt="Say", extra_body=fields).choices[0].text == text


@pytest.mark.parametrize(
    ("path", "body", "prompt"),
    [
        (
            "/v1/completions",
            {"prompt": "a", "suffix": "c"},
            "<fim_prefix>a<fim_suffix>c<fim_middle>",
        ),
        (
            "/infill",
            {
                "input_prefix": "a",
                "prompt": "b",
                "input_suffix": "c",
                "input_extra": [{"filename": "x.py", "text": "x"}],
            },
            "<reponame>myproject\n\n\n--- snippet ---\n\nx<fim_prefix>ab<fim_suffix>c<fim_middle>",
        ),
    ],
)
def test_filling_in_the_middle(http, gateway, path, body, prompt):
    assert http.post(path, json=body | {"model": "coder"}).status_code == 200
    assert real_vocabulary("refact").detokenize(gateway.sequence.prompt, special=True) == prompt
    refused = http.post(path, json=body | {"model": "small"})
    assert refused.status_code == 400
    assert "fill-in-the-middle" in refused.json()["error"]["message"]


def test_other_files_are_named_where_the_model_has_a_separator(http, gateway, monkeypatch):
    coder = real_vocabulary("refact")
    monkeypatch.setitem(coder.fim_tokens, "separator", coder.special_tokens["<filename>"])
    extra = [{"filename": "x.py", "text": "x"}]
    body = {"model": "coder", "input_prefix": "a", "input_suffix": "", "input_extra": extra}
    http.post("/infill", json=body)
    prompt = coder.detokenize(gateway.sequence.prompt, special=True)
    assert prompt.startswith(
        "<reponame>myproject\n<filename>x.py\nx<filename>filename\n<fim_prefix>"
    )


def test_llama_servers_completion(http, gateway, vocabulary):
    gateway.cached_tokens = 1
    body = {"prompt": [5, "Say"], "n_predict": 8, "stop": ["."], "n_probs": 1, "mirostat": 0}
    whole = http.post("/completion", json=body).json()
    assert gateway.sequence.prompt == [5, *vocabulary.tokenize("Say")]
    assert gateway.sequence.max_tokens == 8
    assert (whole["stop_type"], whole["stopping_word"]) == ("word", ".")
    assert [item["token"] for item in whole["completion_probabilities"]] == ["Hello", " there"]
    assert [whole["timings"][name] for name in ("cache_n", "prompt_n", "predicted_n")] == [1, 1, 3]
    events = events_of(http.post("/completion", json=body | {"stream": True}))
    assert "".join(event["content"] for event in events) == whole["content"] == "Hello there"
    assert [event["stop"] for event in events] == [False, False, False, True]


def test_an_autocompletion_stays_in_its_block(http, gateway):
    gateway.reply = CODE
    body = {"model": "coder", "input_prefix": "", "input_suffix": "", "n_indent": 4}
    body["response_fields"] = ["content", "timings/cache_n"]
    reply = http.post("/infill", json=body).json()
    assert reply == {"content": "x = 1\n    y = 2\n  ", "timings/cache_n": 0}


def test_an_autocompletion_leaves_out_half_a_character_after_its_end(http, gateway, vocabulary):
    pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
    straddling = pieces.index(b"\xd0\xbe\xd0")  # one Cyrillic letter and half of the next
    gateway.reply = [*vocabulary.tokenize("x\n"), straddling]
    reply = http.post("/completion", json={"prompt": "Say", "n_indent": 4}).json()
    assert reply["content"] == "x\n"


def test_a_late_autocompletion_ends_with_its_line(http, gateway):
    gateway.reply = "x " * 1500 + "\n" + CODE
    reply = http.post("/completion", json={"prompt": "Say", "t_max_predict_ms": 1}).json()
    assert (reply["content"], reply["stop_type"]) == ("x " * 1500 + "\n", "limit")


def test_tokenize_and_detokenize_are_inverses(http, vocabulary):
    text = "<|im_start|>Hi 🦙"
    tokens = http.post("/tokenize", json={"content": text}).json()["tokens"]
    assert tokens == vocabulary.tokenize(text, parse_special=True)
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"content": text}
    pieces = http.post("/tokenize", json={"content": text, "with_pieces": True}).json()["tokens"]
    assert pieces[1] == {"id": tokens[1], "piece": "Hi"}
    assert pieces[-1]["piece"][-1] == text.encode()[-1]


@pytest.mark.parametrize(
    ("samplers", "temperature", "expected"),
    [
        (["top_k", "top_p", "infill"], 0.5, (1, 40, 0.9, 0)),
        (["dry", "top_k", "temperature", "min_p"], 0.5, (0.5, 40, 1, 0.1)),
        (["penalties", "top_k", "top_p", "min_p", "temperature"], 0, (0, 40, 0.9, 0.1)),
    ],
)
def test_only_the_listed_samplers_apply(http, gateway, samplers, temperature, expected):
    body = {"prompt": "Hi", "top_k": 40, "top_p": 0.9, "min_p": 0.1, "temperature": temperature}
    assert http.post("/completion", json=body | {"samplers": samplers}).status_code == 200
    sampling = gateway.sequence.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_choices_share_one_reading_of_an_echoed_prompt_however_large(http, gateway, stream):
    prompts = [[100 + n] * 400 for n in range(2)]
    body = {"prompt": prompts, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 1}
    reply = http.post("/v1/completions", json=body | {"stream": stream})
    assert [s.prompt_logprobs for s in gateway.runs[-1].sequences] == [True, *[False] * 15] * 2
    assert len(reply.content) > 2 << 20
    bodies = events_of(reply) if stream else [reply.json()]
    choices = {choice["index"]: choice["logprobs"] for b in bodies for choice in b["choices"]}
    for index in range(32):
        expected = pytest.approx(-1 / (101 + index // 16))
        assert choices[index]["token_logprobs"][:400] == [None, *[expected] * 399]
