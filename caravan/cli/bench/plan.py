"""What a run sends and expects, as plain data."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Conversation:
    """One request for each question, each carrying the questions and replies before it."""

    system: str
    questions: tuple[str, ...]
    max_tokens: int
    ignore_eos: bool = False
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class Interruption:
    """A conversation that arrives once the run has streamed so much text.

    Progress, unlike a time, lands it amid the streams on a machine of any speed.
    """

    after_characters: int
    conversation: Conversation


@dataclass(frozen=True)
class Workload:
    """`clients` take the conversations in a closed loop, unless `arrivals_per_s` opens it."""

    conversations: tuple[Conversation, ...]
    clients: int
    interruptions: tuple[Interruption, ...] = ()
    arrivals_per_s: float | None = None


@dataclass(frozen=True)
class Settings:
    """What all requests of a run have in common."""

    model: str | None = None  # by default, the first that the server lists
    temperature: float = 0.0
    seed: int = 0
    api_key: str | None = None
    timeout_s: float = 600.0
    chunks_are_tokens: bool = False  # for a server that streams no usage


@dataclass(frozen=True)
class Objective:
    """A request counts towards goodput when it is within both."""

    first_token_ms: float = 5000.0
    inter_token_ms: float = 250.0  # the request's mean
