"""Divides GPUs among the pools that do not say how much of one they want."""

import math
from dataclasses import dataclass

from caravan.config.pools import EncoderConfig, PoolSettings

Counted = list[tuple[PoolSettings, int]]  # pools, each with its number of replicas

# Helpers are drafts and encoders. All of them together fit beside any one target, so no order of
# packing can strand a replica.
_HELPERS_SHARE = 0.2  # for each of the two kinds
_LEAST_ROOM = 0.1
_SMALLEST_SHARE = 0.0001
ALONE_ON_A_CARD = 0.5 + _SMALLEST_SHARE


@dataclass(frozen=True)
class Shares:
    target: float = 0.0
    draft: float = 0.0
    encoder: float = 0.0
    targets_per_gpu: int = 1

    def of_helper(self, pool: PoolSettings) -> float:
        return self.encoder if isinstance(pool, EncoderConfig) else self.draft


def share_out(gpus: int, targets: Counted, helpers: Counted) -> Shares:
    open_targets, open_helpers = (
        sum(n for pool, n in pools if pool.gpus is None) for pools in (targets, helpers)
    )
    open_encoders = sum(n for p, n in helpers if p.gpus is None and isinstance(p, EncoderConfig))
    open_drafts = open_helpers - open_encoders
    taken, beside = _reserved(targets), _reserved(helpers)
    if beside > 0.5:  # too much to leave free on every card
        taken, beside = taken + beside, 0.0
    cards, room = gpus - math.ceil(taken), 1 - beside
    if cards <= 0:  # what a fraction leaves of its card
        largest = max(((pool.gpus or 0) % 1 for pool, _ in targets + helpers), default=0)
        cards, room = 1, min(gpus - taken - beside, 1 - largest)
    if room < _LEAST_ROOM - 1e-6:
        return Shares()
    part = _HELPERS_SHARE * (room if open_targets else 1)
    for_drafts = min(part, room) if open_drafts else 0.0
    for_encoders = min(part, room - for_drafts) if open_encoders else 0.0
    per_gpu = max(1, math.ceil(open_targets / cards))
    return Shares(
        target=rounded_down((room - for_drafts - for_encoders) / per_gpu),
        draft=rounded_down(for_drafts / max(1, open_drafts)),
        encoder=rounded_down(for_encoders / max(1, open_encoders)),
        targets_per_gpu=per_gpu,
    )


def gpus_kept_back(counted_targets: Counted, helpers: Counted) -> int:
    """The GPUs that pools with a number of replicas keep from those that take one each."""
    wanted = sum(n * (1 if pool.gpus is None else pool.gpus) for pool, n in counted_targets)
    return math.ceil(round(wanted + (_reserved(helpers) if _reserved(helpers) > 0.5 else 0), 4))


def spreading_share(shares: list[float], helpers: float, gpus: int) -> float:
    """What each fraction should reserve, so that no card gets more than its part of them.

    Zero if they fill their cards anyway, or if the helpers might then find no room.
    """
    fractions = [share for share in shares if 0 < share < 1]
    cards = gpus - round(sum(share for share in shares if share >= 1))
    if len(fractions) < 2 or cards < 2:
        return 0.0
    per_card = math.ceil(len(fractions) / cards)
    share = max(*fractions, round(rounded_down(1 / (per_card + 1)) + _SMALLEST_SHARE, 4))
    return share if share > min(fractions) and per_card * share + helpers <= 1 + 1e-6 else 0.0


def fit(shares: list[float], gpus: int) -> bool:
    """Packs the largest share first, onto the first card that has room."""
    room = [1.0] * gpus
    for share in sorted(shares, reverse=True):
        for _ in range(math.ceil(share)):
            card = next((i for i, left in enumerate(room) if left >= min(share, 1) - 1e-6), None)
            if card is None:
                return False
            room[card] -= min(share, 1)
    return True


def rounded_down(share: float) -> float:
    """Ray counts resources in ten-thousandths."""
    return math.floor(share * 10_000 + 1e-6) / 10_000


def _reserved(pools: Counted) -> float:
    return round(sum((pool.gpus or 0) * n for pool, n in pools), 4)
