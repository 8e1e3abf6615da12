"""FLASH_ATTN_EXT against floats."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import gguf
import numpy as np
import pytest

from caravan.kernels.ggml import Graph


@dataclass
class Case:
    queries: np.ndarray  # slice, token, head, dimension
    keys: np.ndarray  # stream, cell, head, dimension
    values: np.ndarray
    mask: np.ndarray  # slice, token, column
    cells: np.ndarray | None = None  # of each slice's columns, or -1
    sinks: np.ndarray | None = None
    soft_cap: float = 0.0
    types: tuple[str, str] = ("F16", "F16")


def hide(visible):
    return np.where(visible, 0, -np.inf).astype(np.float16)


def random_case(random, tokens=5, cells=300, heads=(4, 2), sizes=(64, 64), slices=1, streams=1):
    """Each slice's tokens are the last of a causal sequence."""
    causal = np.tri(tokens, cells, cells - tokens, bool)
    return Case(
        2 * random.standard_normal((slices, tokens, heads[0], sizes[0]), np.float32),
        random.standard_normal((streams, cells, heads[1], sizes[0])),
        random.standard_normal((streams, cells, heads[1], sizes[1])) + 0.5,
        hide(np.broadcast_to(causal, (slices, tokens, cells))),
    )


def attend(kernels, chosen, case, threads=1):
    with chosen, Graph(kernels.ggml, threads) as graph:
        caches = [
            graph.tensor(kernels.ggml.encode(cache, name), name, cache.shape[-1])
            for cache, name in zip((case.keys, case.values), case.types, strict=True)
        ]
        operands = list(map(graph.swap_rows_and_heads, [graph.tensor(case.queries), *caches]))
        operands.append(graph.tensor(case.mask[:, None], "F16"))
        settings = case.keys.shape[-1] ** -0.5, 0, case.soft_cap
        if case.cells is None:
            result = graph.op("flash_attn_ext", *operands, *settings)
        else:
            cells = graph.tensor(case.cells.astype(np.int32), "I32")
            result = graph.op("flash_attn_ext_rows", *operands, cells, *settings)
        if case.sinks is not None:
            kernels.ggml.flash_attn_ext_add_sinks(result, graph.tensor(case.sinks))
        graph.compute(result)
        return graph.read(result).reshape(*case.queries.shape[:-1], -1)


def reference(kernels, case):
    group = case.queries.shape[2] // case.keys.shape[2]
    keys, values = (
        gguf.dequantize(kernels.ggml.encode(cache, name), gguf.GGMLQuantizationType[name])
        .astype(np.float64)
        .repeat(group, axis=2)
        for cache, name in zip((case.keys, case.values), case.types, strict=True)
    )
    if case.cells is not None:
        keys, values = keys[0][case.cells], values[0][case.cells]
    scores = case.queries.swapaxes(1, 2) @ keys.transpose(0, 2, 3, 1) / np.sqrt(keys.shape[-1])
    if case.soft_cap:
        scores = case.soft_cap * np.tanh(scores / case.soft_cap)
    scores += case.mask[:, None]
    top = scores.max(axis=-1, keepdims=True).clip(-1e4)
    weights = np.exp(scores - top)
    totals = weights.sum(axis=-1, keepdims=True)
    if case.sinks is not None:
        totals += np.exp((case.sinks[:, None, None] - top).clip(max=700))
    return (weights / totals.clip(1e-300) @ values.swapaxes(1, 2)).swapaxes(1, 2)


def assert_right(kernels, dispatcher, case, threads=1):
    found = attend(kernels, dispatcher, case, threads)
    np.testing.assert_allclose(found, reference(kernels, case), atol=2e-5)


@pytest.mark.parametrize("types", [("F16", "F16"), ("Q8_0", "Q8_0"), ("Q8_0", "F16")])
@pytest.mark.parametrize("size", [32, 64, 80, 96, 112, 128, 192, 256])
def test_random_shapes_match_floats(kernels, dispatcher, size, types):
    if "Q8_0" in types:
        size -= size % 32
    random = np.random.default_rng(size)
    for turn in range(6):
        tokens, kv_heads = int(random.integers(1, 40 if turn % 2 else 4)), 1 + turn % 3
        heads = kv_heads * int(random.integers(1, 8)), kv_heads
        case = random_case(random, tokens, tokens + int(random.integers(700)), heads, (size, size))
        assert_right(kernels, dispatcher, replace(case, types=types), threads=1 + turn % 3)


@pytest.mark.parametrize("sizes", [(192, 128), (576, 512)])
def test_keys_and_values_may_differ_in_size(kernels, dispatcher, sizes):
    case = random_case(np.random.default_rng(0), heads=(16, 1), sizes=sizes)
    assert_right(kernels, dispatcher, case, threads=2)


def test_a_long_batch_is_divided_among_items(kernels, dispatcher):
    case = random_case(np.random.default_rng(0), tokens=290, cells=601, heads=(9, 3))
    assert_right(kernels, dispatcher, case, threads=2)


