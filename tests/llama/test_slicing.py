"""The files of a model's slices, and the table by which its layers are divided."""

import shutil

import gguf
import numpy as np
import pytest

from caravan import Model
from caravan.cluster.specs import AdapterSpec
from caravan.llama.backend import LlamaBackend
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.gguf_file import read_gguf
from caravan.llama.slice_backend import SliceBackend
from caravan.llama.slice_info import slice_info
from caravan.llama.slicing import ModelSlice, layer_table
from caravan.llama.speed import measure_device
from tests.support.simulated_gpu import GIB
from tests.support.sliced_models import spec_of, write_slice, write_slices
from tests.support.tiny_weights import EXPERTS, FEED_FORWARD, WIDTH


def test_a_slice_has_its_own_layers_and_only_the_last_has_the_vocabulary(tiny_path, tmp_path):
    path = tiny_path("qwen35-mtp", layers=4)
    whole = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    for start, file in zip((0, 2), write_slices(path, 2, tmp_path), strict=True):
        found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
        expected = {
            name.replace(f"blk.{start + n}.", f"blk.{n}."): data
            for name, data in whole.items()
            for n in range(2)
            if name.startswith(f"blk.{start + n}.")
        }
        if start:
            expected |= {name: data for name, data in whole.items() if "blk" not in name}
        else:
            assert len(found.pop("token_embd.weight")) == len(found.pop("output.weight")) < 8
            del found["output_norm.weight"]
        np.testing.assert_equal(found, expected)
        info = slice_info(read_gguf(file).metadata)
        assert info == (Model(path).fingerprint, range(start, start + 2), 4)


def test_any_ranges_of_bytes_make_the_same_file_from_shards_too(tiny_path):
    one = ModelSlice(tiny_path("llama3", layers=3), range(1, 3))
    data = one.read(0, 1 << 30)
    assert (len(data), one.read(one.size_bytes, 10)) == (one.size_bytes, b"")
    sharded = ModelSlice(tiny_path("llama3", layers=3, shard_tensors=7), range(1, 3))
    assert b"".join(sharded.read(n, 1001) for n in range(0, len(data), 1001)) == data


@pytest.mark.parametrize(
    ("kind", "cuts"),
    [("qwen3moe", [1, 2, 3]), ("window", [2]), ("gpt-oss", [2]), ("qwen35-mtp", [2])],
)
def test_the_table_agrees_with_llama_cpp(tiny_path, tmp_path, kind, cuts):
    table = layer_table(path := tiny_path(kind, layers=4))
    assert (table.layers, table.cuts, table.width) == (4, cuts, WIDTH)
    first, last = (Model(file) for file in write_slices(path, 2, tmp_path))
    assert last.size_bytes == table.stored_bytes(range(2, 4))
    assert first.kv_bytes_per_cell() == table.cache_bytes(range(2), 1)
    idle = 3 * (EXPERTS - 2) * FEED_FORWARD * WIDTH * 4 if kind == "qwen3moe" else 0
    assert table.work_bytes[0] == table.weight_bytes[0] - idle


def test_the_output_matrix_counts_by_its_weights_and_for_replies_alone(small_model):
    table = layer_table(small_model)  # whose matrix has the weights of 8 layers, at more bits
    assert table.output_work_bytes / np.mean(table.work_bytes) == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize("kind", ["gemma4", "qwen3vl", "hybrid", "recurrent", "encoder"])
def test_other_architectures_are_refused_by_name(tiny_path, kind):
    name = read_gguf(path := tiny_path(kind)).metadata["general.architecture"]
    for call in (layer_table, lambda path: ModelSlice(path, range(1))):
        with pytest.raises(LoadError, match=f"architecture {name} cannot be cut"):
            call(path)


def test_what_is_no_slice_is_refused(tiny_path, tmp_path):
    path = tiny_path("window", layers=4)
    for layers in (range(1), range(2, 5), range(2, 2), range(0, 4, 2)):
        with pytest.raises(LoadError, match=r"can be cut before 2$"):
            ModelSlice(path, layers)
    with pytest.raises(LoadError, match="lacks some of its layers"):
        layer_table(tiny_path("qwen35-head"))
    with pytest.raises(LoadError, match="is a whole model"):
        SliceBackend(spec_of(path))
    part = write_slice(path, range(2, 4), tmp_path)
    with pytest.raises(LoadError, match="has only layers 2-3"):
        LlamaBackend(spec_of(part))
    with pytest.raises(LoadError, match="is a slice already"):
        layer_table(part)
    with pytest.raises(LoadError, match="format 2"):
        slice_info(read_gguf(part).metadata | {"caravan.slice.format": 2})
    with pytest.raises(OptionError, match="no adapters"):
        SliceBackend(spec_of(part, adapters=(AdapterSpec("a", "a.gguf"),)))
    with pytest.raises(OptionError, match="parallel 128 is more than 127"):
        SliceBackend(spec_of(part, parallel=128))


def test_a_source_that_shrinks_while_it_is_read_is_named(tiny_path, tmp_path):
    path = shutil.copy(tiny_path(), tmp_path / "model.gguf")
    cut = ModelSlice(path, range(1))
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(LoadError, match=r"model\.gguf is truncated"):
        cut.read(0, cut.size_bytes)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_device_is_measured_without_the_model(tiny_path, kernels):
    spec = spec_of("missing.gguf", memory_share=0.01, model_options={"kernels": kernels})
    device = measure_device(spec, layer_table(tiny_path()))
    assert 0 < device.memory_bytes < 100 * GIB
    assert 0 < device.ms_per_gb < np.inf
    assert device.hardware.startswith(f"{spec.threads} threads of ")
