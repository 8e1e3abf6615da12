"""Actor classes that Ray stores once.

Ray gives a class a new id each time that it is made remote. The GCS, and every process that looks
one of its actors up, then keeps that copy for good: 0.5 MB in all, whenever a model wakes.
"""

from functools import cache
from typing import Any

import ray
from ray._raylet import PythonFunctionDescriptor  # type: ignore[attr-defined]
from ray.serve._private.deployment_info import DeploymentInfo

from caravan.deploy.ray_private.driver import changed, require

# They tell our pools from an application's other deployments, which may be a user's own.
POOL_PREFIXES = "target-", "prefill-", "draft-", "encoder-"


@cache
def remote_class(actor_class: type) -> Any:
    """As `ray.remote`, but with the same id in every process."""
    remote: Any = ray.remote(actor_class)
    metadata = remote.__ray_metadata__
    if (made := getattr(metadata, "actor_creation_function_descriptor", None)) is None:
        raise changed("actor_creation_function_descriptor")
    # During an update, another version of the class may have other methods.
    methods = " ".join(sorted(metadata.method_meta.methods))
    metadata.actor_creation_function_descriptor = PythonFunctionDescriptor(
        made.module_name, made.function_name, made.class_name, methods
    )
    return remote


def share_pool_classes() -> None:
    """In Serve's controller, which would make a class for each pool and each change of its size."""
    require("ray.serve._private.deployment_info.DeploymentInfo.actor_def")
    if not isinstance(usual := vars(DeploymentInfo)["actor_def"], _SharedClass):
        DeploymentInfo.actor_def = _SharedClass(usual)  # type: ignore[assignment,method-assign]


class _SharedClass:
    """Serve's classes differ only in their names. A pool's is named for its role alone."""

    def __init__(self, usual: property) -> None:
        self._usual = usual
        self._by_name: dict[str, Any] = {}

    def __get__(self, info: Any, _owner: type) -> Any:
        if info is None:
            return self
        application, _, pool = info.actor_name.rpartition(":")
        if not pool.startswith(POOL_PREFIXES):
            return self._usual.__get__(info)
        name = f"{application}:{pool.partition('-')[0]}-pool"
        if name not in self._by_name:
            stand_in = DeploymentInfo.__new__(DeploymentInfo)
            stand_in.actor_name, stand_in._cached_actor_def = name, None
            self._by_name[name] = self._usual.__get__(stand_in)
        return self._by_name[name]
