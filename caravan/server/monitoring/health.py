"""How many replicas each model has, and how many it should have."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from caravan.cluster.status import ClusterStatus, Role

if TYPE_CHECKING:  # `caravan status` need not wait for pydantic
    from caravan.config.schema import Config

State = Literal["healthy", "asleep", "degraded", "down"]


class ReplicaCounts(Struct):
    ready: int
    wanted: int


class ModelHealth(Struct):
    state: State
    pools: dict[Role, ReplicaCounts]


def health_of(model: str, status: ClusterStatus, config: "Config | None") -> ModelHealth:
    roles: tuple[Role, ...] = ("target", "draft")
    ready = [r.role for r in status.replicas if r.model == model and r.state == "ready"]
    pools = {r: ReplicaCounts(ready.count(r), _wanted(model, r, status, config)) for r in roles}
    state: State = "healthy"
    if not pools["target"].ready:
        state = "down" if pools["target"].wanted or model in unstartable(status) else "asleep"
    elif any(pool.ready < pool.wanted for pool in pools.values()) or any(
        failure.model == model for failure in status.failures
    ):
        state = "degraded"
    return ModelHealth(state, pools)


def unstartable(status: ClusterStatus) -> set[str]:
    """The models that have no target because theirs fail to start, even those that may sleep."""
    ready = {target.model for target in status.ready_targets()}
    return {failure.model for failure in status.failures if failure.role == "target"} - ready


def _wanted(model: str, role: Role, status: ClusterStatus, config: "Config | None") -> int:
    """At least this many: a pool without a number follows the nodes."""
    scaled = [pool.wanted for pool in status.scaling if (pool.model, pool.role) == (model, role)]
    settings = next((m for m in config.models if m.name == model), None) if config else None
    if settings is None:
        return sum(scaled) if scaled else int(role == "target")
    pools = settings.target_pools() if role == "target" else [settings.draft]
    return sum(scaled) + sum(pool.most_replicas or 1 for pool in pools if pool and not pool.scaling)
