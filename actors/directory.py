"""Finding actors by name."""

import asyncio
from typing import Any

import ray

NAMESPACE = "caravan"


class MissingActorError(Exception):
    """Nobody has the name: its actor has died, or is yet to start."""


async def find(name: str) -> Any:
    try:
        return await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
    except ValueError:
        raise MissingActorError(name) from None


# Any of these means that a call did not get through, whatever became of the actor.
UNREACHABLE = (MissingActorError, ray.exceptions.RayError, TimeoutError)
