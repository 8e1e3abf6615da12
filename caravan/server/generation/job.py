"""The one internal request, whichever API asked for it."""

import hashlib
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from caravan.chat.request import PreparedChat
from caravan.cluster.media import Attachment
from caravan.cluster.messages import AdapterSet, Sequence
from caravan.cluster.sampling.settings import Sampling
from caravan.server.errors import ApiError, TooLongError
from caravan.server.generation.truncation import Truncation
from caravan.server.models import ServedModel


class Tenant(NamedTuple):
    """Whose request it is. A field is empty when there is nobody to be told apart from."""

    name: str = ""
    cache_salt: str = ""
    key: str = ""  # a hash of its API key, which is the same whatever other keys there are

    def salted(self, own_salt: str) -> str:
        """Every tenant's salt has one length, so no client's can spell another tenant's."""
        return self.cache_salt + own_salt


@dataclass(kw_only=True)
class Settings:
    """What every API can set, in the same words."""

    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    stops: list[str] = field(default_factory=list)
    stop_tokens: dict[int, str | None] = field(default_factory=dict)  # to the stop that it spells
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    cache_salt: str = ""
    adapters: AdapterSet = ()


@dataclass
class Job:
    """An embedding or reranking is a job that generates no tokens."""

    model: ServedModel
    settings: Settings
    prompts: list[list[int]]
    prompt_field: str  # what the caller's API calls the prompt
    max_tokens: int | None = None  # None or -1: up to the end of the context
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: bool = False
    reports_prefill: bool = False
    truncation: Truncation = field(default_factory=Truncation)
    grammar: str | None = None  # of a raw prompt; a chat brings its own
    attachments: Collection[Attachment] = ()  # likewise
    prediction: list[int] = field(default_factory=list)
    chat: PreparedChat | None = None  # reads reasoning and tool calls out of the reply
    # Makes a choice's cutoff. That is called with each new piece of text, and returns None to go
    # on, or how many characters of the piece to keep as the reply's end.
    new_cutoff: Callable[[], Callable[[str], int | None]] | None = None

    def sequences(self, context_tokens: int, tenant: Tenant) -> list[Sequence]:
        """One for each choice: the `n` of the first prompt, then those of the next."""
        settings, prefix = self.settings, secrets.token_hex(8)
        salt = tenant.salted(settings.cache_salt)
        return [
            Sequence(
                id=f"{prefix}-{index}-{choice}",
                prompt=prompt,
                max_tokens=self.room_after(prompt, context_tokens),
                sampling=structs.replace(settings.sampling, seed=_seed(settings.seed, choice)),
                ignore_eos=settings.ignore_eos,
                logprobs=self.logprobs,
                prompt_logprobs=self.prompt_logprobs and choice == 0,  # the rest borrow its
                reports_prefill=self.reports_prefill,
                vocabulary=self.model.vocabulary.fingerprint,
                grammar=self.chat.grammar if self.chat else self.grammar,
                prediction=self.prediction,
                priority=settings.priority,
                tenant=tenant.name,
                cache_salt=salt,
                adapters=settings.adapters,
            )
            for index, prompt in enumerate(self.prompts)
            for choice in range(self.n)
        ]

    def room_after(self, prompt: list[int], context_tokens: int) -> int:
        if not prompt:
            raise ApiError("must not be empty", self.prompt_field)
        room = context_tokens - len(prompt)
        if room < (0 if self.max_tokens == 0 else 1):
            raise TooLongError(len(prompt), context_tokens, self.prompt_field)
        room = min(room, self.model.max_tokens or room)
        return room if self.max_tokens in (None, -1) else min(room, self.max_tokens or 0)


def _seed(asked: int | None, choice: int) -> int:
    if asked is None or asked == -1:  # llama.cpp's "any"
        return secrets.randbits(64)
    seed = asked % 2**64
    if choice == 0:
        return seed
    # Not seed + choice, or requests with neighbouring seeds would share their choices.
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, choice), digest_size=8).digest())
