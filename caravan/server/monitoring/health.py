"""How many replicas each model has, and how many it should have."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from caravan.cluster.monitoring.roles import ShownRole, shown_role
from caravan.cluster.status import ClusterStatus

if TYPE_CHECKING:  # `caravan status` need not wait for pydantic
    from caravan.config.schema import Config, ModelConfig

State = Literal["healthy", "asleep", "degraded", "down"]


class ReplicaCounts(Struct):
    ready: int
    wanted: int


class ModelHealth(Struct):
    state: State
    pools: dict[ShownRole, ReplicaCounts]


def health_of(
    model: str, status: ClusterStatus, config: "Config | None", *, has_projector: bool = False
) -> ModelHealth:
    """Only a model with encoders or prefill replicas has their pool. It answers without them."""
    roles: tuple[ShownRole, ...] = ("target", "draft")
    ready = [shown_role(r) for r in status.replicas if r.model == model and r.state == "ready"]
    pools = {r: ReplicaCounts(ready.count(r), _wanted(model, r, status, config)) for r in roles}
    prefill = ReplicaCounts(ready.count("prefill"), _wanted(model, "prefill", status, config))
    if prefill.ready or prefill.wanted or _scaled(model, "prefill", status):
        pools["prefill"] = prefill
    encoders = ReplicaCounts(
        ready.count("encoder"), _wanted_encoders(model, status, config, has_projector)
    )
    if has_projector or encoders.ready or encoders.wanted:
        pools["encoder"] = encoders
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
    return {failure.model for failure in status.failures if shown_role(failure) == "target"} - ready


def _wanted(model: str, role: ShownRole, status: ClusterStatus, config: "Config | None") -> int:
    """At least this many: a pool without a number follows the nodes."""
    scaled, settings = _scaled(model, role, status), _settings(model, config)
    if settings is None:
        return sum(scaled) if scaled else int(role == "target")
    targets = [p for p in settings.target_pools() if p.prefills_only == (role == "prefill")]
    pools = [settings.draft] if role == "draft" else targets
    return sum(scaled) + sum(pool.most_replicas or 1 for pool in pools if pool and not pool.scaling)


def _wanted_encoders(
    model: str, status: ClusterStatus, config: "Config | None", has_projector: bool
) -> int:
    """The config alone does not tell, since `mmproj: auto` may have found no projector."""
    scaled, settings = _scaled(model, "encoder", status), _settings(model, config)
    pool = settings.encoder if settings else None
    if scaled or not has_projector or (pool and pool.scaling):
        return sum(scaled)
    return (pool.most_replicas if pool else None) or 1


def _scaled(model: str, role: ShownRole, status: ClusterStatus) -> list[int]:
    return [p.wanted for p in status.scaling if (p.model, shown_role(p)) == (model, role)]


def _settings(model: str, config: "Config | None") -> "ModelConfig | None":
    return next((m for m in config.models if m.name == model), None) if config else None
