import copy
import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

from caravan.llama.batch import LlamaBatch
from caravan.llama.context import Context
from caravan.llama.errors import ClosedError
from caravan.llama.library import lib
from caravan.llama.model import Model


@pytest.fixture
def freed(monkeypatch):
    """The native frees, in order, of what the test creates."""
    order = []
    for name, function in ("context", "llama_free"), ("model", "llama_model_free"):
        real = getattr(lib, function)
        monkeypatch.setattr(lib, function, lambda p, n=name, f=real: order.append(n) or f(p))
    gc.collect()
    order.clear()
    return order


def test_with_frees_once(tiny_path, freed):
    with Model(tiny_path()) as model:
        with Context(model, n_threads=1) as context:
            context.decode([5])
        assert freed == ["context"]
    context.close()
    model.close()
    assert freed == ["context", "model"]


def test_collection_frees_the_context_first_even_in_a_cycle(tiny, freed):
    context = tiny()
    context.model.cycle = context
    del context
    gc.collect()
    assert freed == ["context", "model"]


def test_closing_a_model_closes_what_uses_it(tiny, freed):
    context = tiny()
    model = context.model
    model.close()
    assert freed == ["context", "model"]
    for use in (
        context.clear,
        lambda: context.decode([5]),
        lambda: context.save(0),
        lambda: model.tokenize("a"),
        lambda: model.vocabulary.end_tokens,
        lambda: Context(model),
    ):
        with pytest.raises(ClosedError):
            use()


def test_a_vocabulary_keeps_its_model(tiny_path, freed):
    vocabulary = Model(tiny_path(), vocab_only=True).vocabulary
    gc.collect()
    assert (vocabulary.detokenize(vocabulary.tokenize("hi")), freed) == ("hi", [])
    del vocabulary
    assert freed == ["model"]


def test_a_view_of_logits_delays_the_release(tiny, freed):
    context = tiny()
    row = context.decode_batch(LlamaBatch.get_one([5]))[0]
    context.model.close()
    assert (np.isfinite(row).all(), freed) == (True, [])
    del row
    assert freed == ["context", "model"]


def test_closing_during_another_threads_decode(tiny):
    context, decoding, errors = tiny(), threading.Event(), []

    def work():
        try:
            while True:
                context.clear()
                decoding.set()
                context.decode(range(200))
        except ClosedError as error:
            errors.append(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    decoding.wait()
    context.model.close()
    thread.join()
    assert len(errors) == 1


def test_memory_returns_to_the_system(small_model):
    """In a new process: here, the model could land in room that earlier tests left in the heap."""
    script = """
import sys, psutil
from caravan import Context, Model
process = psutil.Process()
with Model(sys.argv[1], n_gpu_layers=0) as model:
    context = Context(model, n_ctx=8192, n_threads=1)
    context.decode([5])
    held = process.memory_info().rss
print(held - process.memory_info().rss, model.size_bytes + 8192 * model.kv_bytes_per_cell())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, small_model])
    returned, expected = map(int, printed.split())
    assert returned > 0.9 * expected


def test_native_memory_is_not_copied(tiny):
    with pytest.raises(TypeError, match="native memory"):
        copy.deepcopy(tiny().model)
