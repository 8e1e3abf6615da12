"""From a request's sampling fields to the settings that a target gets."""

import math
from collections import Counter

import pytest

from caravan.server import limits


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


def test_digits_are_an_id_as_a_key_and_text_in_a_pair(sampling_of, vocabulary):
    assert biases(sampling_of(logit_bias={"7": 1})) == {7: 1}
    assert biases(sampling_of(logit_bias=[["7", 1]])) == {vocabulary.tokenize("7")[0]: 1}


@pytest.mark.parametrize(
    "fields",
    [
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
