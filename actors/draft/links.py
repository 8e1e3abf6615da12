"""A target's ways to a drafter: a draft actor, or a user's DraftModel on a thread."""

import logging
import pkgutil
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import ray
from msgspec import msgpack

from caravan.actors import local_socket
from caravan.actors.draft.actor import DraftActor
from caravan.actors.handle import Handle
from caravan.actors.worker import clock_ms
from caravan.cluster.speculation.client import DrafterError, PendingReply
from caravan.cluster.speculation.messages import DraftReply, DraftRequest
from caravan.cluster.speculation.plugin import DraftModel, PluginDrafter

logger = logging.getLogger(__name__)

_decode = msgpack.Decoder(DraftReply).decode


class ActorLink:
    def __init__(self, actor: Handle, local_address: str | None, shares_device: bool) -> None:
        self._actor = actor
        self._connection = local_socket.connect(local_address)
        self.shares_device = shares_device

    def send(self, request: DraftRequest) -> PendingReply:
        """The call before must have been answered, or have failed."""
        payload = msgpack.encode(request)
        if self._connection and len(payload) <= local_socket.MAX_BLOCKING_REQUEST_BYTES:
            try:
                return partial(_local_result, local_socket.BlockingCall(self._connection, payload))
            except OSError:
                self._connection = None
        reference = self._actor.call(DraftActor.draft, payload)

        def result(timeout_ms: float) -> DraftReply | None:
            try:
                return _decode(ray.get(reference, timeout=timeout_ms / 1000))
            except ray.exceptions.GetTimeoutError:
                return None
            except ray.exceptions.RayError as error:
                raise DrafterError from error

        return result


def _local_result(call: local_socket.BlockingCall, timeout_ms: float) -> DraftReply | None:
    try:
        payload = call.result(timeout_ms / 1000)
    except (EOFError, ConnectionError) as error:
        raise DrafterError from error
    return None if payload is None else _decode(payload)


class PluginLink:
    shares_device = True

    def __init__(self, model: DraftModel) -> None:
        self._drafter = PluginDrafter(model, clock_ms)
        self._thread = ThreadPoolExecutor(1, "drafter")
        self._warned = False

    def send(self, request: DraftRequest) -> PendingReply:
        future = self._thread.submit(self._drafter.draft, request)

        def result(timeout_ms: float) -> DraftReply | None:
            if not wait([future], timeout_ms / 1000).done:
                return None
            if (error := future.exception()) is None:
                return future.result()
            if not self._warned:
                self._warned = True
                # Its text may quote tokens.
                logger.warning("the drafter raised %s", type(error).__name__)
            raise DrafterError from error

        return result


def load_drafter(path: str) -> DraftModel:
    """`path` is "module:name", of a DraftModel or of something that returns one when called."""
    try:
        found = pkgutil.resolve_name(path)
        if isinstance(found, type) or not hasattr(found, "draft_tokens"):
            found = found()
    except Exception as error:
        raise ValueError(f"cannot load the drafter {path}: {error}") from error
    if not hasattr(found, "draft_tokens"):
        raise ValueError(f"the drafter {path} has no draft_tokens method")
    model: DraftModel = found
    return model
