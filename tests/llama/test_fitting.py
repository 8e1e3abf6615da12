"""The sizes that replicas choose, against what llama.cpp then allocates on a simulated GPU."""

import logging
from dataclasses import replace

import pytest

from caravan import Context, Model
from caravan.cluster.specs import EngineSpec
from caravan.llama import backend, devices, host
from caravan.llama.backend import LlamaBackend, find_room
from caravan.llama.errors import LoadError, OptionError
from caravan.llama.fitting import DRIVER_BYTES, Card, Room, fit
from tests.support.simulated_gpu import GIB, SimulatedGpu, install


def spec_of(path, gpus=1.0, **settings):
    return EngineSpec(id="", router="", model="m", path=str(path), threads=1, gpus=gpus, **settings)


def fitted(spec, *gpus, host_gib=64, task="generate"):
    cards = [Card(gpu.device, *gpu.device.memory()) for gpu in gpus]
    return fit(spec, task, "target", Room(host_gib * GIB, cards))


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "caravan.llama.backend")
    return lambda: "\n".join(caplog.messages)


@pytest.mark.parametrize(
    ("name", "gib", "tokens", "sequences"),
    [
        ("qwen3.5-27b", 24, 65_536, 4),
        ("gemma4-31b", 24, 16_384, 4),
        ("gemma3-27b", 24, 49_152, 4),
        ("qwen3.5-2b", 80, 262_144, 64),
    ],
)
def test_popular_models_get_a_usable_context(
    large_model, monkeypatch, said, name, gib, tokens, sequences
):
    [gpu] = install(monkeypatch, SimulatedGpu(gib=gib))
    spec = spec_of(large_model(name))
    [planned] = fit(spec, "generate", "target", find_room(spec)).footprint.gpus
    replica = LlamaBackend(spec)
    limits = replica.limits
    assert limits.ctx_size >= tokens
    assert limits.parallel >= sequences
    assert limits.offload == ""
    assert gpu.used_bytes == pytest.approx(sum(planned), abs=1 << 20)
    assert gpu.free_bytes > DRIVER_BYTES
    assert f"context of {limits.ctx_size:,} tokens, with parallel {limits.parallel}" in said()


def test_a_target_and_its_draft_divide_a_card_by_need(large_model, monkeypatch, said):
    [gpu] = install(monkeypatch, SimulatedGpu(gib=22.5))
    draft_spec = spec_of(large_model("qwen3-0.6b"), 0.2)
    target = LlamaBackend(spec_of(large_model("qwen3-32b"), 0.8, draft=draft_spec))
    draft = LlamaBackend(replace(draft_spec, gpu_bytes=target.limits.draft_bytes), role="draft")
    assert draft.limits.cells == target.limits.cells >= 4096
    assert (target.limits.offload, draft.limits.offload) == ("", "")
    assert 2 * DRIVER_BYTES < gpu.free_bytes < 2 * GIB
    assert f"only {target.limits.ctx_size:,} tokens, of the 40,960" in said()


def test_a_draft_gives_way_before_its_target_loses_a_layer(large_model, monkeypatch, said):
    [gpu] = install(monkeypatch, SimulatedGpu(gib=19.8))
    draft_spec = spec_of(large_model("qwen3-0.6b"), 0.2, kv_cells=512)
    found = fitted(spec_of(large_model("qwen3-32b"), 0.8, draft=draft_spec), gpu)
    assert (found.offload, found.draft_bytes) == ("", 0)
    gpu.opened = False
    LlamaBackend(replace(draft_spec, gpu_bytes=0), role="draft")
    assert not gpu.opened
    assert "a draft of m runs on the CPU" in said()


@pytest.mark.parametrize(
    ("name", "gib", "option", "one_more", "words"),
    [
        ("qwen3-32b", 12, "n_gpu_layers", 1, "{} of 65 layers on the GPU"),
        ("gpt-oss-20b", 8, "n_cpu_moe", -1, "the experts of {} of 24 layers on the CPU"),
        ("gpt-oss-20b", 1.5, "n_gpu_layers", 1, "{} of 25 layers on the GPU, and no experts"),
    ],
)
def test_a_model_too_large_gets_the_most_that_fits(large_model, name, gib, option, one_more, words):
    gpu, spec = SimulatedGpu(gib=gib), spec_of(large_model(name))
    found = fitted(spec, gpu)
    count = found.model_options[option]
    assert found.offload == words.format(count)
    assert found.offload in found.warnings[0]
    assert found.sizes.ctx_size >= 4096
    assert sum(found.footprint.gpus[0]) + DRIVER_BYTES < gpu.size_bytes
    more = replace(spec, model_options=found.model_options | {option: count + one_more})
    assert fitted(more, gpu).sizes.ctx_size < 4096


