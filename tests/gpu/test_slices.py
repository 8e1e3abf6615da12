"""A line with a stage on a GPU computes what the whole model does on the CPU."""

import pytest

from caravan.llama.backend import LlamaBackend
from caravan.llama.slicing import layer_table
from caravan.llama.speed import measure_device
from tests.gpu.test_contexts import assert_close
from tests.support.sliced_models import TimedSlice, line_of, ragged_logits, spec_of, write_slices
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["qwen2", "qwen35"])
@pytest.mark.parametrize("n_gpu_layers", [-1, 1])
def test_a_stage_on_a_gpu_feeds_one_on_the_cpu(gpus, tmp_path, kind, n_gpu_layers):
    path = write_tiny_model(tmp_path / "m.gguf", kind, layers=4)
    first, last = write_slices(path, 2, tmp_path)
    on_gpu = TimedSlice(first, gpus=1, model_options={"n_gpu_layers": n_gpu_layers})
    assert on_gpu.limits.micro_batch_tokens
    line = line_of([on_gpu, TimedSlice(last)])
    assert_close(ragged_logits(line), ragged_logits(LlamaBackend(spec_of(path))))


def test_a_share_of_a_gpu_is_measured(gpus, tmp_path):
    table = layer_table(write_tiny_model(tmp_path / "m.gguf", "attention"))
    device = measure_device(spec_of("", gpus=0.5), table)
    assert 0 < device.memory_bytes < gpus[0].memory().total_bytes / 2
    assert device.ms_per_gb > 0
