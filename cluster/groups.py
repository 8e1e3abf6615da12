"""A request's sequences on their way to a target, with what they share written once."""

from collections import deque
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from caravan.cluster.messages import Sequence

T = TypeVar("T")

_RECENT_REQUESTS = 8


class GroupMember(Struct, array_like=True):
    """The fields in which the sequences of one request may differ."""

    id: str
    prompt: int  # an index in the group's
    seed: int
    max_tokens: int
    prompt_logprobs: bool
    weights: str
    output: list[int]
    attempt: int
    alone: bool


def settings_of(sequence: Sequence) -> Sequence:
    """All that it has in common with the rest of its request, however large."""
    return replace(sequence, id="", prompt=[], output=[])


class RequestGroup(Struct, array_like=True):
    """Some of a request's sequences, less their settings."""

    prompts: list[list[int]]
    members: list[GroupMember]

    @classmethod
    def of(cls, sequences: list[Sequence]) -> "RequestGroup":
        group = cls([], [])
        for s in sequences:
            if not group.prompts or s.prompt is not group.prompts[-1]:
                group.prompts.append(s.prompt)
            own = s.max_tokens, s.prompt_logprobs, s.weights, s.output, s.attempt, s.alone
            group.members.append(GroupMember(s.id, len(group.prompts) - 1, s.sampling.seed, *own))
        return group

    def sequences(self, settings: Sequence) -> list[Sequence]:
        """They share the objects of their prompt and their settings."""
        return [
            replace(
                settings,
                id=m.id,
                prompt=self.prompts[m.prompt],
                sampling=replace(settings.sampling, seed=m.seed),
                max_tokens=m.max_tokens,
                prompt_logprobs=m.prompt_logprobs,
                weights=m.weights,
                output=m.output,
                attempt=m.attempt,
                alone=m.alone,
            )
            for m in self.members
        ]


class SettingsCache(Generic[T]):
    """What a target has made of requests' settings: kept while in use, and for the latest few."""

    def __init__(self) -> None:
        self._by_request: WeakValueDictionary[str, T] = WeakValueDictionary()
        self._recent: deque[T] = deque(maxlen=_RECENT_REQUESTS)

    def get(self, request: str) -> T | None:
        return self._by_request.get(request)

    def put(self, request: str, value: T) -> None:
        self._by_request[request] = value
        self._recent.append(value)
