"""A model that takes images or sounds is ready only when an encoder is."""

from collections.abc import Iterable

from caravan.cluster.status import ClusterStatus
from caravan.deploy.registry.entries import Entry
from caravan.errors import UserError


def has_its_encoders(entries: Iterable[Entry], status: ClusterStatus) -> bool:
    """Whether each pool that should have a replica has one. Raises if one cannot start."""
    ready = {replica.pool for replica in status.replicas if replica.state == "ready"}
    unwanted = {pool.name for pool in status.scaling if not pool.wanted}
    pools = {name for entry in entries for name, role, _ in entry.pools if role == "encoder"}
    missing = pools - ready - unwanted
    for failure in status.failures:
        if failure.pool in missing:
            raise UserError(failure.cause)
    return not missing
