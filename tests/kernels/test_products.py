"""MUL_MAT and MUL_MAT_ID against floats, with weights decoded by the `gguf` package."""

from itertools import permutations

import gguf
import numpy as np
import pytest

from caravan.kernels.ggml import WEIGHT_TYPES, Graph
from caravan.kernels.loader import Dispatcher

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTISED_TYPES = [name for name in WEIGHT_TYPES if name not in FLOAT_TYPES]


def decode(encoded, type_name):
    return gguf.dequantize(encoded, gguf.GGMLQuantizationType[type_name]).astype(np.float64)


def random_columns(random, type_name):
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0]
    return block * int(random.integers(1, 2400 // block))


def random_weights(kernels, random, type_name, *shape):
    """Rows of many sizes, whose blocks have other scales and means."""
    sizes = np.exp(random.normal(size=(*shape[:-1], 1)))
    waves = np.sin(np.arange(shape[-1]) / 23)
    return kernels.ggml.encode(sizes * (random.normal(size=shape) * waves + waves / 2), type_name)


def whole_inputs(random, *shape):
    """Inputs that eight bits hold exactly, so that only the rounding of floats is left."""
    blocks = random.integers(-20, 21, (*shape[:-1], -(-shape[-1] // 32), 32)).astype(np.float32)
    blocks[..., :2] = 127, 0
    blocks = np.roll(blocks, 2 * random.integers(16), axis=-1)
    scaled = blocks * 2.0 ** random.integers(-3, 4, (*blocks.shape[:-1], 1))
    return scaled.reshape(*shape[:-1], -1)[..., : shape[-1]].astype(np.float32)


def multiply(kernels, dispatcher, type_name, weights, inputs, ids=None, packed=True, threads=1):
    with dispatcher, Graph(kernels.ggml, threads) as graph:
        buffers = kernels.packed_buffer_type if packed else None
        operands = graph.tensor(weights, type_name, inputs.shape[-1], buffers), graph.tensor(inputs)
        if ids is None:
            result = graph.op("mul_mat", *operands)
        else:
            result = graph.op("mul_mat_id", *operands, graph.tensor(ids, "I32"))
        graph.compute(result)
        return graph.read(result).reshape(*(inputs.shape[:-1] if ids is None else ids.shape), -1)


def assert_product(found, weights, inputs, tolerance=2e-6):
    """Errors are measured against the sum of the terms' sizes."""
    error = np.abs(found - inputs @ weights.swapaxes(-1, -2))
    assert (error <= tolerance * (np.abs(inputs) @ np.abs(weights).swapaxes(-1, -2))).all()


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_products_of_random_shapes_match_floats(kernels, dispatcher, type_name):
    random = np.random.default_rng(WEIGHT_TYPES[type_name])
    for tokens in (*range(1, 10), 23, 24, 29, 131):
        rows, columns = int(random.integers(1, 100)), random_columns(random, type_name)
        weights = random_weights(kernels, random, type_name, rows, columns)
        inputs = whole_inputs(random, tokens, columns)
        found = multiply(kernels, dispatcher, type_name, weights, inputs, threads=1 + tokens % 3)
        assert_product(found, decode(weights, type_name), inputs)


@pytest.mark.parametrize("type_name", QUANTISED_TYPES)
def test_the_largest_codes_and_inputs_do_not_overflow(kernels, dispatcher, type_name):
    # Nearly every weight of a block at one end of its range, and every input at one of its own.
    ends = np.array([1, -1, 1, -1])[:, None] * np.ones(512)
    ends[:2, ::16] *= -1.01
    weights = kernels.ggml.encode(np.tile(ends, (8, 1)), type_name)
    random = np.random.default_rng(0)
    for tokens in (3, 30):
        signs = np.tile([[1, 1], [-1, -1], [1, -1]], (tokens // 3, 256))
        # Even inputs are the worst for a whole sum, and sparse ones for a pair of neighbours.
        for sizes in (1, random.uniform(0.97, 1, signs.shape), np.arange(512) % 32 < 2):
            inputs = np.float32(signs * sizes)
            found = multiply(kernels, dispatcher, type_name, weights, inputs)
            assert_product(found, decode(weights, type_name), inputs, tolerance=0.5 / 31)


@pytest.mark.parametrize("type_name", QUANTISED_TYPES)
def test_rounding_the_inputs_costs_under_a_percent(kernels, dispatcher, type_name):
    random = np.random.default_rng(1)
    weights = random_weights(kernels, random, type_name, 48, 1024)
    inputs = random.standard_normal((16, 1024), np.float32)
    expected = inputs @ decode(weights, type_name).T
    found = multiply(kernels, dispatcher, type_name, weights, inputs)
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_a_token_gets_the_same_bits_in_any_batch_layout_and_team(kernels, dispatcher, type_name):
    random = np.random.default_rng(2)
    columns = 1283 if type_name in FLOAT_TYPES else 1280
    weights = random_weights(kernels, random, type_name, 53, columns)
    inputs = random.standard_normal((140, columns), np.float32)
    whole = multiply(kernels, dispatcher, type_name, weights, inputs)
    for count in (*range(1, 10), 25):
        chosen = random.permutation(len(inputs))[:count]
        for packed in (True, False):
            options = {"packed": packed, "threads": 1 + count % 3}
            found = multiply(kernels, dispatcher, type_name, weights, inputs[chosen], **options)
            np.testing.assert_array_equal(found, whole[chosen])


@pytest.mark.parametrize("type_name", ["Q4_0", "Q6_K", "F16"])
def test_matrices_are_broadcast_over_batches(kernels, dispatcher, type_name):
    random = np.random.default_rng(3)
    weights = random_weights(kernels, random, type_name, 2, 3, 37, 256)
    inputs = whole_inputs(random, 4, 6, 5, 256)
    found = multiply(kernels, dispatcher, type_name, weights, inputs, threads=2)
    assert_product(found, decode(weights, type_name).repeat(2, 0).repeat(2, 1), inputs)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
@pytest.mark.parametrize(("tokens", "inputs_each"), [(1, 1), (5, 3), (70, 1)])
def test_each_expert_gives_what_its_matrix_would(
    kernels, dispatcher, type_name, tokens, inputs_each
):
    random = np.random.default_rng(4)
    weights = random_weights(kernels, random, type_name, 6, 37, 512)
    inputs = random.standard_normal((tokens, inputs_each, 512), np.float32)
    ids = random.integers(-1, 5, (tokens, 3), np.int32)  # -1 is no expert, and the last is unused
    every = np.broadcast_to(inputs, (tokens, 3, 512))
    expected = np.zeros((tokens, 3, 37), np.float32)
    for expert in set(ids.flat) - {-1}:
        routed = every[ids == expert]
        expected[ids == expert] = multiply(kernels, dispatcher, type_name, weights[expert], routed)
    for packed in (True, False):
        found = multiply(kernels, dispatcher, type_name, weights, inputs, ids, packed, threads=2)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0", "Q4_K", "F16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_spoils_its_own_token_alone(kernels, dispatcher, type_name, bad):
    random = np.random.default_rng(5)
    weights = random_weights(kernels, random, type_name, 32, 256)
    inputs = whole_inputs(random, 3, 256)
    inputs[1, 77], inputs[2] = bad, 0
    found = multiply(kernels, dispatcher, type_name, weights, inputs)
    assert not np.isfinite(found[1]).any()
    assert_product(found[::2], decode(weights, type_name), inputs[::2])


def test_weights_that_one_instruction_set_packed_serve_every_other(kernels):
    random = np.random.default_rng(7)
    weights = random_weights(kernels, random, "Q4_0", 70, 256)
    inputs = whole_inputs(random, 3, 256)
    for packer, other in permutations(kernels.instruction_sets, 2):
        with Graph(kernels.ggml, 2) as graph:
            with Dispatcher(kernels, packer):
                matrix = graph.tensor(weights, "Q4_0", 256, kernels.packed_buffer_type)
            with Dispatcher(kernels, other):
                graph.compute(product := graph.op("mul_mat", matrix, graph.tensor(inputs)))
            assert_product(graph.read(product).reshape(3, 70), decode(weights, "Q4_0"), inputs)


@pytest.mark.parametrize("type_name", QUANTISED_TYPES)
def test_packed_weights_serve_other_ops_too(kernels, dispatcher, type_name):
    """Some models look rows up in a matrix that llama.cpp loads as one to multiply by."""
    random = np.random.default_rng(6)
    weights = random_weights(kernels, random, type_name, 35, 512)
    inputs = whole_inputs(random, 2, 512)
    with dispatcher, Graph(kernels.ggml, 1) as graph:
        matrix = graph.tensor(weights, type_name, 512, kernels.packed_buffer_type)
        product = graph.op("mul_mat", matrix, graph.tensor(inputs))
        rows = graph.op("get_rows", matrix, graph.tensor(np.arange(35, dtype=np.int32), "I32"))
        graph.compute(product, rows)
        expected = decode(weights, type_name)
        np.testing.assert_allclose(graph.read(rows), expected.ravel(), rtol=1e-6, atol=1e-6)
        assert_product(graph.read(product).reshape(2, 35), expected, inputs)
