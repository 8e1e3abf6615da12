"""What a change comes to: the models that it adds, with their places, and those that go."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from caravan.cluster.routing.residency import Resources, total
from caravan.config.changes import Change, LoadModel, UnloadModel
from caravan.config.entry import read_settings
from caravan.config.errors import KeyPath, dotted
from caravan.config.file import load_config
from caravan.config.pools import ScalingConfig
from caravan.config.schema import MMPROJ_WORDS, Config, ModelConfig
from caravan.deploy.placement.hardware import Hardware
from caravan.deploy.placement.needs import by_need, measured, need_of, with_models
from caravan.deploy.placement.one_machine import check_fit
from caravan.deploy.placement.oversized import LineShape, as_asked, with_stages
from caravan.deploy.placement.placement import ModelPlacement
from caravan.deploy.registry.entries import Entry, Registry, stamp_of
from caravan.errors import UserError
from caravan.terminal import size

# Such a model stays in memory until another needs its room.
_ON_DEMAND = ScalingConfig(min=0, max=1, down_delay_s=1e9)
_RELOADED = {"models", "access", "models_dir", "cached_models", "max_loaded_models"}


class UnknownModelError(UserError):
    pass


@dataclass
class Difference:
    added: list[ModelConfig] = field(default_factory=list)  # each replaces the model of its name
    removed: list[str] = field(default_factory=list)
    woken: list[str] = field(default_factory=list)
    config: Config | None = None  # after a reload


def read_change(change: Change, registry: Registry) -> Difference:
    """Quick, and changes nothing."""
    if isinstance(change, LoadModel):
        return _load(change, registry)
    if isinstance(change, UnloadModel):
        return _unload(_as_served(change.name, registry), registry)
    return _reload(registry)


def is_served(model: ModelConfig, registry: Registry) -> bool:
    """As it is, given with its local files."""
    entry = registry.listed.get(model.name)
    now = model.model_dump(), stamp_of(model)
    return entry is not None and (entry.config.model_dump(), entry.stamp) == now


def place_added(
    difference: Difference, registry: Registry, hardware: Hardware, capacity: Resources
) -> tuple[list[Entry], list[Entry]]:
    """The new entries, and the old ones with their needs. Those that stay keep their places."""
    cards, config = hardware.cards(), difference.config or registry.config
    known = [
        replace(entry, placement=measured(entry.placement, hardware, cards))
        for entry in registry.entries
        if entry.placement.host_bytes is None
    ]
    listed = registry.with_entries(known).listed
    leaving = {*difference.removed, *(model.name for model in difference.added)}
    staying = [entry for name, entry in listed.items() if name not in leaving]
    divisions = {model.name: (model, *hardware.division(model)) for model in difference.added}
    models = [with_stages(model, shape) for model, _, shape in divisions.values()]
    whole = [*(_as_placed(entry) for entry in staying), *models]
    _check_names(whole)
    shares = {p.config.name: p for p in hardware.shares(with_models(config, whole))}
    left = capacity.less(total(need_of(e.placement) for e in staying if not e.config.sleeps))
    taken = {pool.name for entry in registry.entries for pool in entry.pools}
    added = []
    for model in sorted(models, key=lambda model: model.sleeps):
        # One from the file, or in the place of one that had a share, gets a share if there is room.
        old, placement = listed.get(model.name), None
        if not model.sleeps and (not old.placement.by_need if old else difference.config):
            placement = _without_cores(measured(shares[model.name], hardware, cards))
        if placement is None or not (hardware.can_grow or need_of(placement).fits_in(left)):
            placement = by_need(model, config, hardware, cards, left)
        _check_room(
            placement, left, hardware, [e.config.name for e in staying if not e.config.sleeps]
        )
        left = left if model.sleeps else left.less(need_of(placement))
        placement = as_asked(placement, *divisions[model.name])
        entry = Entry.of(f"{model.name}#{registry.version + 1}", placement, taken)
        added.append(replace(entry, stage="staged", deployed=model.sleeps))
    room = capacity.less(
        total(need_of(e.placement) for e in listed.values() if not e.config.sleeps)
    )
    for entry in staying if not hardware.can_grow else ():
        need = need_of(entry.placement)
        if entry.config.sleeps and need.fits_in(room) and not need.fits_in(left):
            raise UserError(f"the pinned models would leave no room for {entry.config.name}")
    return added, known


def restaged(
    old: Entry, shape: LineShape, registry: Registry, hardware: Hardware, capacity: Resources
) -> Entry:
    """The next version of a model, which differs only in its stages."""
    model = with_stages(old.config, shape)
    others = [entry for entry in registry.listed.values() if entry.key != old.key]
    if old.placement.by_need:
        left = capacity.less(total(need_of(e.placement) for e in others if not e.config.sleeps))
        placement = by_need(model, registry.config, hardware, hardware.cards(), left)
    else:
        whole = with_models(registry.config, [model, *map(_as_placed, others)])
        placement = _without_cores(hardware.shares(whole)[0])
    placement = as_asked(placement, old.config, old.placement.oversized, shape)
    taken = {pool.name for entry in registry.entries for pool in entry.pools}
    entry = Entry.of(f"{model.name}#{registry.version + 1}", placement, taken)
    return replace(entry, stamp=old.stamp, stage="staged", deployed=model.sleeps)


def _as_placed(entry: Entry) -> ModelConfig:
    return with_stages(entry.config, LineShape(entry.placement.targets[0].stages))


def _as_served(name: str, registry: Registry) -> str:
    """As in Ollama, `NAME:latest` is `NAME`."""
    names = {known for entry in registry.listed.values() for known in entry.config.names}
    return name if name in names else name.removesuffix(":latest")


def _load(change: LoadModel, registry: Registry) -> Difference:
    settings, listed = dict(change.settings), registry.listed
    if served := listed.get(_as_served(settings["model"], registry)):
        # Its settings are changed, and its adapters added to.
        given = {name: value for name, value in settings.items() if name != "model"}
        before = served.config.model_dump(exclude_none=True)
        settings = before | given
        for section in ("context", "sampling", "chat_template_kwargs", "encoder"):
            if isinstance(given.get(section), dict):
                settings[section] = before.get(section, {}) | given[section]
        if MMPROJ_WORDS.get(str(given.get("mmproj")).lower()) == "off" and "encoder" not in given:
            settings.pop("encoder", None)
        if isinstance(adapters := given.get("adapters"), list):
            names = [adapter.get("name") for adapter in adapters if isinstance(adapter, dict)]
            kept = [a.model_dump() for a in served.config.adapters if a.name not in names]
            settings["adapters"] = kept + adapters
        extra = given.get("extra_pools")
        if extra and isinstance(extra, list) and all(map(_is_prefill_pool, extra)):
            decoding = [pool for pool in before["extra_pools"] if not _is_prefill_pool(pool)]
            settings["extra_pools"] = decoding + extra
    model = _model_of(settings)
    old = listed.get(model.name)
    if change.for_request and old:
        return Difference()
    if old and "aliases" not in settings:  # clients go on using them with the new weights
        aliases = [alias.model_dump(exclude_none=True) for alias in old.config.aliases]
        model = _model_of(settings | {"aliases": aliases})
    if model.replicas is None:
        model.replicas = old.config.replicas if old else _ON_DEMAND
    return Difference([model], woken=[] if change.for_request else [model.name])


def _is_prefill_pool(settings: object) -> bool:
    return isinstance(settings, dict) and str(settings.get("role")).lower() == "prefill"


def _unload(name: str, registry: Registry) -> Difference:
    if name in registry.listed:
        return Difference(removed=[name])
    for entry in registry.listed.values():
        if name in entry.config.names:
            rest = {
                kind: [other for other in getattr(entry.config, kind) if other.name != name]
                for kind in ("adapters", "aliases")
            }
            return Difference([entry.config.model_copy(update=rest)])
    raise UnknownModelError(f"{name[:200]} is not loaded")


def _reload(registry: Registry) -> Difference:
    """The file is compared with what it said before, so flags and loaded models stay."""
    config = registry.config.model_copy(deep=True)
    difference, file, before = Difference(config=config), config.origin.file, config.origin.as_read
    if file and before:
        after = config.origin.as_read = load_config(file)
        for section, old, new in (
            (config, before, after),
            (config.access, before.access, after.access),
        ):
            for name in type(section).model_fields:
                if name not in ("models", "access") and getattr(old, name) != getattr(new, name):
                    if name == "cors_origins" or (section is config and name not in _RELOADED):
                        raise UserError(f"{file}: a change to {name} needs a restart")
                    setattr(section, name, getattr(new, name))
        gone = {model.name for model in before.models} - {model.name for model in after.models}
        difference.removed = sorted(gone & registry.listed.keys())
        for model in after.models:
            entry = registry.listed.get(model.name)
            if model.model_dump() not in [old.model_dump() for old in before.models]:
                difference.added.append(model)
            elif entry and entry.stamp != stamp_of(entry.config):
                # An update may have moved the weights, as `ollama pull` does.
                paths = filter(None, (entry.config.model, entry.config.projector))
                is_in_place = all(map(os.path.exists, paths))
                difference.added.append(entry.config if is_in_place else model)
    config.access.read_key_files()
    return difference


def _model_of(settings: dict[str, Any]) -> ModelConfig:
    def locate(path: KeyPath) -> str:
        return dotted(path[2:] or ("model",))

    if isinstance(settings.get("draft"), str):
        settings = settings | {"draft": {"model": settings["draft"]}}
    return read_settings({"models": [settings]}, locate).models[0]


def _check_names(models: list[ModelConfig]) -> None:
    names = [name for model in models for name in model.names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"the name {twice!r} is in use")


def _without_cores(model: ModelPlacement) -> ModelPlacement:
    """The models that were there first have reserved them all."""
    targets = [replace(pool, cpus=0) for pool in model.targets]
    return replace(model, targets=targets, encoder=model.encoder and replace(model.encoder, cpus=0))


def _check_room(
    model: ModelPlacement, left: Resources, hardware: Hardware, pinned: list[str]
) -> None:
    if hardware.alone:
        check_fit([model], hardware.machine)
    need, name = need_of(model), model.config.name
    if need.models > left.models:
        lack = "max_loaded_models leaves no room for it"
    elif hardware.can_grow or need.fits_in(left):
        return
    elif need.gpus > left.gpus:
        lack = f"it needs {need.gpus:g} GPUs, and {left.gpus:g} are left"
    else:
        needed, free = size(int(need.host_bytes)), size(int(left.host_bytes))
        lack = f"it needs {needed} of memory, and {free} is left"
    beside = f" beside the pinned {', '.join(pinned)}" if pinned else ""
    raise UserError(f"{name} does not fit{beside}: {lack}")
