"""What passes between a target and its drafter: one request and one reply a step."""

from msgspec import Struct

from caravan.cluster.sampling.settings import Sampling

# Up to this many unread tokens join the first draft decode. More get decodes of their own.
MAX_INLINE_CATCH_UP_TOKENS = 8

Guess = tuple[int, float]  # a token and the drafter's probability for it


class SequenceStart(Struct, array_like=True):
    """Sent once for a sequence, and again when the drafter has lost it."""

    sampling: Sampling
    salt: str
    prompt_tokens: int
    skipped_tokens: int = 0  # media cells, which the target counts when it draws its noise


class DraftItem(Struct, array_like=True):
    id: str
    start: int  # `tokens` replace whatever the drafter has from here on
    tokens: list[int]
    start_info: SequenceStart | None = None
    assumed_tokens: int = 0  # the last so many are guesses that the target is still verifying


class DraftRequest(Struct, array_like=True):
    target: str  # `DraftClient.send` fills in this and `finished`
    items: list[DraftItem]
    finished: list[str]
    # One for each token to draft: go on to it only if the mean chance of all before it is above.
    min_acceptance_by_depth: list[float]
    chances: list[float]  # measured acceptance, by equal bins of the drafter's probability
    prefill_tokens: int  # the most that the drafter may catch up on in this call
    runners_up: bool = False


class SequenceDraft(Struct, array_like=True):
    id: str
    guesses: list[Guess]
    runners_up: list[Guess] = []  # the second choice at each position, when asked for
    backlog_tokens: int = 0  # still to prefill before it can draft
    lost: bool = False
    refused: bool = False  # it has no room for this sequence

    @property
    def answered(self) -> bool:
        return not (self.backlog_tokens or self.lost)


class DraftReply(Struct, array_like=True):
    drafts: list[SequenceDraft]
    busy_ms: float
    step_ms: float  # to draft one token for one sequence
    token_ms: float  # for each further sequence, or each token of prefill
