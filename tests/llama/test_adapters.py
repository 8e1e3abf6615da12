"""LoRA adapters in llama.cpp, against weights merged in numpy."""

import time
from pathlib import Path

import gguf
import numpy as np
import pytest

from caravan.cluster.backend import BatchEntry, BatchKind
from caravan.cluster.messages import Sequence, adapter_set
from caravan.cluster.specs import AdapterSpec, EngineSpec
from caravan.llama.backend import LlamaBackend
from caravan.llama.errors import LoadError
from caravan.llama.fitting import Card, Room, fit
from caravan.llama.gguf_file import file_fingerprint, read_gguf
from caravan.llama.quantize import quantize
from caravan.llama.stand_in import stand_ins
from caravan.store.adapters import inspect_adapter
from tests.support.adapters import random_pairs, write_adapter, write_merged
from tests.support.scripted import Harness
from tests.support.tiny_weights import trunk_blocks

TOKENS = np.random.default_rng(0).integers(3, 280, 48).tolist()


def spec_of(model, *adapters, kernels="auto", **settings):
    return EngineSpec(
        id="t",
        router="r",
        model="m",
        path=str(model),
        threads=1,
        adapters=tuple(AdapterSpec(Path(path).stem, str(path)) for path in adapters),
        model_options={"kernels": kernels},
        **{"kv_cells": 1024, "parallel": 6} | settings,
    )


def scaled(*pairs):
    return adapter_set((file_fingerprint(path), scale) for path, scale in pairs)


def logits_of(backend, adapters=(), chunk=48):
    backend.use_adapters(adapters)
    backend.truncate(0, 0)
    entries = (
        BatchEntry(0, BatchKind.PREFILL_CHUNK, TOKENS[start : start + chunk], start, chunk)
        for start in range(0, len(TOKENS), chunk)
    )
    return np.concatenate([backend.decode([entry]).copy() for entry in entries])


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [("attention", "stock"), ("attention", "auto"), ("experts", "auto"), ("hybrid", "auto")],
)
def test_logits_match_merged_weights(tiny_path, tmp_path, kind, kernels):
    model = tiny_path(kind)
    first, second = random_pairs(model, 1), random_pairs(model, 2, rank=20)
    a = write_adapter(tmp_path / "a.gguf", model, first, alpha=8.0)
    b = write_adapter(tmp_path / "b.gguf", model, second)
    backend = LlamaBackend(spec_of(model, a, b, kernels=kernels))
    plain = logits_of(backend)
    for adapters, changes in (
        (scaled((a, 1)), [(2, first)]),
        (scaled((a, 0.25), (b, -1)), [(0.5, first), (-1, second)]),
    ):
        merged = write_merged(tmp_path / f"merged{len(changes)}.gguf", model, *changes)
        expected = logits_of(LlamaBackend(spec_of(merged, kernels=kernels)))
        assert np.abs(expected - plain).mean() > 0.5
        np.testing.assert_allclose(logits_of(backend, adapters), expected, atol=0.05)
    np.testing.assert_array_equal(logits_of(backend), plain)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("dtype", "rank"), [(np.float32, 16), (np.float16, 3), (np.float16, 40)])
def test_on_packed_weights_logits_do_not_depend_on_the_batch(tiny_path, tmp_path, dtype, rank):
    quantize(tiny_path(), model := tmp_path / "q.gguf", "Q8_0")
    pairs = random_pairs(model, 1, rank)
    path = write_adapter(tmp_path / "a.gguf", model, pairs, dtype=dtype)
    backend, adapters = LlamaBackend(spec_of(model, path, kernels="caravan")), scaled((path, 1))
    whole = logits_of(backend, adapters)
    for chunk in (1, 3):
        np.testing.assert_array_equal(logits_of(backend, adapters, chunk), whole)
    merged = LlamaBackend(spec_of(write_merged(tmp_path / "m.gguf", tiny_path(), (1, pairs))))
    expected = logits_of(merged)
    assert np.abs(whole - expected).mean() < 0.1 * np.abs(logits_of(backend) - expected).mean()


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
def test_a_quantised_adapter_is_close_to_its_original(tiny_path, tmp_path, kind):
    model, kind = tiny_path(), gguf.GGMLQuantizationType[kind]
    pairs = random_pairs(model, 1, rank=32)

    def add_quantised(writer):
        for name, pair in pairs.items():
            for half, matrix in zip("ab", pair, strict=True):
                values = gguf.quants.quantize(matrix, kind)
                writer.add_tensor(f"{name}.lora_{half}", values, raw_dtype=kind)

    exact = write_adapter(tmp_path / "a.gguf", model, pairs)
    small = write_adapter(tmp_path / "b.gguf", model, {}, edit=add_quantised)
    inspect_adapter("small", small, model)
    backend = LlamaBackend(spec_of(model, exact, small))
    expected, found = (logits_of(backend, scaled((path, 1))) for path in (exact, small))
    assert np.abs(found - expected).mean() < 0.05 * np.abs(logits_of(backend) - expected).mean()


