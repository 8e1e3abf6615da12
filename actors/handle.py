"""Typed calls to actors, and finding actors by name."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Any, P], Awaitable[R]]  # of an actor's class

NAMESPACE = "caravan"


class MissingActorError(Exception):
    """Nobody has the name: its actor has died, or is yet to start."""


# Any of these means that a call did not get through, whatever became of the actor.
UNREACHABLE = (MissingActorError, ray.exceptions.RayError, TimeoutError)


class Handle:
    """`handle.call(TargetActor.cancel, keys)` is checked against that method's signature."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def call(self, method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> "ray.ObjectRef[R]":
        """The call is sent at once, whether or not its result is awaited."""
        return getattr(self.actor, method.__name__).remote(*args, **kwargs)  # type: ignore[no-any-return]

    async def stream(
        self,
        method: Callable[Concatenate[Any, P], AsyncIterator[R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> AsyncIterator[R]:
        async for reference in getattr(self.actor, method.__name__).remote(*args, **kwargs):
            yield await reference


async def find(name: str) -> Handle:
    try:
        return Handle(await asyncio.to_thread(ray.get_actor, name, NAMESPACE))
    except ValueError:
        raise MissingActorError(name) from None


class OwnedActor(ABC):
    """What the Serve replica that owns an actor calls on it."""

    @abstractmethod
    async def ready(self) -> None: ...

    @abstractmethod
    async def check(self) -> None:
        """Raises if the actor should be replaced."""

    @abstractmethod
    async def drain(self, timeout_s: float) -> None: ...

    async def pid(self) -> int:
        return os.getpid()

    async def outlive(self) -> None:
        """Never returns, so the call ends exactly when the actor does."""
        await asyncio.Event().wait()
