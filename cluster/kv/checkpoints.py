"""Where memory without history takes checkpoints of a prompt: where a later one may leave it."""

from caravan.cluster.media import MediaSpans

_MESSAGE_GAP_TOKENS = 8  # control tokens this close together stand between the same two messages
_REPLY_HEADER_TOKENS = 24  # the most that a template adds after the last message
# A prompt's last tokens often change when more text follows them.
_END_MARGIN_TOKENS = 8


def choose_checkpoints(
    prompt: list[int],
    control_tokens: frozenset[int],
    cached: int,
    branch: int,
    gain_tokens: int,
    spans: MediaSpans,
) -> list[int]:
    """Positions past `cached`, each at least `gain_tokens` past the one before.

    Other conversations share the first message. An edit changes the last one, and the next turn
    may rewrite whatever follows it. `branch` is where this prompt leaves the others that we hold.
    Another question about a picture leaves it after the picture.
    """
    ends = _message_ends(prompt, control_tokens, cached)
    if not ends or ends[-1] < len(prompt) - _REPLY_HEADER_TOKENS:
        ends.append(len(prompt) - _END_MARGIN_TOKENS)
    first = [] if cached else [end for end in ends if end >= gain_tokens][:1]
    chosen = [cached]
    after_media = [span.end for span in spans.after(cached)[-1:]]
    for position in sorted(set(map(spans.completed, [*first, branch, *ends[-2:], *after_media]))):
        if position >= chosen[-1] + gain_tokens:
            chosen.append(position)
    return chosen[1:]


def _message_ends(prompt: list[int], control_tokens: frozenset[int], start: int) -> list[int]:
    found = [at for at, token in enumerate(prompt[start:], start) if token in control_tokens]
    pairs = zip(found, [-_MESSAGE_GAP_TOKENS, *found], strict=False)
    return [at for at, before in pairs if at - before >= _MESSAGE_GAP_TOKENS]
