"""The registry: a value that one process writes, and that the router and the ingresses follow."""

import base64
import os
import pickle
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from caravan.cluster.routing.contexts import FixedPool
from caravan.cluster.routing.residency import Resources
from caravan.cluster.routing.scaling import ScaledPool
from caravan.cluster.specs import RoutedModel, RouterSpec
from caravan.cluster.status import Role
from caravan.config.schema import Config, ModelConfig
from caravan.deploy.placement.needs import need_of
from caravan.deploy.placement.placement import AnyPool, ModelPlacement
from caravan.deploy.ray_private.driver import kv_get, kv_put

Stage = Literal["staged", "listed", "retired"]


class NamedPool(NamedTuple):
    name: str  # of its deployment in Serve
    role: Role
    placement: AnyPool


@dataclass(frozen=True)
class Entry:
    """One version of a model. It is tried while staged, and finishes its requests when retired."""

    key: str
    placement: ModelPlacement
    pools: tuple[NamedPool, ...]
    stamp: tuple[int, ...]
    stage: Stage = "listed"
    deployed: bool = True  # a pinned model first waits for its room

    @property
    def config(self) -> ModelConfig:
        return self.placement.config

    @classmethod
    def of(cls, key: str, model: ModelPlacement, taken: set[str]) -> "Entry":
        """Adds its pools' names to `taken`."""
        pools = (NamedPool(_pool_name(role, key, p, taken), role, p) for role, p in model.roles)
        return cls(key, model, tuple(pools), stamp_of(model.config))


@dataclass(frozen=True)
class Registry:
    id: str  # of one deployment of the application, which starts again from its config
    config: Config  # all but its models
    entries: tuple[Entry, ...]
    version: int = 0
    # It has listed several models or lost a name, so a request must name its model exactly.
    had_several: bool = False

    @classmethod
    def of(cls, config: Config, placements: list[ModelPlacement]) -> "Registry":
        taken: set[str] = set()
        entries = (Entry.of(model.config.name, model, taken) for model in placements)
        return cls(uuid.uuid4().hex, config, tuple(entries), had_several=len(placements) > 1)

    @property
    def listed(self) -> dict[str, Entry]:
        return {entry.config.name: entry for entry in self.entries if entry.stage == "listed"}

    @property
    def _names(self) -> set[str]:
        return {name for entry in self.listed.values() for name in entry.config.names}

    @property
    def takes_any_name(self) -> bool:
        return not (self.had_several or self.config.models_dir or self.config.cached_models)

    def with_entries(self, entries: Iterable[Entry], without: Iterable[Entry] = ()) -> "Registry":
        """Each takes the place of the one with its key."""
        by_key = {entry.key: entry for entry in (*self.entries, *entries)}
        for entry in without:
            by_key.pop(entry.key, None)
        edited = replace(self, entries=tuple(by_key.values()))
        is_ambiguous = len(edited.listed) > 1 or bool(self._names - edited._names)
        return replace(edited, had_several=self.had_several or is_ambiguous)

    def latest(self) -> "Registry":
        """Ray's head keeps it, so it outlives our own processes."""
        stored = kv_get(["registry", self.id])
        return pickle.loads(base64.b64decode(stored)) if stored else self

    def store(self) -> None:
        kv_put(["registry", self.id], base64.b64encode(pickle.dumps(self)).decode())

    def router_spec(self, name: str, capacity: Resources, can_grow: bool) -> RouterSpec:
        scaled, fixed = [], []
        for entry in self.entries:
            for pool_name, role, pool in entry.pools:
                ctx_size = pool.config.ctx_size if isinstance(pool.config, ModelConfig) else None
                if pool.scaling:
                    limits: dict[str, Any] = pool.scaling.model_dump() | {"ctx_size": ctx_size or 0}
                    limits |= {"prefills_only": pool.prefills_only}
                    scaled.append(ScaledPool(name=pool_name, role=role, model=entry.key, **limits))
                elif role == "target":  # one that follows the nodes may never have a replica
                    ctx_size = 0 if pool.per_node else ctx_size or 0
                    fixed.append(FixedPool(pool_name, entry.key, ctx_size, pool.prefills_only))
        return RouterSpec(
            name=name,
            scaled=tuple(scaled),
            fixed=tuple(fixed),
            models=tuple(map(_routed, self.entries)),
            capacity=capacity,
            can_grow=can_grow,
            registry=(self.id, self.version),
            **self.config.router.model_dump(),
        )


def stamp_of(model: ModelConfig) -> tuple[int, ...]:
    """Changes when one of its files on this machine is replaced."""
    paths = [model.model, *(adapter.model for adapter in model.adapters)]
    paths += [model.draft.model] if model.draft else []
    paths += [model.projector] if model.projector else []
    paths += filter(None, [model.chat_template, *(alias.chat_template for alias in model.aliases)])
    stamp: list[int] = []
    for path in paths:
        with suppress(OSError):
            stamp += os.stat(path).st_size, os.stat(path).st_mtime_ns
    return tuple(stamp)


def _routed(entry: Entry) -> RoutedModel:
    return RoutedModel(
        key=entry.key,
        name=entry.config.name,
        need=need_of(entry.placement),
        pinned=not entry.config.sleeps,
        retired=entry.stage == "retired",
        adapters=tuple(adapter.name for adapter in entry.config.adapters),
    )


def _pool_name(role: Role, model: str, pool: AnyPool, taken: set[str]) -> str:
    """Holds the reservation, so that a pool whose reservation changes is replaced as a whole.

    An update in place from one large replica to two small ones would never end: Serve keeps the
    old one until the first new one runs, and that waits for the old one's device.
    """
    label = re.sub(r"[^A-Za-z0-9.]+", "-", model)[:64]  # Serve puts it in file names
    amounts = (
        f"-{n:g}{unit}" for n, unit in ((pool.cpus, "cpu"), (pool.reserved_gpus, "gpu")) if n
    )
    stages = f"-{pool.stages}stages" if pool.stages > 1 else ""
    name = f"{'prefill' if pool.prefills_only else role}-{label}{''.join(amounts)}{stages}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
