"""Operators count a model's prefill replicas apart from the targets that take its requests."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # `caravan --help` need not wait for msgspec
    from caravan.cluster.status import PoolStatus, ReplicaStatus, StartFailure

ShownRole = Literal["target", "prefill", "draft", "encoder"]


def shown_role(subject: "ReplicaStatus | PoolStatus | StartFailure") -> ShownRole:
    return "prefill" if subject.prefills_only else subject.role