@pytest.mark.parametrize("window", [1, 7, 64, 300])
@pytest.mark.parametrize("soft_cap", [0.0, 3.0])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_windows_soft_caps_and_sinks(kernels, dispatcher, window, soft_cap, has_sinks):
    random = np.random.default_rng(window)
    case = random_case(random, tokens=20, cells=530)
    case.mask[:, np.tri(20, 530, 510 - window, bool)] = -np.inf
    sinks = np.float32([-200, 0, 4, 200]) if has_sinks else None
    assert_right(kernels, dispatcher, replace(case, soft_cap=soft_cap, sinks=sinks), threads=2)


def test_scores_far_apart_and_tokens_that_see_nothing(kernels, dispatcher):
    random = np.random.default_rng(1)
    case = random_case(random, cells=600)
    case.queries *= 100
    case.mask[:, 2] = -np.inf
    for soft_cap in (0.0, 1.0):
        capped = replace(case, soft_cap=soft_cap)
        found = attend(kernels, dispatcher, capped)
        np.testing.assert_allclose(found, reference(kernels, capped), atol=1e-3)
        assert not found[:, 2].any()


def test_a_ragged_batch_sees_scattered_cells(kernels, dispatcher):
    random = np.random.default_rng(2)
    case = random_case(random, tokens=9, cells=777)
    owners = random.integers(5, size=777)  # 3 is a shared prefix, and 4 an idle sequence
    visible = (owners == np.array([0, 0, 0, 0, 1, 2, 2, 2, 2])[:, None]) | (owners == 3)
    assert_right(kernels, dispatcher, replace(case, mask=hide(visible[None])), threads=3)


def test_slices_have_their_own_lists_of_cells(kernels, dispatcher):
    random = np.random.default_rng(3)
    case = random_case(random, tokens=2, cells=900, slices=4)
    cells = np.full((4, 512), -1)
    for row, count in zip(cells, (1, 130, 300, 412), strict=True):
        row[: 100 + count] = [*range(100), *np.sort(100 + random.permutation(800)[:count])]
    mask = hide(np.broadcast_to(cells[:, None] >= 0, (4, 2, 512)))
    assert_right(kernels, dispatcher, replace(case, mask=mask, cells=cells), threads=2)


def test_streams_of_a_cache_that_is_not_unified(kernels, dispatcher):
    case = random_case(np.random.default_rng(4), slices=3, streams=3)
    assert_right(kernels, dispatcher, case, threads=2)


def test_a_mask_with_biases_is_left_to_ggml(kernels, dispatcher):
    random = np.random.default_rng(5)
    for tokens in (1, 70):
        case = random_case(random, tokens, cells=600)
        case.mask += random.standard_normal(case.mask.shape).astype(np.float16)
        stock = attend(kernels, nullcontext(), case, threads=2)
        np.testing.assert_array_equal(attend(kernels, dispatcher, case, threads=2), stock)


@pytest.mark.parametrize(("size", "type_name"), [(72, "F16"), (64, "Q4_0"), (64, "BF16")])
def test_other_heads_and_caches_are_left_to_ggml(kernels, dispatcher, size, type_name):
    case = random_case(np.random.default_rng(5), sizes=(size, size))
    case.types = type_name, type_name
    stock = attend(kernels, nullcontext(), case)
    np.testing.assert_array_equal(attend(kernels, dispatcher, case), stock)


def test_hidden_cells_are_never_read(kernels, dispatcher):
    """One sequence's infinite value must not reach another, even times a weight of zero."""
    random = np.random.default_rng(6)
    case = random_case(random, tokens=2, cells=200)
    owners = random.integers(3, size=200)
    case.mask = hide((owners == np.arange(2)[:, None])[None])
    clean = attend(kernels, dispatcher, case)
    case.keys[:, owners > 0] = case.values[:, owners > 0] = np.nan
    found = attend(kernels, dispatcher, case)
    np.testing.assert_array_equal(found[:, 0], clean[:, 0])
    assert np.isnan(found[:, 1]).all()


@pytest.mark.parametrize("types", [("F16", "F16"), ("Q8_0", "Q8_0")])
def test_a_token_gets_the_same_bits_in_any_batch_and_team(kernels, dispatcher, types):
    random = np.random.default_rng(7)
    case = random_case(random, tokens=200, cells=900, heads=(12, 4))
    case = replace(case, types=types, sinks=random.standard_normal(12, np.float32))
    whole = attend(kernels, dispatcher, case)
    for count in (1, 2, 3, 5, 33):
        chosen = np.sort(random.permutation(200)[:count])
        part = replace(case, queries=case.queries[:, chosen], mask=case.mask[:, chosen])
        for threads in (1, 2, 5):
            found = attend(kernels, dispatcher, part, threads)
            np.testing.assert_array_equal(found, whole[:, chosen])
