"""Comparing greedy text from real llama.cpp, whose logits shift a little with batch shape."""

import numpy as np

from caravan import Sampler

NEAR_TIE = 0.5  # logits


def assert_greedy(context, prompt, text, max_tokens):
    """`text` is what `Context.generate` gives, or leaves it at a near tie. Returns which."""
    if text == context.generate(Sampler.greedy(), prompt, max_tokens):
        return True
    vocabulary, rest = context.model.vocabulary, text.encode()
    context.clear()
    logits = context.decode(prompt)

    def continues(token):
        if token in vocabulary.end_tokens:
            return not rest
        return rest.startswith(vocabulary.piece(token))

    for _ in range(max_tokens):
        close = np.flatnonzero(logits >= logits.max() - NEAR_TIE).tolist()
        best = int(logits.argmax())
        if any(continues(token) for token in close if token != best):
            return False
        assert continues(best), f"{text!r} leaves the greedy text where nothing is close"
        rest = rest[len(vocabulary.piece(best)) :]
        logits = context.decode([best])
    raise AssertionError(f"{text!r} is longer than the greedy text")
