"""The pool that a model gets for its projector: from the files to its place and its memory."""

import json
import shutil
from dataclasses import replace

import pytest

from caravan.cli import main
from caravan.cluster.status import ClusterStatus, PoolStatus, ReplicaStatus, StartFailure
from caravan.config.changes import LoadModel
from caravan.config.entry import read_settings
from caravan.deploy.placement.across_nodes import place_on_cluster
from caravan.deploy.placement.encoders import encoder_room, noncausal_tokens
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.machine import Machine
from caravan.deploy.placement.needs import need_of, place_in_turns
from caravan.deploy.placement.one_machine import place
from caravan.deploy.registry.changes import read_change
from caravan.deploy.registry.entries import Registry, stamp_of
from caravan.deploy.serve import preflight
from caravan.deploy.serve.readiness import has_its_encoders
from caravan.errors import HubOutageError, UserError
from caravan.llama.fitting import DRIVER_BYTES, Card, Room, fit
from caravan.llama.projector_file import ProjectorFile, read_projector
from tests.llama.test_fitting import spec_of
from tests.support.simulated_gpu import GIB, SimulatedGpu
from tests.support.tiny_projectors import write_tiny_pair, write_tiny_projector

SEES = {"model": "m.gguf", "mmproj": "p.gguf"}
SLEEPS = {"replicas": {"min": 0, "max": 1, "down_delay_s": 60}}
CPUS = Machine(8, 0)


def config_of(*models, **settings):
    return read_settings({"models": list(models), "offline": True, **settings})


def registry_of(**model):
    config = config_of(SEES | model)
    return Registry.of(config, place(config, CPUS))


@pytest.fixture
def pair(tmp_path):
    return write_tiny_pair(tmp_path, "gemma3")


@pytest.fixture
def needing(monkeypatch):
    """Has any projector need so much of a card."""

    def needing(gib):
        monkeypatch.setattr(ProjectorFile, "memory_bytes", lambda *_: gib * GIB - DRIVER_BYTES)

    return needing


def test_preflight_leaves_a_path_or_off(pair):
    def local(model, **settings):
        config = config_of({"model": pair.model} | model, **settings)
        return preflight.with_local_files(config).models[0]

    assert local({}).mmproj == str(pair.projector)
    assert local({"mmproj": pair.projector}, mmproj_auto=False).mmproj == str(pair.projector)
    assert local({}, mmproj_auto=False).mmproj == "off"
    with pytest.raises(UserError, match="mmproj_auto is off, so encoder is of no use"):
        local({"encoder": {"threads": 1}}, mmproj_auto=False)
    before = stamp_of(model := local({}))
    write_tiny_projector(pair.projector, "gemma3", width=8)
    assert stamp_of(model) != before
    assert local({}).encoder_pool is None  # one that does not fit is an error only when it is named
    with pytest.raises(UserError, match="cannot use the projector of tiny-gemma3"):
        local({"mmproj": pair.projector})
    pair.projector.unlink()
    with pytest.raises(UserError, match="has no projector, so encoder is of no use"):
        local({"encoder": {"threads": 1}})


def test_pools_are_placed_before_their_files_are_fetched(pair, tmp_path):
    (tmp_path / "text").mkdir()
    paths = pair.model, shutil.copy(pair.model, tmp_path / "text/t.gguf"), tmp_path / "far/f.gguf"
    config = config_of(*({"model": path, "replicas": 1, "gpus": 0.25} for path in paths))
    sees, text, unknown = place_on_cluster(
        preflight.with_expected_projectors(config), Machine(8, 2)
    )
    assert (sees.encoder.fewest_replicas, sees.encoder.gpus) == (1, 0)
    assert (text.encoder, text.config.mmproj) == (None, "off")
    assert (unknown.encoder.fewest_replicas, unknown.encoder.gpus) == (0, 0)


def test_an_expected_projector_is_waited_for_but_may_be_of_no_use(pair, monkeypatch):
    def fetch_projector(*_, required):
        if required:
            raise fault

    [model] = preflight.with_expected_projectors(config_of({"model": pair.model})).models
    monkeypatch.setattr(preflight, "fetch_projector", fetch_projector)
    fault = UserError("it does not fit")
    assert preflight.on_this_node(model, offline=True).encoder_pool is None
    fault = HubOutageError("the hub is away")
    with pytest.raises(HubOutageError):
        preflight.on_this_node(model, offline=True)


@pytest.mark.parametrize("replicas", [3, {"min": 2, "max": 3, "down_delay_s": 900}])
def test_encoders_sleep_with_their_model(replicas):
    spec = registry_of(**SLEEPS, encoder={"replicas": replicas}).router_spec("", None, False)
    [pool] = [pool for pool in spec.scaled if pool.role == "encoder"]
    assert (pool.min, pool.max, pool.down_delay_s) == (0, 3, 60)


