from itertools import pairwise

import numpy as np
import pytest

from benchmarks.window_model import write_window_model
from caravan import Context, Model
from caravan.errors import UserError
from tests.support.tiny_models import write_tiny_model

WINDOW = 24


def last_logits(path, lengths):
    with Model(path) as model, Context(model, n_ctx=256) as context:
        tokens = model.tokenize("A caravan crosses the desert, and halts at every well. " * 8)
        return [context.decode(tokens[start:end]) for start, end in pairwise([0, *lengths])]


@pytest.mark.parametrize("quantised", [False, True])
def test_it_is_the_original_within_the_window_only(quantised, request, tmp_path):
    if quantised:
        original = request.getfixturevalue("small_model")
    else:
        original = write_tiny_model(tmp_path / "plain.gguf", "attention")
    rewritten = write_window_model(original, tmp_path / "window.gguf", WINDOW)
    plain, window = (last_logits(path, [WINDOW, 3 * WINDOW]) for path in (original, rewritten))
    np.testing.assert_allclose(window[0], plain[0], atol=1e-4)
    assert np.abs(window[1] - plain[1]).max() > 0.5


def test_only_a_llama_is_rewritten(tmp_path):
    with pytest.raises(UserError, match="not a Llama"):
        write_window_model(write_tiny_model(tmp_path / "m", "hybrid"), tmp_path / "w", WINDOW)
