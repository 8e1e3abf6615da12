"""What a change comes to, with no cluster."""

import json
from dataclasses import replace

import pytest

from caravan.cli import parse_arguments
from caravan.cli.flags import read_model
from caravan.config.changes import LoadModel, Reload, UnloadModel
from caravan.config.entry import read_settings
from caravan.config.file import load_config
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.machine import Machine
from caravan.deploy.ray_private.classes import POOL_PREFIXES
from caravan.deploy.registry.changes import place_added, read_change
from caravan.deploy.registry.entries import Entry, Registry
from caravan.errors import UserError

HARDWARE = Hardware(Machine(8, 0), 64 << 30, alone=True)


def registry_of(config):
    return Registry.of(config, HARDWARE.shares(config))


def entry_of(key, **settings):
    [placement] = HARDWARE.shares(read_settings({"models": [settings]}))
    return Entry.of(key, placement, set())


def test_a_name_that_has_gone_is_answered_by_no_other_model():
    model = {"model": "a.gguf", "name": "a", "adapters": [{"name": "sql", "model": "sql.gguf"}]}
    first = registry_of(read_settings({"models": [model]}))
    retired = replace(first.entries[0], stage="retired")
    assert first.with_entries([retired, entry_of("a#1", **model)]).takes_any_name
    assert not first.with_entries([retired]).takes_any_name
    assert not first.with_entries([retired, entry_of("a#1", model="a.gguf")]).takes_any_name


def test_every_kind_of_pool_has_a_name_by_which_an_unload_removes_it():
    helpers = {"draft": {"model": "small.gguf"}, "mmproj": "mmproj.gguf"}
    entry = entry_of("a", model="a.gguf", extra_pools=[{"role": "prefill"}], **helpers)
    assert {pool.name.partition("-")[0] + "-" for pool in entry.pools} == set(POOL_PREFIXES)


def test_a_reload_keeps_live_changes_to_models_that_the_edit_left_alone(tmp_path):
    def write(**edit):
        models = [{"model": str(tmp_path / f"{name}.gguf")} for name in "abcd"]
        file.write_text(json.dumps({"models": [*models[:3], models[3] | edit]}))

    file = tmp_path / "config.yaml"
    write()
    config = load_config(file)
    config.origin.file, config.origin.as_read = file, load_config(file)
    first = registry_of(config)
    swapped = entry_of("a#1", model="better.gguf", name="a")
    registry = first.with_entries([swapped], without=first.entries[:2])
    assert read_change(Reload(), registry).added == []
    (tmp_path / "c.gguf").write_bytes(b"replaced")
    write(ctx_size=512)
    assert [model.name for model in read_change(Reload(), registry).added] == ["c", "d"]


def test_a_reload_looks_again_for_weights_that_have_gone(tmp_path):
    (file := tmp_path / "config.yaml").write_text("models: [{model: 'smol:135m'}]")
    (blob := tmp_path / "blob").write_bytes(b"weights")
    first = registry_of(load_config(file))
    registry = first.with_entries([entry_of("smol:135m", model=str(blob), name="smol:135m")])
    assert read_change(Reload(), registry).added == []
    blob.unlink()
    assert [model.model for model in read_change(Reload(), registry).added] == ["smol:135m"]


def test_a_pinned_model_may_not_take_a_sleeping_ones_only_room():
    sleeping = {"model": "a.gguf", "replicas": {"min": 0, "max": 1}}
    config = read_settings({"models": [sleeping], "max_loaded_models": 1})
    registry = registry_of(config)
    difference = read_change(LoadModel({"model": "p.gguf", "replicas": 1}), registry)
    with pytest.raises(UserError, match="no room for a"):
        place_added(difference, registry, HARDWARE, HARDWARE.capacity(config))


SERVED = {
    "model": "a.gguf",
    "name": "chat",
    "aliases": [{"name": "exact", "sampling": {"temperature": 0}}],
    "adapters": [{"name": "sql", "model": "sql.gguf"}],
    "context": {"n_ubatch": 128},
    "sampling": {"top_k": 5},
    "chat_template_kwargs": {"enable_thinking": False},
}


def after_load(**settings):
    registry = registry_of(read_settings({"models": [SERVED]}))
    [model] = read_change(LoadModel(settings), registry).added
    return model


def test_a_changed_setting_leaves_the_others_of_its_section():
    model = after_load(
        model="chat", context={}, sampling={"top_p": 0.5}, chat_template_kwargs={"a": 1}
    )
    assert model.context == {"n_ubatch": 128}
    assert (model.sampling.top_k, model.sampling.top_p) == (5, 0.5)
    assert model.chat_template_kwargs == {"enable_thinking": False, "a": 1}


def test_new_weights_keep_the_aliases_and_not_the_adapters():
    model = after_load(model="better.gguf", name="chat")
    assert (model.names, model.aliases[0].sampling.temperature) == (["chat", "exact"], 0)
    assert after_load(model="better.gguf", name="chat", aliases=[]).names == ["chat"]


def test_the_tag_latest_names_the_served_model():
    assert after_load(model="chat:latest", ctx_size=512) == after_load(model="chat", ctx_size=512)
    registry = registry_of(read_settings({"models": [SERVED]}))
    assert read_change(UnloadModel("chat:latest"), registry).removed == ["chat"]


def test_prefill_replicas_join_a_served_models_stages_and_other_pools():
    def load(registry, *flags):
        sent = read_model(parse_arguments(["load", "a", *flags]))
        change = LoadModel(sent.model_dump(mode="json", exclude_unset=True))
        [model] = read_change(change, registry).added
        shapes = [(p.stages, p.prefills_only, p.replicas) for p in model.target_pools()]
        return registry_of(read_settings({"models": [model.model_dump()]})), shapes

    model = {"model": "a.gguf", "stages": 2, "replicas": 1, "extra_pools": [{"replicas": 2}]}
    registry = registry_of(read_settings({"models": [model]}))
    registry, shapes = load(registry, "--prefill-replicas=1")
    assert shapes == [(2, False, 1), (None, False, 2), (2, True, 1)]
    registry, _ = load(registry, "--prefill-replicas=3")
    assert load(registry, "--stages=4")[1] == [(4, False, 1), (None, False, 2), (4, True, 3)]
