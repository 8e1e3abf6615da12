from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from caravan.llama.grammar import MASK_CPU_S, MASK_RESERVE_CPU_S, tokenize_continuation
from tests.chat.helpers import compiler_of
from tests.support.templates import real_vocabulary


@pytest.fixture(params=["gpt-2", "phi-3"], ids=["bpe", "sentencepiece"])
def vocabulary(request):
    return real_vocabulary(request.param)


def start(vocabulary, rule, text=""):
    grammar = compiler_of(vocabulary).compile(f"start: {rule}")
    for token in tokenize_continuation(vocabulary, text):
        grammar.advance(token)
    return grammar


def allowed(grammar, vocabulary):
    logits = np.arange(vocabulary.size, dtype=np.float32)
    grammar.mask(logits)
    tokens = np.flatnonzero(logits > -np.inf)
    assert (logits[tokens] == tokens).all()
    return set(tokens.tolist())


def test_the_mask_leaves_exactly_the_tokens_that_fit(vocabulary):
    digits = {token for token in range(vocabulary.size) if vocabulary.piece(token).isdigit()}
    assert allowed(start(vocabulary, "/[0-9]+/"), vocabulary) == digits
    assert allowed(start(vocabulary, "/[0-9]+/", "7"), vocabulary) == digits | vocabulary.end_tokens


def test_free_text_holds_no_token_that_decodes_to_nothing(vocabulary):
    tokens = allowed(start(vocabulary, "/(?s:.+)/"), vocabulary)
    assert len(tokens) > vocabulary.size * 0.9
    assert all(vocabulary.piece(token) for token in tokens)
    assert not tokens & vocabulary.end_tokens


def test_forced_text_comes_in_the_tokenisers_own_tokens(vocabulary):
    grammar = start(vocabulary, '"The answer, 日本語, is:\\n" /[0-9]/')
    forced = grammar.forced()
    assert (
        forced == grammar.forced() == tokenize_continuation(vocabulary, "The answer, 日本語, is:\n")
    )
    assert vocabulary.detokenize(forced) == "The answer, 日本語, is:\n"
    for token in forced:
        grammar.advance(token)
    assert grammar.forced() == []
    assert not grammar.done


def test_a_finished_grammar_allows_only_an_end(vocabulary):
    grammar = start(vocabulary, '"yes" | "no"', "yes")
    assert grammar.done
    assert grammar.forced() == []
    assert allowed(grammar, vocabulary) == vocabulary.end_tokens


def test_accepts_counts_the_valid_prefix_without_advancing(vocabulary):
    grammar = start(vocabulary, "/[a-z ]+/")
    words = tokenize_continuation(vocabulary, "one two")
    assert grammar.accepts([*words, *tokenize_continuation(vocabulary, "3"), *words]) == len(words)
    for end in vocabulary.end_tokens:
        assert grammar.accepts([end]) == 0
        assert grammar.accepts([*words, end, *words]) == len(words) + 1


def test_a_refused_token_leaves_the_grammar_usable(vocabulary):
    grammar = start(vocabulary, "/[0-9]+/")
    before = allowed(grammar, vocabulary)
    for token in (tokenize_continuation(vocabulary, "x")[0], vocabulary.eos):
        with pytest.raises(ValueError, match="does not allow"):
            grammar.advance(token)
    assert allowed(grammar, vocabulary) == before


def test_an_end_token_finishes_a_grammar_that_could_go_on(vocabulary):
    grammar = start(vocabulary, "/[0-9]+/", "1")
    assert not grammar.done
    grammar.advance(vocabulary.eos)
    assert grammar.done


def test_slow_masks_end_their_request_and_no_other(vocabulary, monkeypatch):
    def mask(grammar, cpu_s):
        clock = SimpleNamespace(thread_time=count(step=cpu_s).__next__)
        monkeypatch.setattr("caravan.llama.grammar.time", clock)
        assert allowed(grammar, vocabulary)

    grammar, slow_s = start(vocabulary, "/[0-9]+/"), MASK_CPU_S + 0.6 * MASK_RESERVE_CPU_S
    for cpu_s in [slow_s, *[0] * 30, slow_s, slow_s]:  # quick masks refill the reserve, to its cap
        mask(grammar.copy(), cpu_s)
    with pytest.raises(ValueError, match="too complex"):
        mask(grammar, 0)
    mask(start(vocabulary, "/[0-9]+/"), 0)


def test_a_row_wider_than_the_widest_object_needs_is_refused(vocabulary):
    options = " | ".join(f'/[a-f]/ "{number}"' for number in range(3000))
    with pytest.raises(ValueError, match="too complex"):
        allowed(start(vocabulary, f"/[x-z]/ ({options})", "x"), vocabulary)


def test_copies_of_one_grammar_advance_apart_on_many_threads(vocabulary):
    def left(written):
        return start(vocabulary, "/(a ){8}/", "a " * written).forced()

    with ThreadPoolExecutor(4) as pool:
        texts = [vocabulary.detokenize(tokens) for tokens in pool.map(left, range(8))]
    assert [text.count("a") for text in texts] == list(range(8, 0, -1))


@pytest.mark.parametrize("rule", ["missing", '"a" (', "/[a-z]/ & /[0-9]/", "start", "<[999999]>"])
def test_a_broken_or_empty_grammar_is_refused(vocabulary, rule):
    with pytest.raises(ValueError, match=r"\w"):
        start(vocabulary, rule)
