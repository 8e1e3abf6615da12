"""Divides GPUs among the pools that do not say how much of one they want."""

import math
from dataclasses import dataclass

from caravan.config.pools import PoolSettings

Counted = list[tuple[PoolSettings, int]]  # pools, each with its number of replicas

# Helpers are drafts and encoders. All of them together fit beside any one target, so no order of
# packing can strand a replica.
_HELPERS_SHARE = 0.2
_LEAST_ROOM = 0.1
_SMALLEST_SHARE = 0.0001
ALONE_ON_A_CARD = 0.5 + _SMALLEST_SHARE


@dataclass(frozen=True)
class Shares:
    target: float = 0.0
    helper: float = 0.0
    targets_per_gpu: int = 1


def share_out(gpus: int, targets: Counted, helpers: Counted) -> Shares:
    open_targets, open_helpers = (
        sum(n for pool, n in pools if pool.gpus is None) for pools in (targets, helpers)
    )
    taken, beside = _reserved(targets), _reserved(helpers)
    if beside > 0.5:  # too much to leave free on every card
        taken, beside = taken + beside, 0.0
    cards, room = gpus - math.ceil(taken), 1 - beside
    if cards <= 0:  # what a fraction leaves of its card
        largest = max(((pool.gpus or 0) % 1 for pool, _ in targets + helpers), default=0)
        cards, room = 1, min(gpus - taken - beside, 1 - largest)
    if room < _LEAST_ROOM - 1e-6:
        return Shares()
    for_helpers = _HELPERS_SHARE * room if open_targets else min(_HELPERS_SHARE, room)
    for_helpers = for_helpers if open_helpers else 0.0
    per_gpu = max(1, math.ceil(open_targets / cards))
    target, helper = (room - for_helpers) / per_gpu, for_helpers / max(1, open_helpers)
    return Shares(rounded_down(target), rounded_down(helper), per_gpu)


def spoken_for(counted_targets: Counted, helpers: Counted) -> int:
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
