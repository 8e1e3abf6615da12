"""A sequence while a target has it."""

from msgspec.structs import replace

from caravan.cluster.backend import Grammar, Limits
from caravan.cluster.kv.cache import Slot
from caravan.cluster.kv.prefixes import Prefix
from caravan.cluster.kv.ram_tier import SavedState
from caravan.cluster.media import NO_SPANS, ChunkEmbedding, MediaSpans
from caravan.cluster.messages import (
    PRIORITY_STEP_MS,
    FinishReason,
    Logprob,
    Origin,
    Progress,
    Sequence,
)
from caravan.cluster.sampling.history import TokenMirror
from caravan.cluster.sampling.sampler import NOT_FINITE, only_filters


class SequenceState(Prefix):
    """The scheduler knows one thing about it: `pending`, tokens known minus tokens cached."""

    def __init__(
        self,
        request: Sequence,
        limits: Limits,
        arrived_ms: float,
        grammar: Grammar | None = None,
        offered: SavedState | None = None,
    ) -> None:
        super().__init__(request.cache_key, request.prompt + request.output)
        self.request = request
        self.grammar = grammar  # already advanced over `request.output`
        self.offered = offered  # KV from another replica
        self.sampling = request.sampling
        if request.ignore_eos and grammar is None:
            bias = request.sampling.logit_bias.banning(limits.end_tokens)
            self.sampling = replace(request.sampling, logit_bias=bias)
        if self.sampling.min_tokens:
            ends = (*self.sampling.end_tokens, *limits.end_tokens)
            self.sampling = replace(self.sampling, end_tokens=ends)
        self.only_filters = only_filters(self.sampling)
        self.mirror = TokenMirror()
        self.prompt_tokens = len(request.prompt)
        self.max_length = min(self.prompt_tokens + request.max_tokens, limits.ctx_size)
        self.arrived_ms = arrived_ms
        self.rank = arrived_ms + request.shared_priority * PRIORITY_STEP_MS
        self.alone = request.alone
        self._weights = limits.weights

        self.spans = MediaSpans(request.prompt, request.media) if request.media else NO_SPANS
        self.embeddings: dict[str, ChunkEmbedding] = {}  # by chunk, until its prompt has been read

        self.slot: Slot | None = None
        self.generating = False  # its prompt has been prefilled
        # In a hand-over, the engine reads this many tokens at most: none on the side that receives.
        self.reads_up_to: int | None = None
        self.leader: SequenceState | None = None  # prefills our first `fork_at` tokens
        self.fork_at = 0
        self.finish: FinishReason | None = None
        self.error = ""
        self.bad_request = False

        # Gathered for the next event.
        self.cached_tokens: int | None = None
        self.queue_ms = 0.0
        self.prompt_logprobs: list[Logprob] = []
        self.origins: list[Origin] = []
        self.logprobs: list[Logprob] = []
        self.rejected_tokens = 0
        self._first_event = True

    @property
    def cached(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - (len(self.slot.tokens) if self.slot else 0)

    @property
    def is_paused(self) -> bool:
        return self.reads_up_to is not None and self.cached >= self.reads_up_to

    @property
    def is_receiving(self) -> bool:
        return self.reads_up_to == 0

    @property
    def room(self) -> int:
        """Tokens that it may still gain."""
        return self.max_length - len(self.tokens)

    @property
    def scoring_prompt(self) -> bool:
        """Whether logprobs of prompt tokens are still to be computed."""
        return self.request.prompt_logprobs and self._first_event and not self.request.output

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from a cache: not those whose logits are needed."""
        return len(self.prompt_logprobs) if self.scoring_prompt else len(self.tokens) - 1

    def missing_chunks(self, n_cached: int) -> set[str]:
        """The media chunks after `n_cached` tokens whose embeddings it lacks."""
        return {span.chunk.id for span in self.spans.after(n_cached)} - self.embeddings.keys()

    def fail(self, cause: str) -> None:
        """Broken logits are the model's fault. All else comes of its own settings or grammar."""
        self.finish, self.error, self.bad_request = "error", cause, cause != NOT_FINITE

    def take_progress(self) -> Progress:
        """Everything since the last event."""
        start = len(self.tokens) - len(self.origins)
        event = Progress(
            id=self.request.id,
            attempt=self.request.attempt,
            position=start - self.prompt_tokens,
            tokens=self.tokens[start:],
            origins=self.origins,
            logprobs=self.logprobs,
            rejected_tokens=self.rejected_tokens,
            finish=self.finish,
            error=self.error,
            bad_request=self.bad_request,
        )
        if self._first_event:
            event.cached_tokens = self.cached_tokens or 0
            event.prompt_logprobs = self.prompt_logprobs
            event.queue_ms, event.weights = self.queue_ms, self._weights
            self._first_event = self.alone = False
        self.origins, self.logprobs, self.rejected_tokens = [], [], 0
        return event