@pytest.mark.parametrize("kind", ["attention", "window", "qwen35-mtp", "glm-mtp"])
def test_mixed_traffic_with_speculation_equals_each_alone(tiny_path, tmp_path, kind, exact_kernels):
    model = tiny_path(kind)
    paths = []
    for seed in (1, 2):
        pairs = random_pairs(model, seed).items()
        of_trunk = {name: pair for name, pair in pairs if name.startswith(tuple(trunk_blocks()))}
        paths.append(write_adapter(tmp_path / f"{seed}.gguf", model, of_trunk))
    sets = [(), *(scaled((path, 1)) for path in paths)]

    def harness(speculation):
        spec = spec_of(model, *paths, kernels=exact_kernels, speculation=speculation)
        return Harness(LlamaBackend(spec), lambda: 1000 * time.monotonic(), speculation=speculation)

    plain, mixed = harness("off"), harness(3)
    alone = [plain.run(Sequence("s", TOKENS, 40, adapters=adapters))[0] for adapters in sets]
    assert len(set(map(tuple, alone))) == 3
    requests = (
        Sequence(str(n), TOKENS, 40, adapters=sets[n % 3], prediction=alone[n % 3][: 20 * (n > 2)])
        for n in range(6)
    )
    assert mixed.run(*requests) == alone * 2
    assert mixed.backend.limits.has_head == kind.endswith("mtp")
    assert mixed.engine.slices.switches >= 2
    assert mixed.engine.totals.accepted_prediction_tokens


def _matrices(name, a, b):
    def add(writer):
        for half, shape in (("lora_a", a), ("lora_b", b)):
            if shape:
                writer.add_tensor(f"{name}.weight.{half}", np.ones(shape, np.float32))

    return add


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda writer: None, "it has no weights"),
        (_matrices("blk.0.attn_q", (4, 32), (64, 4)), "another base model: its blk.0.attn_q.weig"),
        (_matrices("blk.9.attn_q", (4, 64), (64, 4)), "another base model: .* has no blk.9"),
        (_matrices("blk.0.attn_q", (3, 4, 64), (3, 64, 4)), "is 64 x 64 x 3, and"),
        (_matrices("blk.0.attn_q", (4, 64), (64, 5)), "do not fit each other"),
        (_matrices("blk.0.attn_q", (4, 64), None), "only one of the two"),
        (_matrices("token_embd", (4, 64), (64, 4)), "token embeddings"),
        (lambda w: w.add_tensor("output_norm.weight", np.ones(64, "f")), "replaces output_norm"),
        (lambda writer: writer.add_array("adapter.alora.invocation_tokens", [1]), "aLoRA"),
        (lambda writer: writer.add_float64("adapter.lora.alpha", 8), "not a 32-bit float"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_named(tiny_path, tmp_path, edit, cause):
    path = write_adapter(tmp_path / "odd.gguf", tiny_path(), {}, alpha=None, edit=edit)
    with pytest.raises(LoadError, match=f"cannot use the adapter odd: .*{cause}"):
        LlamaBackend(spec_of(tiny_path(), path))


@pytest.mark.parametrize("gpus", [0, 1])
def test_sizing_counts_adapters_where_the_weights_are(tiny_path, tmp_path, gpus):
    model, size = tiny_path(), 8 << 30
    path = write_adapter(tmp_path / "a.gguf", model, random_pairs(model, 1, rank=64))
    room = Room(size, [Card(device, size, size) for device in stand_ins([size] * gpus)])
    fits = [fit(spec_of(model, *a, gpus=gpus), "generate", "target", room) for a in ([], [path])]
    without, with_it = ([one.footprint.host, *one.footprint.gpus] for one in fits)
    added = [b.weight_bytes - a.weight_bytes for a, b in zip(without, with_it, strict=True)]
    assert added == [0] * gpus + [read_gguf(path).size_bytes]
    assert fits[1].weight_bytes - fits[0].weight_bytes == added[-1]
