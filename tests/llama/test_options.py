import ctypes
import re
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest

from caravan.llama.context import Context
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.host import usable_cpus
from caravan.llama.library import ggml, lib
from caravan.llama.model import Model
from caravan.llama.options import ContextOptions, ModelOptions

PLAIN = {
    "n_ctx": 768,
    "n_batch": 96,
    "n_ubatch": 48,
    "n_threads": 1,
    "n_threads_batch": 3,
    "n_seq_max": 4,
    "n_outputs_max": 64,
    "embeddings": True,
    "offload_kqv": False,
    "op_offload": False,
    "rope_freq_base": 5000.0,
    "rope_freq_scale": 0.5,
    "yarn_ext_factor": 0.25,
    "yarn_attn_factor": 1.5,
    "yarn_beta_fast": 16.0,
    "yarn_beta_slow": 2.0,
    "yarn_orig_ctx": 1024,
    "no_perf": False,
    "swa_full": False,
    "kv_unified": False,
}
NAMED = {
    "pooling_type": ("LLAMA_POOLING_TYPE", "unspecified none mean cls last rank"),
    "rope_scaling_type": ("LLAMA_ROPE_SCALING_TYPE", "unspecified none linear yarn longrope"),
    "attention_type": ("LLAMA_ATTENTION_TYPE", "unspecified causal non_causal"),
    "flash_attn": ("LLAMA_FLASH_ATTN_TYPE", "auto enabled disabled"),
}
CACHE_TYPES = ["f16", "f32", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]


def spy(monkeypatch, function):
    """The parameters of each call of a llama.cpp function, which still runs."""
    calls, real = [], getattr(lib, function)
    monkeypatch.setattr(lib, function, lambda first, p: calls.append(p) or real(first, p))
    return calls


def test_defaults():
    assert asdict(ContextOptions()) == {
        "n_ctx": 2048,
        "n_batch": 2048,
        "n_ubatch": 512,
        "n_outputs_max": 2048,
        "n_seq_max": 1,
        **dict.fromkeys(["n_threads", "n_threads_batch"], usable_cpus()),
        **dict.fromkeys(["pooling_type", "rope_scaling_type", "attention_type"], "unspecified"),
        "type_k": "f16",
        "type_v": "f16",
        "flash_attn": "auto",
        "embeddings": False,
        **dict.fromkeys(["offload_kqv", "op_offload", "no_perf", "swa_full", "kv_unified"], True),
        **dict.fromkeys(["rope_freq_base", "rope_freq_scale", "yarn_orig_ctx"], 0),
        **{f"yarn_{x}": -1 for x in ("ext_factor", "attn_factor", "beta_fast", "beta_slow")},
    }
    derived = ContextOptions(n_ctx=100, n_threads=7)
    assert (derived.n_batch, derived.n_threads_batch) == (100, 7)


def test_plain_options_reach_llama_cpp(model, monkeypatch):
    assert {*PLAIN, *NAMED, "type_k", "type_v"} == set(asdict(ContextOptions()))
    calls = spy(monkeypatch, "llama_init_from_model")
    with Context(model, **PLAIN) as context:
        assert (context.n_batch, context.n_ubatch, context.n_seq_max) == (96, 48, 4)
    assert {name: getattr(calls[0], name) for name in PLAIN} == PLAIN


@pytest.mark.parametrize("option", NAMED)
def test_named_options_reach_llama_cpp(tiny, monkeypatch, option):
    calls = spy(monkeypatch, "llama_init_from_model")
    prefix, values = NAMED[option]
    for value in values.split():
        tiny(**{option: value})
        member = "flash_attn_type" if option == "flash_attn" else option
        assert getattr(calls[-1], member) == getattr(lib, f"{prefix}_{value.upper()}")


