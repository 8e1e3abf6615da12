"""llama-server's `samplers`: which stages of sampling apply, and in what order."""

from typing import Any

from msgspec import structs

from caravan.cluster.messages import Sampling
from caravan.server.errors import ApiError, unsupported

# Each stage's place in our order, and its settings. Temperature and top_k commute.
_STAGES = {
    "penalties": (0, ("presence_penalty", "frequency_penalty", "repeat_penalty")),
    "temperature": (1, ("temperature",)),
    "top_k": (1, ("top_k",)),
    "top_p": (2, ("top_p",)),
    "min_p": (3, ("min_p",)),
}
# The settings that would turn these on are refused. `infill` has none: llama.vim always sends it.
_IDLE = ("adaptive_p", "dry", "infill", "top_n_sigma", "typ_p", "typical_p", "xtc")
_OFF: dict[str, Any] = structs.asdict(Sampling())


def through_samplers(values: dict[str, Any], samplers: list[str]) -> dict[str, Any]:
    """The settings of the listed stages. An order that would change the answer is refused."""
    kept: dict[str, Any] = {"repeat_last_n": values.get("repeat_last_n", _OFF["repeat_last_n"])}
    places = []
    for name in samplers:
        if name in _IDLE:
            continue
        if name not in _STAGES:
            raise unsupported("samplers", f"the sampler {name!r}")
        place, settings = _STAGES[name]
        if active := {s: values[s] for s in settings if values.get(s, _OFF[s]) != _OFF[s]}:
            kept |= active
            places.append(place)
    if kept.get("temperature") == 0 or kept.get("top_k") == 1:  # no filter drops the best token
        places = [min(place, 1) for place in places]
    if places != sorted(places):
        raise ApiError(f"must be in the order {', '.join(_STAGES)}", "samplers")
    return kept