def test_layers_on_the_host_do_not_cost_flash_attention(small_model):
    spec = spec_of(small_model, kv_cells=100_000, model_options={"n_gpu_layers": 10})
    [use] = fitted(spec, SimulatedGpu()).footprint.gpus
    assert use.buffer_bytes < GIB / 2  # without it, the scores alone take 1.8 GB


def test_experts_that_move_leave_two_cards_evenly_full(large_model):
    gpus = SimulatedGpu("A", 5), SimulatedGpu("B", 5)
    found = fitted(spec_of(large_model("gpt-oss-20b"), 2), *gpus)
    assert found.offload.startswith("the experts of")
    assert all(0.75 * 5 * GIB < sum(use) < 5 * GIB - DRIVER_BYTES for use in found.footprint.gpus)


def test_a_card_too_small_for_anything_is_left_alone(large_model):
    found = fitted(spec_of(large_model("qwen3-0.6b")), SimulatedGpu(gib=0.5))
    assert (found.gpus, found.offload) == ([], "no layers on the GPU")


def test_what_the_user_asks_for_comes_first(large_model):
    gpu, path = SimulatedGpu(), large_model("qwen3.5-27b")
    many = fitted(spec_of(path, parallel=32), gpu).sizes
    assert many.parallel == 32
    assert many.ctx_size < 0.75 * fitted(spec_of(path), gpu).sizes.ctx_size
    short = fitted(spec_of(path, ctx_size=8192), gpu).sizes
    assert (short.parallel, short.ctx_size) == (32, 8192)
    long = fitted(spec_of(path, ctx_size=200_000), gpu)
    assert (long.sizes.ctx_size, bool(long.offload)) == (200_000, True)
    assert fitted(spec_of(path, kv_cells=90_000), gpu).sizes.parallel == 16


@pytest.mark.parametrize(
    ("identity", "options", "cells"),
    [
        ({}, {"type_k": "q8_0"}, 40_960),
        ({"backend": "Vulkan"}, {"type_k": "q8_0"}, 200_000),
        ({}, {}, 150_000),
        ({"kind": devices.INTEGRATED}, {}, 40_960),
    ],
)
def test_a_cache_fills_only_a_card_on_which_that_is_free(large_model, identity, options, cells):
    spec = spec_of(large_model("qwen3-0.6b"), context_options=options)
    found = fitted(spec, SimulatedGpu(**identity)).sizes.options["n_ctx"]
    assert cells <= found < 1.5 * cells


def test_unified_memory_leaves_half_of_the_host_alone(large_model):
    gpu = SimulatedGpu(gib=32, kind=devices.INTEGRATED)
    found = fitted(spec_of(large_model("qwen3.5-27b")), gpu, host_gib=24)
    [use] = found.footprint.gpus
    assert 0.45 < use.cache_bytes / (24 * GIB - found.weight_bytes) <= 0.5


def test_an_encoder_is_sized_to_its_card_too(large_model):
    spec = spec_of(large_model("qwen3-0.6b"), context_options={"pooling_type": "last"})
    roomy, tight = (fitted(spec, SimulatedGpu(gib=gib), task="embed") for gib in (24, 2))
    assert (roomy.sizes.ctx_size, tight.offload) == (8192, "")
    assert 512 <= tight.sizes.ctx_size < 8192


def test_a_context_that_cannot_be_made_is_tried_smaller(large_model, monkeypatch, said):
    [gpu] = install(monkeypatch, SimulatedGpu(gib=8))
    spec = spec_of(large_model("qwen3-0.6b"))
    measured = find_room(spec)
    monkeypatch.setattr(backend, "find_room", lambda _: measured)
    gpu.free_bytes = 3 * GIB  # another program came in between
    assert 10_000 < LlamaBackend(spec).limits.cells < 25_000
    assert "tries a smaller cache" in said()
    with pytest.raises(LoadError, match="cannot create a context"):
        LlamaBackend(replace(spec, kv_cells=40_000))


def test_only_a_replicas_own_cards_are_opened(small_model, monkeypatch):
    integrated = SimulatedGpu("Vulkan0", backend="Vulkan", kind=devices.INTEGRATED)
    discrete = [SimulatedGpu(f"Vulkan{n}", 1.5, backend="Vulkan") for n in (1, 2)]
    gpus = install(monkeypatch, integrated, *discrete)
    assert [gpu.name for gpu in devices.list_gpus()] == ["Vulkan1", "Vulkan2"]
    Model(small_model, vocab_only=True).kv_bytes_per_cell()
    LlamaBackend(spec_of(small_model, gpus=0, kv_cells=512))
    assert not any(gpu.opened for gpu in gpus)
    replica = LlamaBackend(spec_of(small_model, gpu_ids=("1",)))
    assert [(gpu.opened, bool(gpu.used_bytes)) for gpu in gpus] == [(False, False)] * 2 + [
        (True, True)
    ]
    assert replica.model.options.devices == ("vulkan2",)


