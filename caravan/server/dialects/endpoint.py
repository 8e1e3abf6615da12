"""What a dialect says of each of its routes that take a body."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self

from caravan.cluster.specs import Task
from caravan.server.dialects.body import B
from caravan.server.dialects.parts import FileFinder
from caravan.server.errors import Json
from caravan.server.generation.generation import Generation, RequestContext
from caravan.server.generation.job import Job
from caravan.server.generation.writers import Formatter
from caravan.server.models import ServedModel


async def _no_prelude(body: object, context: RequestContext) -> None:
    return None


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    path: str
    summary: str
    example: Json
    body: type[B]
    # Runs before the rest, and may call the cluster. It completes the body, or returns the reply.
    prelude: Callable[[B, RequestContext], Awaitable[Json | None]] = field(
        default=_no_prelude, kw_only=True
    )
    # For a route that takes images and sounds: reads the body's content, as planning will again.
    find_files: Callable[[B, FileFinder], object] | None = field(default=None, kw_only=True)

    def also_at(self, *paths: str) -> list[Self]:
        return [self, *(replace(self, path=path) for path in paths)]


@dataclass(frozen=True)
class JobEndpoint(Endpoint[B]):
    """Needs a target. `plan` takes the model's context length, and may block."""

    plan: Callable[[B, ServedModel, int], Job]
    formatter: Callable[[Generation, B], Formatter]
    task: Task | None = "generate"  # None takes any model, and leaves the check to `prelude`


@dataclass(frozen=True)
class LocalEndpoint(Endpoint[B]):
    """The ingress answers it alone."""

    answer: Callable[[B, ServedModel], Json]
    task: Task | None = None  # None takes any model


AnyEndpoint = JobEndpoint[Any] | LocalEndpoint[Any]

QUESTION = "What is a caravan?"
EXAMPLE_CHAT = {"messages": [{"role": "user", "content": QUESTION}]}
