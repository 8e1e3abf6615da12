"""llama-server's `samplers`: which stages run, and in what order."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict, replace

from caravan.cluster.sampling.sampler import is_greedy
from caravan.cluster.sampling.settings import DEFAULT_ORDER, LLAMA_ORDER, TUNABLES, Sampling

# These do nothing here. llama.vim always lists `infill`, and `adaptive_target` is refused.
_IDLE = ("infill", "adaptive_p")
_BY_LETTER = dict(zip("edskypmxtia", (*LLAMA_ORDER, *_IDLE), strict=True))
_BY_NAME = {stage.replace("_", ""): stage for stage in _BY_LETTER.values()} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}
_OFF: dict[str, Any] = asdict(Sampling())


def read_order(given: str | Iterable[str]) -> tuple[str, ...]:
    """From names, from one text of names between semicolons, or from a letter for each stage.

    A stage runs once, where it is first listed. An unknown one is a ValueError.
    """
    if isinstance(given, str):
        if set(given) <= _BY_LETTER.keys():
            given = [_BY_LETTER[letter] for letter in dict.fromkeys(given)]
        else:
            given = [name for name in re.split("[;,]", given) if name.strip()]
    stages = []
    for name in given:
        if _spelling(name) not in _BY_NAME:
            raise ValueError(f"{name[:40]!r} is not one of the samplers {', '.join(DEFAULT_ORDER)}")
        stages.append(_BY_NAME[_spelling(name)])
    return tuple(stage for stage in dict.fromkeys(stages) if stage not in _IDLE)


def _spelling(name: str) -> str:
    return re.sub("[-_]", "", name.strip().lower())


def completed(order: tuple[str, ...]) -> tuple[str, ...]:
    """With every stage that it lacks, each before the first that follows it in llama-server."""
    stages = list(order)
    for rank, stage in enumerate(LLAMA_ORDER):
        if stage not in stages:
            later = (place for place, other in enumerate(stages) if other in LLAMA_ORDER[rank:])
            stages.insert(next(later, len(stages)), stage)
    return tuple(stages)


def arranged(settings: Sampling, order: tuple[str, ...]) -> Sampling:
    """The settings with only those stages on, in that order.

    Where the default order gives the same tokens it is kept, because it has the quickest path.
    """
    switches = {name: tunable.stage for name, (_, tunable) in TUNABLES.items() if tunable.stage}
    off = {name: _OFF[name] for name, stage in switches.items() if stage not in order}
    if settings.top_n_sigma <= 0:
        off["top_n_sigma"] = _OFF["top_n_sigma"]
    settings = replace(settings, **off)
    on = {stage for name, stage in switches.items() if getattr(settings, name) != _OFF[name]}
    stages = tuple(stage for stage in order if stage in on)
    is_default = _equals_default(stages, settings)
    return replace(settings, samplers=DEFAULT_ORDER if is_default else stages)


def _equals_default(stages: tuple[str, ...], settings: Sampling) -> bool:
    ranks = [DEFAULT_ORDER.index(stage) for stage in stages]
    if is_greedy(settings) and not {"typ_p", "xtc"} & set(stages):
        # No other filter drops the best token, so only the penalties' places matter.
        ranks = [min(rank, DEFAULT_ORDER.index("temperature")) for rank in ranks]
    elif "temperature" in stages and not settings.dynatemp_range:
        # These two keep the same tokens at any temperature.
        place = stages.index("temperature")
        while place and stages[place - 1] in ("top_k", "top_n_sigma"):
            ranks[place - 1 : place + 1] = ranks[place], ranks[place - 1]
            place -= 1
    return ranks == sorted(ranks)