@pytest.mark.parametrize("option", ["type_k", "type_v"])
@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_cache_types_reach_llama_cpp_and_cost_what_is_estimated(
    tiny, monkeypatch, option, cache_type
):
    calls = spy(monkeypatch, "llama_init_from_model")
    context = tiny(**{option: cache_type})
    type_name = ggml("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
    assert type_name(getattr(calls[0], option)).decode() == cache_type
    assert np.isfinite(context.decode(range(100))).all()
    estimate = 100 * context.model.kv_bytes_per_cell(**{option: cache_type})
    assert estimate <= context.state_bytes(0) <= estimate + 1500


@pytest.mark.parametrize(
    "options",
    [
        {"rope_freq_base": 500.0},
        {"rope_scaling_type": "linear", "rope_freq_scale": 0.5},
        {"attention_type": "non_causal"},
    ],
)
def test_options_change_the_logits(tiny, options):
    assert np.abs(tiny().decode(range(50)) - tiny(**options).decode(range(50))).max() > 0.5


def test_model_options_reach_llama_cpp(tiny_path, monkeypatch):
    calls = spy(monkeypatch, "llama_model_load_from_file")
    options = {"split_mode": "row", "load_mode": "none", "tensor_split": [3, 1], "n_cpu_moe": 2}
    with Model(tiny_path(), n_gpu_layers=0, **options):
        (params,) = calls
        assert params.n_gpu_layers == 0
        assert params.split_mode == lib.LLAMA_SPLIT_MODE_ROW
        assert params.load_mode == lib.LLAMA_LOAD_MODE_NONE
        assert params.tensor_split[:3] == [3, 1, 0]
        pattern, _, end = (ctypes.c_char_p * 3).from_address(params.tensor_buft_overrides)
        moved = [n for n in range(12) if re.search(pattern, b"blk.%d.ffn_up_exps.weight" % n)]
        assert (moved, end) == ([0, 1], None)


@pytest.mark.parametrize(
    "options",
    [
        {"n_ctx": 0},
        {"n_ctx": 2**32},
        {"n_ctx": "big"},
        {"n_ctx": None},
        {"n_batch": 1.5},
        {"n_threads": True},
        {"n_threads": 100_000},
        {"n_seq_max": 257},
        {"n_seq_max": 8, "n_batch": 4},
        {"n_seq_max": 8, "n_ctx": 4, "n_batch": 8},
        {"n_seq_max": 8, "n_outputs_max": 4},
        {"embeddings": "no"},
        {"type_k": "q2_k"},
        {"type_v": "q8_0", "flash_attn": "disabled"},
        {"rope_freq_base": float("nan")},
        {"rope_freq_scale": -1},
        {"n_ctxx": 5},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        ContextOptions.from_mapping(options)


@pytest.mark.parametrize("shares", [[], [0, 0], [-1, 2], "3,1"])
def test_a_bad_tensor_split_is_refused(shares):
    with pytest.raises(OptionError, match="tensor_split"):
        ModelOptions(tensor_split=shares)


def test_options_read_as_people_write_them_in_yaml():
    options = ContextOptions(type_k="Q8_0", rope_freq_base="1e6")
    assert (options.type_k, options.rope_freq_base) == ("q8_0", 1e6)
    assert [ContextOptions(rope_freq_scale=x).rope_freq_scale for x in (".5", "+2.")] == [0.5, 2]


def test_options_that_do_not_suit_the_model_are_refused(model, tiny_path):
    with pytest.raises(OptionError, match="classification head"):
        Context(model, embeddings=True, pooling_type="rank")
    with pytest.raises(OptionError, match="head size"):
        Context(Model(tiny_path(heads=4)), type_k="q8_0", flash_attn="disabled")
    with pytest.raises(LoadError, match="vocab_only"):
        Context(Model(tiny_path(), vocab_only=True))


def test_a_cache_larger_than_the_memory_is_refused(model, monkeypatch):
    monkeypatch.setattr("caravan.llama.memory.total_memory_bytes", lambda: 2**27)
    with pytest.raises(OptionError, match="n_ctx 8192 needs"):
        Context(model, n_ctx=8192, offload_kqv=False)


def test_options_do_not_load_llama_cpp():
    code = "import sys, caravan.llama.options; sys.exit('llama_cpp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
