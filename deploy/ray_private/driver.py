"""What a driver of Ray and a client of Serve needs, and their public API does not give."""

import asyncio
import contextlib
import json
import logging
import pkgutil
import time
from typing import Any
from unittest.mock import patch

import ray
import ray._private.state
from ray import serve
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray.exceptions import RayError
from ray.experimental import internal_kv
from ray.serve._private.common import REPLICA_ID_FULL_ID_STR_PREFIX
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from caravan.deploy.logs import silence_ray
from caravan.errors import UserError

HEAD_RESOURCE = HEAD_NODE_RESOURCE_NAME  # only the head offers it

_DRAIN_POLL_S = 0.2


def require(*names: str) -> None:
    """Replacing a name that Ray has dropped would do nothing, and nobody would know."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise changed(name) from None


def changed(what: str) -> UserError:
    return UserError(f"Ray {ray.__version__} has no {what}: install the version that Caravan pins")


def patched(name: str, replacement: object) -> Any:
    require(name)
    return patch(name, replacement)


def connect(address: str) -> None:
    silence_ray()
    with (
        # That listener prints a paragraph for each dead worker, where a replica logs a line.
        patched("ray._private.worker.listen_error_messages", lambda *_: None),
        patched("ray._private.utils.set_sigterm_handler", lambda _: None),
    ):
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)


def serve_is_running() -> bool:
    return _get_global_client(raise_if_no_controller_running=False) is not None


def remove(application: str, *, stop_serve: bool, wait: bool) -> None:
    """Deletes an application. Without `wait`, Serve finishes that after this process has ended."""
    with contextlib.suppress(RayError, RayServeException, TimeoutError):
        if not (stop_serve and serve.status().applications.keys() <= {application}):
            serve.delete(application, _blocking=wait)
        elif wait:
            serve.shutdown()  # type: ignore[no-untyped-call]
        else:
            ray.get(controller_handle().graceful_shutdown.remote(False))


def is_deployed(application: str) -> bool:
    """`serve.status` says the same, for a hundred times the work."""
    client = _get_global_client()
    assert client is not None
    overview = client.get_serve_status(application)
    if overview.app_status.status == "DEPLOY_FAILED":
        messages = [d.message for d in overview.deployment_statuses if d.message.strip()]
        cause = [*messages, overview.app_status.message][0].strip().rpartition("\n")[2]
        _, ours, explained = cause.partition(f"{UserError.__name__}: ")
        raise UserError(explained if ours else f"the cluster cannot start: {cause}")
    return bool(overview.app_status.status == "RUNNING")


def drain_ingress(application: str, timeout_s: float) -> None:
    """Has each ingress finish its requests, and take no more.

    It uses no Serve handle, whose thread cannot be stopped. A call from that thread after Ray has
    shut down would end this process at once, with the clean-up half done.
    """

    def close(_: object) -> bool:
        ingress: Any = serve.get_replica_context().servable_object
        return ingress is None or bool(ingress.close())

    deadline_s = time.monotonic() + timeout_s
    with contextlib.suppress(RayError, TimeoutError):  # Ray itself has gone
        for named in _ingresses(application):
            with contextlib.suppress(RayError, ValueError):  # it has gone, or hangs
                call: Any = ray.get_actor(**named).__ray_call__
                while (left_s := deadline_s - time.monotonic()) > 0:
                    if ray.get(call.remote(close), timeout=left_s):
                        break
                    time.sleep(_DRAIN_POLL_S)


def end_hung_ingresses(timeout_s: float) -> bool:
    """From an ingress: ends the others of its application that do not answer. True if any."""

    def probe(_: object) -> None:
        ingress: Any = serve.get_replica_context().servable_object
        if ingress is not None:
            ingress.wait_for_loop()

    context, ended = serve.get_replica_context(), False
    for named in _ingresses(context.app_name):
        if not named["name"].endswith(context.replica_id.unique_id):
            with contextlib.suppress(RayError, ValueError):  # it has gone
                actor: Any = ray.get_actor(**named)
                if not ray.wait([actor.__ray_call__.remote(probe)], timeout=timeout_s)[0]:
                    ray.kill(actor)
                    ended = True
    return ended


def _ingresses(application: str) -> list[Any]:
    prefix = f"{REPLICA_ID_FULL_ID_STR_PREFIX}{application}#ingress#"
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return [actor for actor in actors if actor["name"].startswith(prefix)]


async def controller_pid() -> int:
    """It answers on the event loop that does all of the controller's work."""
    return int(await (await asyncio.to_thread(controller_handle)).get_pid.remote())


def restart_controller() -> None:
    """The next one recovers from the last checkpoint, and leaves running replicas alone."""
    ray.kill(controller_handle(), no_restart=False)


def controller_handle() -> Any:
    return ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def kv_get(key: list[Any]) -> Any:
    return json.loads(internal_kv._internal_kv_get(json.dumps(key), namespace="caravan") or "null")


def kv_put(key: list[Any], value: object) -> None:
    internal_kv._internal_kv_put(json.dumps(key), json.dumps(value), namespace="caravan")


def kv_setdefault(key: list[Any], value: object) -> Any:
    """Stores a value unless the key has one. Callers that race all get the first one's."""
    arguments = json.dumps(key), json.dumps(value)
    internal_kv._internal_kv_put(*arguments, overwrite=False, namespace="caravan")
    return kv_get(key)
