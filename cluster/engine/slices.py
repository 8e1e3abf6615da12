"""Which LoRA adapters the backend has active. A decode has one set, so the sets take turns."""

from caravan.cluster.backend import Backend, Clock
from caravan.cluster.costs import CostCurve
from caravan.cluster.messages import AdapterSet
from caravan.cluster.sequence import SequenceState

# A slice lasts this many times as long as a switch takes, so switching costs about 6% of the time.
_SLICE_TO_SWITCH_RATIO = 16.0
_LONGEST_SLICE_MS = 2000.0
# The first step of a slice measures the switch, so the cost curve learns only from later ones.
_FEWEST_SLICE_STEPS = 2


class AdapterSlices:
    """The sets of the running sequences wait in one line, so each runs once in every round."""

    def __init__(
        self, backend: Backend, costs: CostCurve, inter_token_ms: float | None, clock_ms: Clock
    ) -> None:
        self._backend = backend
        self._costs = costs
        self._inter_token_ms = inter_token_ms
        self._clock_ms = clock_ms
        self.active: AdapterSet = ()
        self.switches = 0
        self._line: list[AdapterSet] = []
        self._started_ms = clock_ms()
        self._steps = 0

    def choose(self, running: list[SequenceState]) -> list[SequenceState]:
        """Those that run in this step. The backend has their adapters when this returns."""
        if not self._backend.limits.adapters or not running:
            return running
        by_set: dict[AdapterSet, list[SequenceState]] = {}
        for sequence in running:
            if not sequence.is_paused:
                by_set.setdefault(sequence.request.adapters, []).append(sequence)
        if not by_set:
            return []
        in_order = dict.fromkeys([*self._line, *by_set])
        self._line = [one for one in in_order if one in by_set and one != self.active]
        if self._line and (self.active not in by_set or self._slice_is_over()):
            self._line.append(self.active)
            self._switch(self._line.pop(0))
        self._steps += 1
        return by_set[self.active]

    def describe(self) -> str:
        """The active set in words, such as "sql + terse*0.5"."""
        names = self._backend.limits.adapters
        return " + ".join(
            names[fingerprint] + ("" if scale == 1 else f"*{scale:g}")
            for fingerprint, scale in self.active
        )

    def _slice_is_over(self) -> bool:
        switch_ms = self._costs.switch_ms
        slice_ms = min(_SLICE_TO_SWITCH_RATIO * switch_ms, _LONGEST_SLICE_MS)
        if self._inter_token_ms:
            # A stream pauses for every other set's slice, and for the switch back to its own.
            slice_ms = min(slice_ms, (self._inter_token_ms - switch_ms) / len(self._line))
        # A slice includes its switch, and at least as much time again for work.
        is_long_enough = self._clock_ms() - self._started_ms >= max(slice_ms, 2 * switch_ms)
        return is_long_enough and self._steps >= _FEWEST_SLICE_STEPS

    def _switch(self, adapters: AdapterSet) -> None:
        self._started_ms, self._steps = self._clock_ms(), 0
        self._backend.use_adapters(adapters)
        self._costs.begin_switch(self._clock_ms() - self._started_ms)
        self.active = adapters
        self.switches += 1
