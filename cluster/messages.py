"""What passes between an ingress and a target."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct, field

from caravan.cluster.media import MediaChunk
from caravan.cluster.sampling.settings import Sampling

FinishReason = Literal["stop", "length", "error", "moved"]
# A level of priority is worth this much waiting, so that the lowest still gets its turn.
PRIORITY_STEP_MS = 30_000.0
# Ends a cache salt that no later request will have, so that nothing is stored on disk under it.
ONE_OFF = "|one-off"


class ScaledAdapter(NamedTuple):
    fingerprint: str  # of a LoRA adapter's contents
    scale: float


AdapterSet = tuple[ScaledAdapter, ...]  # as `adapter_set` makes it; empty for the model alone


def adapter_set(adapters: Iterable[tuple[str, float]]) -> AdapterSet:
    """One spelling for all that change the weights alike: sorted, each once, and none at zero."""
    scales: dict[str, float] = {}
    for fingerprint, scale in adapters:
        scales[fingerprint] = scales.get(fingerprint, 0.0) + scale
    return tuple(ScaledAdapter(*pair) for pair in sorted(scales.items()) if pair[1])


def adapter_key(adapters: AdapterSet) -> str:
    return "+".join(f"{fingerprint}*{scale!r}" for fingerprint, scale in adapters)


class Sequence(Struct, omit_defaults=True):
    """One choice of one request. Any target can continue it from this data alone.

    For an embedding or reranking model only `id`, `prompt`, `priority` and `tenant` matter.
    """

    id: str
    prompt: list[int]
    max_tokens: int = 0  # counts `output`; zero only reads the prompt
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: bool = False
    reports_prefill: bool = False  # an event comes before each chunk of the prompt
    grammar: str | None = None  # in llguidance's serialised form
    prediction: list[int] = []  # text that the reply is expected to repeat
    priority: int = 0  # lower goes first
    tenant: str = ""  # tenants take turns in the router's queue
    cache_salt: str = ""  # sequences share cache and drafts only under one salt
    adapters: AdapterSet = ()
    media: list[MediaChunk] = []  # those of all the request's prompts
    vocabulary: str = ""  # the fingerprint of the one that made the prompt, if it is known
    weights: str = ""  # the fingerprint of those that began the reply, which must also end it
    output: list[int] = []
    attempt: int = 0
    alone: bool = False  # suspected of crashing targets, so it gets no batch-mates

    @property
    def cache_key(self) -> str:
        """Sequences share KV only under one key, which is the same in every run of the server.

        No two pairs of adapters and salt have one key: a client chooses the salt, so one that
        begins with "|" is wrapped too. The ingress has put the API key's mark in the salt. Weights
        are not in the key, because every saved state carries its backend's fingerprint.
        """
        if self.adapters or self.cache_salt.startswith("|"):
            return f"|{adapter_key(self.adapters)}|{self.cache_salt}"
        return self.cache_salt

    @property
    def shared_priority(self) -> int:
        """Its priority on a target, where a tenant may go after others but not ahead of them."""
        return max(self.priority, 0) if self.tenant else self.priority


class Origin(IntEnum):
    """Who first proposed a token. The target's own sample confirms every draft."""

    TARGET = 0
    DRAFT = 1
    LOOKUP = 2
    GRAMMAR = 3


GUESSED = frozenset({Origin.DRAFT, Origin.LOOKUP})


class Logprob(Struct, array_like=True, gc=False):
    """From the model's raw logits, before bias, penalties, grammar, temperature and filters."""

    value: float
    top: list[tuple[int, float]]


class Prefilled(NamedTuple):
    """How far a prompt has been read."""

    cached_tokens: int
    read_tokens: int  # the cached ones too


class Progress(Struct, omit_defaults=True):
    """What a step added to a sequence.

    An end token is the last of `tokens` when it causes a "stop". "moved" asks the gateway to
    continue the sequence on another target, and never gets past it.
    """

    id: str
    attempt: int = 0
    position: int = 0  # index of tokens[0] in the output
    tokens: list[int] = []
    origins: list[Origin] = []  # one for each token
    logprobs: list[Logprob] = []  # one for each token, when asked for
    rejected_tokens: int = 0  # drafted in this step and not kept
    finish: FinishReason | None = None
    error: str = ""
    bad_request: bool = False  # the error lies in the request's own settings
    embedding: bytes = b""  # float32, not normalised; a reranker's score is a vector of one
    prefilled: Prefilled | None = None  # such an event says nothing else
    wants_media: list[str] = []  # nor does this: the sequence waits for these chunks' embeddings
    # The rest come once, with a sequence's first event.
    cached_tokens: int | None = None
    prompt_logprobs: list[Logprob] = []  # for prompt[1:]
    queue_ms: float = 0.0
    weights: str = ""
