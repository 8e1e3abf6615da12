"""From a request's sampling fields to the settings that a target gets."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from caravan.cluster.sampling.sampler import is_plain
from caravan.cluster.sampling.settings import LLAMA_ORDER
from caravan.config.sampling import SamplingDefaults
from caravan.server import limits
from caravan.server.dialects.body import parse
from caravan.server.dialects.fields import GenerationBody


@pytest.fixture
def sampling_of(http, gateway):
    def send(**fields):
        response = http.post("/completion", json={"prompt": "Hi"} | fields)
        assert response.status_code == 200, response.text
        return gateway.sequence.sampling

    return send


def biases(sampling):
    return dict(zip(sampling.logit_bias.tokens, sampling.logit_bias.values, strict=True))


@pytest.mark.parametrize("form", [dict, list])
def test_each_token_of_a_text_gets_its_bias(sampling_of, vocabulary, form):
    [the] = vocabulary.tokenize(" the")
    text = " the the unfathomable <|im_end|>"
    given = form([(text, -2), (the, 0.5), ("Paris", False), (" 5 ", 1)])
    expected = Counter({the: 0.5} | dict.fromkeys(vocabulary.tokenize("Paris"), -math.inf))
    expected.update({token: -2 * n for token, n in Counter(vocabulary.tokenize(text)).items()})
    expected.update(vocabulary.tokenize(" 5 "))
    assert biases(sampling_of(logit_bias=given)) == dict(expected)
    assert expected[the] == -3.5
    assert not vocabulary.end_tokens & expected.keys()


def test_digits_are_an_id(sampling_of):
    assert biases(sampling_of(logit_bias={"7": 1})) == {7: 1}
    assert biases(sampling_of(logit_bias=[["7", 1]])) == {7: 1}


def test_what_front_ends_send_for_a_sampler_that_is_off_is_not_checked(sampling_of):
    idle = {"dry_allowed_length": 256, "dry_sequence_breakers": "\n", "xtc_threshold": 1.5}
    assert is_plain(sampling_of(**idle))
    as_json = sampling_of(dry_multiplier=1, dry_sequence_breakers='["\\n", "a"]')
    assert as_json.dry_sequence_breakers == ("\n", "a")


@pytest.mark.parametrize(
    "fields",
    [
        {"samplers": "kq"},
        {"samplers": ["top_k", "mirostat"]},
        {"dry_sequence_breakers": [str(n) for n in range(65)], "dry_multiplier": 1},
        {"dry_sequence_breakers": "\n", "dry_multiplier": 1},
        {"dry_allowed_length": 256, "dry_multiplier": 1},
        {"xtc_probability": 2},
        {"min_tokens": -1},
        {"logit_bias": {"five": True}},
        {"logit_bias": {"a " * 200_000: 1}},
        {"logit_bias": [[n, 1] for n in range(1, limits.LOGIT_BIASES)] + [[" Zebra Yacht", 1]]},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_wrong_field_is_named(http, gateway, fields):
    response = http.post("/completion", json={"prompt": "Hi"} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(next(iter(fields)))
    assert not gateway.runs


def test_the_other_samplers_reach_the_target(sampling_of):
    fields = {
        "dry_multiplier": 0.8,
        "dry_base": 2,
        "dry_allowed_length": 3,
        "dry_penalty_last_n": -1,
        "xtc_probability": 0.5,
        "xtc_threshold": 0.2,
        "top_n_sigma": 1.5,
        "dynatemp_range": 0.25,
        "dynatemp_exponent": 2,
        "min_keep": 3,
        "min_tokens": 2,
    }
    sampling = sampling_of(**fields, typ_p=0.9, dry_sequence_breakers=["Bob said", "Bob said"])
    assert {name: getattr(sampling, name) for name in fields} == fields
    assert (sampling.typical_p, sampling.dry_sequence_breakers) == (0.9, ("Bob said",))
    assert sampling.breakers.tails
    assert sampling_of(dry_base=0).dry_base == 1.75


@pytest.mark.parametrize(
    "samplers", ["mxt", "min_p;xtc;temp", ["Min-P", "xtc", "infill", "temp", "minp"]]
)
def test_an_order_has_several_spellings(sampling_of, samplers):
    sampling = sampling_of(samplers=samplers, min_p=0.1, xtc_probability=1, temperature=2, top_k=5)
    assert (sampling.samplers, sampling.top_k) == (("min_p", "xtc", "temperature"), 0)


@pytest.mark.parametrize(
    ("fields", "is_quick"),
    [
        ({"temperature": 0.5, "top_k": 9, "top_n_sigma": 0, "presence_penalty": 1}, True),
        ({"temperature": 1, "top_k": 9, "top_p": 0.9, "dry_multiplier": 1}, True),
        ({"temperature": 0, "top_p": 0.9, "min_p": 0.1}, True),
        ({"temperature": 0.5, "top_p": 0.9}, False),
    ],
)
def test_an_order_that_changes_nothing_keeps_the_quick_path(sampling_of, fields, is_quick):
    assert is_plain(sampling_of(**fields, samplers=LLAMA_ORDER)) == is_quick


def test_a_requests_order_overrides_the_models_and_that_the_dialects(served):
    class Late(GenerationBody):
        default_samplers = ("top_p", "min_p", "temperature")

    def order(own, **configured):
        model = replace(
            served, sampling={"temperature": 2, "top_p": 0.5, "min_p": 0.1} | configured
        )
        return parse(own, Late).settings(model).sampling.samplers

    assert order(b"{}") == Late.default_samplers
    assert order(b"{}", samplers=["min_p", "top_p"]) == ("min_p", "top_p")
    assert order(b'{"samplers": "pt"}', samplers=["min_p"]) == ("top_p", "temperature")


def test_a_gguf_recommends_an_order_but_turns_no_stage_off():
    keys = {"sequence": "temperature;min_p;top_k", "xtc_probability": "0.5", "top_k": "-1"}
    found = SamplingDefaults.recommended({f"general.sampling.{k}": v for k, v in keys.items()})
    order = found.pop("samplers")
    assert found == {"xtc_probability": 0.5}
    assert sorted(order) == sorted(LLAMA_ORDER)
    assert order[:2] == ["penalties", "dry"]
    assert order.index("temperature") < order.index("min_p") < order.index("top_k")


@pytest.mark.parametrize("kind", ["stop", "stop_token_ids"])
@pytest.mark.parametrize(("min_tokens", "text"), [(1, "a"), (2, "a, b"), (4, "a, b, c")])
def test_no_stop_ends_a_reply_before_min_tokens(http, gateway, vocabulary, kind, min_tokens, text):
    gateway.reply = "a, b, c, d"
    stops = [","] if kind == "stop" else vocabulary.tokenize(",")
    body = {"prompt": "Hi", "min_tokens": min_tokens, kind: stops}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == text
    assert list(gateway.sequence.sampling.end_tokens) == body.get("stop_token_ids", [])
