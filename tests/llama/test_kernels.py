"""Which kernels a model gets, what they cost in memory and quality, and when they stand down."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks.llama_source import llama_cpp_source
from benchmarks.quality import predict
from caravan import Context, Model
from caravan.cluster.specs import EngineSpec
from caravan.llama import host
from caravan.llama import kernels as choosing
from caravan.llama.backend import LlamaBackend
from caravan.llama.errors import OptionError
from caravan.llama.quantize import quantize
from tests.support.simulated_gpu import SimulatedGpu, install

TOKENS = list(range(10, 50))


def logits(model, **options):
    return Context(model, n_ctx=256, n_threads=1, **options).decode(TOKENS)


@pytest.fixture
def buffers(caplog):
    """The kinds of buffer that llama.cpp has said it put weights in."""
    caplog.set_level("DEBUG", "caravan.llama")
    return lambda: {m.split()[1] for m in caplog.messages if "model buffer size" in m}


@pytest.mark.parametrize("kind", ["attention", "experts", "window", "hybrid", "recurrent"])
def test_each_kind_of_model_agrees_with_the_stock_kernels(kernels, tiny_path, kind):
    ours, stock = (Model(tiny_path(kind), kernels=choice) for choice in ("caravan", "stock"))
    assert (ours.kernels.name, stock.kernels.name) == (
        next(iter(kernels.instruction_sets)),
        "stock",
    )
    np.testing.assert_allclose(logits(ours), logits(stock), atol=0.05)
    assert (logits(ours) != logits(stock)).any()


@pytest.mark.parametrize("options", [{"flash_attn": "disabled"}, {"type_k": "q4_0"}])
def test_what_they_do_not_cover_runs_on_the_stock_kernels(kernels, tiny_path, tmp_path, options):
    quantize(tiny_path(), path := tmp_path / "model.gguf", "Q4_1")
    ours, stock = (
        logits(Model(path, kernels=choice), **options) for choice in ("caravan", "stock")
    )
    # The output matrix is Q8_0, which the two multiply with different roundings of its inputs.
    assert np.linalg.norm(ours - stock) < 0.02 * np.linalg.norm(stock)


def test_perplexity_is_within_half_a_percent_of_the_stock_kernels(kernels, small_model):
    text = (llama_cpp_source() / "CONTRIBUTING.md").read_text()[:10_000]
    ours, stock = (predict(small_model, k, text, n_threads=1)[1] for k in ("caravan", "stock"))
    assert ours == pytest.approx(stock, rel=0.005)


def test_packed_weights_take_no_more_memory_than_the_file(kernels, small_model, buffers):
    Model(small_model, kernels="caravan").close()  # for what a first load allocates and keeps
    before = psutil.Process().memory_info().rss
    with Model(small_model, vocab_only=True):
        vocabulary_bytes = psutil.Process().memory_info().rss - before
    with Model(small_model, kernels="caravan"):
        grown = psutil.Process().memory_info().rss - before - vocabulary_bytes
    assert "CPU_CARAVAN" in buffers()
    assert grown < 1.1 * small_model.stat().st_size


def test_weights_that_do_not_fit_stay_mapped(kernels, small_model, buffers, monkeypatch):
    monkeypatch.setattr(choosing, "available_memory_bytes", lambda: small_model.stat().st_size)
    assert Model(small_model, kernels="caravan").kernels.multiplies
    assert buffers() == {"CPU_Mapped"}


def replica(path, kernels, **settings):
    names = {"id": "", "router": "", "model": "", "model_options": {"kernels": kernels}}
    return LlamaBackend(EngineSpec(**names, path=str(path), threads=1, **settings))


def test_replicas_with_no_room_for_a_copy_each_share_the_file(kernels, small_model, buffers):
    replica(small_model, "caravan", memory_share=1e-4)
    assert buffers() == {"CPU_Mapped"}


def test_other_kernels_keep_their_own_way_of_loading(small_model):
    assert replica(small_model, "stock", memory_share=1e-4).model.options.load_mode == "auto"


def test_packed_weights_are_counted_once_against_the_cache(
    kernels, small_model, buffers, monkeypatch
):
    size = small_model.stat().st_size
    monkeypatch.setattr(host, "available_memory_bytes", lambda: size if buffers() else 2 * size)
    limits = replica(small_model, "caravan").limits
    assert "CPU_CARAVAN" in buffers()
    assert limits.cells * limits.bytes_per_cell > 0.4 * size


def test_beside_a_gpu_nothing_is_packed(kernels, small_model, buffers, monkeypatch):
    install(monkeypatch, SimulatedGpu())
    Model(small_model, kernels="caravan", n_gpu_layers=5)
    assert "CPU_CARAVAN" not in buffers()
    replica(small_model, "caravan")  # which has no GPU, whatever the machine has
    assert "CPU_CARAVAN" in buffers()


def test_with_amx_the_products_are_left_to_llama_cpp(kernels, small_model, buffers, monkeypatch):
    monkeypatch.setattr(kernels, "has_amx", True)
    assert "AMX" in Model(small_model).kernels.reason
    assert "CPU_CARAVAN" not in buffers()
    assert Model(small_model, kernels="caravan").kernels.multiplies


def test_insisting_on_kernels_that_are_missing_is_refused(tiny_path, monkeypatch):
    monkeypatch.setattr(choosing, "installed_kernels", lambda: "no AVX2")
    assert Model(tiny_path()).kernels == choosing.KernelsInUse("stock", "no AVX2")
    with pytest.raises(OptionError, match="kernels cannot be caravan: no AVX2"):
        Model(tiny_path(), kernels="caravan")


IN_A_NEW_PROCESS = """
import json, sys
from caravan.kernels import build, ggml, loader, self_check
from caravan import Context, Model
{change}
model = Model(sys.argv[1], kernels="{choice}")
logits = Context(model, n_ctx=256, n_threads=1).decode(range(10, 50))
print(json.dumps([model.kernels.name, model.kernels.reason, logits.tolist()]))
"""


def in_a_new_process(path, change, choice="auto"):
    code = IN_A_NEW_PROCESS.format(change=change, choice=choice)
    return json.loads(subprocess.check_output([sys.executable, "-c", code, path]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("build.LIBRARY = 'absent'", "installed without its kernels"),
        ("build.source_digest = str", "source has changed"),
        ("ggml.Ggml.commit = lambda _: b'0123abc'", "ggml 1.0.0 (0123abc) is not the build"),
        ("self_check._TOLERANCE = 1e-4", "product failed its self-check"),
    ],
)
def test_any_doubt_means_the_stock_kernels(kernels, tiny_path, change, reason):
    name, found_reason, found = in_a_new_process(tiny_path(), change)
    assert name == "stock"
    assert reason in found_reason
    np.testing.assert_array_equal(found, logits(Model(tiny_path(), kernels="stock")))


def test_a_stock_model_loaded_first_does_not_change_the_next(kernels, tiny_path, tmp_path):
    quantize(tiny_path(), path := tmp_path / "model.gguf", "Q4_0")
    found = in_a_new_process(path, "Model(sys.argv[1], kernels='stock')", "caravan")[2]
    np.testing.assert_array_equal(found, logits(Model(path, kernels="caravan")))