def test_encoders_keep_to_their_models_nodes_unless_they_choose_their_own():
    def labels(**encoder):
        model = SEES | {"accelerator_type": "L4", "encoder": encoder}
        return place_on_cluster(config_of(model), CPUS)[0].encoder.config.label_selector

    assert labels() == {"ray.io/accelerator-type": "L4"}
    assert labels(node_labels={"zone": "a"}) == {"zone": "a"}


def test_a_noncausal_chunk_must_fit_every_pool_of_targets():
    extra = {"context": {"n_batch": 768}}
    [model] = config_of(SEES | {"context": {"n_ubatch": 1024}, "extra_pools": [extra]}).models
    assert (noncausal_tokens(model), noncausal_tokens(config_of(SEES).models[0])) == (768, 512)


def test_a_load_changes_one_setting_of_the_encoders_or_drops_them():
    registry = registry_of(encoder={"threads": 2})

    def loaded(**settings):
        return read_change(LoadModel({"model": "m", **settings}), registry).added[0].encoder_pool

    encoder = loaded(encoder={"cache_mb": 1})
    assert (encoder.threads, encoder.cache_mb, loaded(mmproj="off")) == (2, 1, None)


def test_a_model_is_ready_only_with_an_encoder_of_its_own_pool():
    entries, status = registry_of().entries, ClusterStatus([], {})
    names = {"id": "", "role": "encoder", "model": "m", "node": "", "pid": 0, "device": "cpu"}
    status.replicas.append(ReplicaStatus(**names, state="ready", pool="encoder-m-old"))
    assert not has_its_encoders(entries, status)
    status.failures.append(StartFailure("encoder", "m", "no memory", pool="encoder-m"))
    with pytest.raises(UserError, match="no memory"):
        has_its_encoders(entries, status)
    status.scaling.append(PoolStatus("encoder-m", "encoder", "m", 0, 1, wanted=0))
    assert has_its_encoders(entries, status)
    status.scaling[0].wanted, status.replicas[0].pool = 1, "encoder-m"
    assert has_its_encoders(entries, status)


@pytest.mark.parametrize(("need_gib", "others_gib"), [(1, 0), (8, 2)])
def test_a_target_leaves_what_its_encoder_needs_whichever_starts_first(
    pair, large_model, needing, need_gib, others_gib
):
    needing(need_gib)
    [model], gpu = place(config_of(SEES), Machine(8, 1)), SimulatedGpu(gib=24)
    [targets], path, taken = model.targets, large_model("qwen3-0.6b"), []
    for loaded in 0, 1:
        room = encoder_room(str(pair.projector), model.encoder_beside(targets), targets, loaded)
        spec = spec_of(path, targets.gpus, encoders=room)
        card = Card(gpu.device, (24 - others_gib - loaded * need_gib) * GIB, 24 * GIB)
        [use] = fit(spec, "generate", "target", Room(64 * GIB, [card])).footprint.gpus
        taken.append(sum(use) + DRIVER_BYTES)
    assert taken[0] == taken[1]
    assert 0.95 < taken[0] / ((24 - others_gib - need_gib) * GIB) < 1


def test_a_sleeping_model_needs_its_encoders_memory_too(pair, large_model, needing):
    needing(8)
    model = {"model": large_model("qwen3-0.6b"), "task": "generate", **SLEEPS}
    config = config_of(model | {"name": "a"}, model | {"name": "b", "mmproj": pair.projector})
    on_gpu = Hardware(Machine(8, 1, True, card_bytes=24 * GIB), 64 * GIB, alone=True)
    text, sees = map(need_of, place_in_turns(config, on_gpu))
    assert 8 < (sees.gpus - text.gpus) * 24 < 8.5
    text, sees = map(need_of, place_in_turns(config, replace(on_gpu, machine=CPUS)))
    assert sees.host_bytes - text.host_bytes > 7.5 * GIB


def test_the_plan_counts_the_encoder(pair, capsys):
    def plan(*flags):
        main(["plan", str(pair.model), *flags])
        return capsys.readouterr().out

    size_bytes = read_projector(pair.projector).memory_bytes(None)
    _, encoder = json.loads(plan("--json", "--gpus", "0", "--encoder-threads", "1"))["pools"]
    assert (encoder["role"], encoder["threads"], encoder["gpu_bytes"]) == ("encoder", 1, 0)
    assert encoder["host_bytes"] == size_bytes + (256 << 20)
    _, encoder = json.loads(plan("--json", "--vram", "8"))["pools"]
    assert (encoder["gpus"], encoder["gpu_bytes"]) == (0.2, size_bytes + DRIVER_BYTES)
    shown = plan("--vram", "8", "--encoder-gpus", "0.01")
    assert "An encoder of tiny-gemma3 takes images." in shown
    assert "Problem: an encoder of tiny-gemma3 needs" in shown
    assert "projector's image must fit in n_ubatch (2)" in plan("--gpus", "0", "-ub", "2")