def test_a_card_that_ray_alone_shows_is_taken_whatever_its_number(monkeypatch):
    [gpu] = install(monkeypatch, SimulatedGpu("CUDA0"))
    assert devices.gpus_given(["5"]) == devices.gpus_given(["GPU-1f2e"]) == [gpu.device]


def test_a_card_that_two_backends_see_counts_once(monkeypatch):
    backends = "CUDA", "CUDA", "Vulkan", "Vulkan"
    gpus = install(monkeypatch, *(SimulatedGpu("RTX", backend=name) for name in backends))
    assert devices.list_gpus() == [gpus[0].device, gpus[1].device]


def test_devices_are_chosen_by_name(tiny_path, monkeypatch):
    first, second = install(monkeypatch, SimulatedGpu("CUDA0"), SimulatedGpu("CUDA1"))
    context = Context(Model(tiny_path(), devices=["cuda1"]), n_threads=1)
    assert (first.opened, second.used_bytes > context.model.size_bytes / 2) == (False, True)
    with pytest.raises(OptionError, match=r"no GPU cuda2; llama\.cpp has CUDA0, CUDA1"):
        Model(tiny_path(), devices=["CUDA2"])
    with pytest.raises(OptionError, match="devices should be a list of names"):
        Model(tiny_path(), devices="CUDA0")
    with pytest.raises(OptionError, match="row does not work on CUDA: use tensor"):
        Model(tiny_path(), split_mode="row")


def test_llama_cpps_warnings_are_shown_once_and_not_those_of_measuring(tiny_path, said):
    LlamaBackend(spec_of(tiny_path(), gpus=0, kv_cells=8192))
    assert "Warning" not in said()
    stretched = {"context_options": {"rope_freq_scale": 0.5}, "ctx_size": 8192}
    LlamaBackend(spec_of(tiny_path(), gpus=0, **stretched))
    assert said().count("possible training context overflow") == 1
    assert "dummy tokens" not in said()


def test_a_late_replica_gets_the_share_of_an_early_one(monkeypatch):
    monkeypatch.setenv(host.FREE_AT_START_VARIABLE, str(20 * GIB))
    for available, share in ((20, 10), (12, 10), (6, 6)):
        monkeypatch.setattr(host, "available_memory_bytes", lambda gib=available: gib * GIB)
        assert host.share_of_memory_bytes(0.5) == share * GIB


def with_a_draft(large_model, share=0.8, **settings):
    draft = spec_of(large_model("qwen3-0.6b"), 0.2)
    return spec_of(large_model("qwen3-32b"), share, draft=draft, **settings)


def taken_bytes(found):
    return sum(found.footprint.gpus[0]) + DRIVER_BYTES


def test_targets_on_one_card_do_not_each_borrow_all_of_the_drafts_share(large_model):
    found = fitted(with_a_draft(large_model, 0.4), SimulatedGpu(gib=48))
    assert 46 * GIB < 2 * taken_bytes(found) + found.draft_bytes <= 48 * GIB


def test_a_draft_keeps_its_room_beside_a_desktop_and_is_not_counted_twice(large_model):
    gpu = SimulatedGpu(gib=24)
    gpu.free_bytes -= 3 * GIB // 2
    first = fitted(with_a_draft(large_model), gpu)
    assert taken_bytes(first) + first.draft_bytes <= gpu.free_bytes
    gpu.free_bytes -= first.draft_bytes
    again = fitted(with_a_draft(large_model, draft_is_loaded=True), gpu)
    assert again.sizes.ctx_size == pytest.approx(first.sizes.ctx_size, abs=512)


def test_a_draft_takes_fewer_cells_before_it_leaves_the_card(large_model):
    found = fitted(with_a_draft(large_model, ctx_size=16_384), SimulatedGpu(gib=24))
    assert (found.offload, found.sizes.ctx_size) == ("", 16_384)
    assert found.draft_bytes > GIB


def test_a_split_by_tensors_stays_even_when_experts_move(large_model):
    spec = spec_of(large_model("gpt-oss-20b"), 2, model_options={"split_mode": "tensor"})
    found = fitted(spec, SimulatedGpu("A", 5), SimulatedGpu("B", 5))
    assert found.model_options["n_cpu_moe"] > 0
    assert len(set(found.model_options["tensor_split"])) == len(set(found.footprint.gpus)) == 1


def test_a_quantised_cache_counts_cudas_copy_of_a_layer(large_model):
    def buffer_bytes(kind):
        options = {"type_k": kind, "type_v": kind}
        spec = spec_of(large_model("qwen3-0.6b"), kv_cells=131_072, context_options=options)
        return fitted(spec, SimulatedGpu()).footprint.gpus[0].buffer_bytes

    assert buffer_bytes("q8_0") - buffer_bytes("f16") == pytest.approx(GIB / 2, rel=0.2)
