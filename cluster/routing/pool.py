"""One model's targets: what each holds, how busy it is, and which would serve a request soonest."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.backend import Floats
from caravan.cluster.kv.prefixes import BLOCK_TOKENS, resume_mark
from caravan.cluster.messages import AdapterSet, adapter_key
from caravan.cluster.routing.messages import Assignment, Policy, Report, RouteRequest
from caravan.cluster.status import ReplicaStatus

_RESERVE_MS = 10_000.0  # an ingress that died with an assignment never delivers it
MOVE_BYTES_PER_MS = 200_000.0  # save, object store, network and restore together
MOVE_OVERHEAD_MS = 20.0

# Rows of the table, which has a column for each target. Reservations add to the first three.
SEQUENCES, CELLS, PREFILL, PARALLEL, TOTAL, CACHED = range(6)
CTX, STEP_MS, TOKEN_MS, FINGERPRINT, WEIGHTS, READY = range(6, 12)


class InPlaceRead(NamedTuple):
    """How the target that is to get a request would read its prompt."""

    report: Report
    cached_tokens: float  # those of a donor too
    queued_tokens: float
    sequences: float  # which would have to wait meanwhile


ChoosePrefiller = Callable[[RouteRequest, InPlaceRead, float], str | None]


class _Reservation(NamedTuple):
    target: "_Target"
    load: tuple[int, int, int]
    hashes: list[int]
    expires_ms: float
    adapter_key: str
    incoming_tokens: int


class _Target:
    def __init__(self, column: int, report: Report) -> None:
        self.column = column
        self.bit = 1 << column
        self.report = report
        self.blocks: set[int] = set()
        self.in_sync = False  # no report has been missed
        self.reserved_sets: Counter[str] = Counter()  # of adapters, with their reservations
        self.reserved_incoming_tokens = 0  # that prefill replicas will read for it

    def has(self, adapters: AdapterSet) -> bool:
        report = self.report.adapters
        return report is not None and all(one.fingerprint in report.loaded for one in adapters)


class Pool:
    def __init__(self, policy: Policy = "kv") -> None:
        self._policy = policy
        self._targets: dict[str, _Target] = {}
        self._columns: list[_Target | None] = []
        self._table: Floats = np.zeros((READY + 1, 0))
        self._reserved: Floats = np.zeros((3, 0))
        self._holders: dict[int, int] = {}  # block hash -> a bit for each target that has it
        self._reservations: dict[str, _Reservation] = {}  # oldest first
        self._turn = -1
        self._has_adapters = False
        self._without_history = 0  # a bit for each target whose memory is a window or a state

    @property
    def known_blocks(self) -> int:
        return len(self._holders)

    def fingerprints(self) -> set[str]:
        """The KV fingerprints of the ready targets. The report that announces a drain has none."""
        reports = (target.report for target in self._targets.values())
        return {report.fingerprint for report in reports if report.status.state == "ready"}

    def update(self, report: Report) -> bool:
        """Take in a report. Returns False if its target has to send a snapshot."""
        status = report.status
        target = self._targets.get(status.id) or self._join(report)
        follows = target.in_sync and report.number == target.report.number + 1
        target.report, target.in_sync = report, report.snapshot or follows
        self._has_adapters |= report.adapters is not None
        gone = target.blocks.difference(report.added) if report.snapshot else report.removed
        target.blocks.difference_update(gone)
        self._withdraw(target, gone)
        target.blocks.update(report.added)
        self._announce(target, report.added)
        for request_id in report.received:
            self.release(request_id)
        self._table[:, target.column] = (
            status.running + status.waiting,
            status.kv_used_cells + report.queued_prefill_tokens,
            report.queued_prefill_tokens - report.incoming_tokens,
            0 if report.isolating else status.parallel,
            status.kv_total_cells or np.inf,  # an embedding model may have no KV cache
            status.kv_cached_cells,
            status.ctx_size,
            report.step_ms,
            report.token_ms,
            crc32(report.fingerprint.encode()),  # a hint: the target checks the whole of it
            crc32(status.weights.encode()),
            status.state == "ready",
        )
        return target.in_sync

    def remove(self, target_id: str) -> None:
        if target := self._targets.pop(target_id, None):
            for request_id in [i for i, r in self._reservations.items() if r.target is target]:
                self.release(request_id)
            blocks, target.blocks = target.blocks, set()
            self._withdraw(target, blocks)
            self._columns[target.column] = None
            self._table[READY, target.column] = 0

    def release(self, request_id: str) -> None:
        if reservation := self._reservations.pop(request_id, None):
            self._reserved[:, reservation.target.column] -= reservation.load
            self._withdraw(reservation.target, reservation.hashes)
            reservation.target.reserved_sets -= Counter([reservation.adapter_key])
            reservation.target.reserved_incoming_tokens -= reservation.incoming_tokens

    def expire(self, now_ms: float) -> None:
        while self._reservations:
            request_id, oldest = next(iter(self._reservations.items()))
            if oldest.expires_ms > now_ms:
                break
            self.release(request_id)

    def open(self) -> NDArray[np.bool_]:
        """The targets that can run one more sequence."""
        sequences = self._table[SEQUENCES] + self._reserved[SEQUENCES]
        free: NDArray[np.bool_] = (self._table[READY] > 0) & (sequences < self._table[PARALLEL])
        return free

    def candidates(self, request: RouteRequest) -> NDArray[np.bool_]:
        """Targets whose context holds the expected reply, or as much of it as any does.

        A reply that outgrows its target's context moves on to a longer one.
        """
        ready, contexts = self._table[READY] > 0, self._table[CTX]
        # If none can hold the reply with its own weights, any will do: it says why it cannot.
        if request.weights:
            same = self._ready_with(request.weights) & (contexts > request.prompt_tokens)
            ready = same if same.any() else ready
        if request.adapters:
            having = ready & self._having(request.adapters)
            ready = having if having.any() else ready
        wanted = min(
            request.prompt_tokens + request.output_tokens, contexts.max(where=ready, initial=0)
        )
        fitting: NDArray[np.bool_] = ready & (contexts >= max(request.prompt_tokens, wanted))
        return fitting

    def peer_context_tokens(self, status: ReplicaStatus) -> int:
        peers = self._ready_with(status.weights)
        peers[self._targets[status.id].column] = False
        return int(self._table[CTX].max(where=peers, initial=0))

    def time_for_ms(self, prompt_tokens: int, output_tokens: int) -> float:
        """How long the ready targets would take over so much, in full batches. 0 with none."""
        table = self._table[:, self._table[READY] > 0]
        output_ms = table[TOKEN_MS] + table[STEP_MS] / np.maximum(table[PARALLEL], 1)
        alone_ms = np.maximum(prompt_tokens * table[TOKEN_MS] + output_tokens * output_ms, 1e-3)
        return float(1 / (1 / alone_ms).sum()) if alone_ms.size else 0.0

    def emptiest(self, among: NDArray[np.bool_]) -> int:
        sequences, cells = self._table[:2] + self._reserved[:2]
        fullness = cells / self._table[TOTAL] + sequences / np.maximum(self._table[PARALLEL], 1)
        return int(np.where(among, fullness, np.inf).argmin())

    def assign(
        self,
        request: RouteRequest,
        eligible: NDArray[np.bool_],
        now_ms: float,
        choose_prefiller: ChoosePrefiller | None = None,
    ) -> Assignment | None:
        """Choose among `eligible`, which are open, and reserve. None means that none has room."""
        table = self._table
        sequences, cells = table[:2] + self._reserved[:2]
        cached = self._cached_tokens(request) if self._policy == "kv" else np.zeros(len(eligible))
        missing = request.prompt_tokens - cached
        needed = missing + request.sequences * request.output_tokens
        load = (cells + needed) / table[TOTAL]
        has_room = (load <= 1) & (not request.alone)
        eligible = eligible & (has_room | (sequences == 0))
        if not (candidates := int(np.count_nonzero(eligible))):
            return None

        donor = self._columns[int(cached.argmax())] if cached.any() else None
        if self._policy == "round-robin":
            cost = (np.arange(len(eligible)) - self._turn - 1.0) % len(eligible)
        elif self._policy == "least-loaded":
            cost = load
        else:
            cost = self._expected_ms(request, cached, load, donor)
        column = self._turn = int(np.where(eligible, cost, np.inf).argmin())
        target = self._columns[column]
        assert target is not None
        assignment = Assignment(target.report.status.id, None, int(cached[column]), candidates)
        if donor is not None and cached[donor.column] > cached[column]:
            fetch_ms = self._fetch_ms(request, donor, cached[donor.column])[column]
            if fetch_ms < missing[column] * table[TOKEN_MS, column]:
                assignment.donor = donor.report.status.id
        if choose_prefiller:
            held = self._lent_tokens(donor, cached) if donor and assignment.donor else 0
            queued = table[PREFILL, column] + self._reserved[PREFILL, column]
            reading = InPlaceRead(
                target.report, max(held, cached[column]), queued, sequences[column]
            )
            assignment.prefiller = choose_prefiller(request, reading, now_ms)
        self._reserve(request, target, int(cached[column]), now_ms, not assignment.prefiller)
        return assignment

    def _having(self, adapters: AdapterSet) -> NDArray[np.bool_]:
        return np.array([target and target.has(adapters) for target in self._columns], bool)

    def _ready_with(self, weights: str) -> NDArray[np.bool_]:
        same = self._table[WEIGHTS] == crc32(weights.encode())
        ready: NDArray[np.bool_] = same & (self._table[READY] > 0)
        return ready

    def _expected_ms(
        self, request: RouteRequest, cached: Floats, load: Floats, donor: _Target | None
    ) -> Floats:
        """What the request would cost on each target. `donor` holds the most of its prompt."""
        table, token_ms = self._table, self._table[TOKEN_MS]
        sequences, _, queued_prefill = table[:3] + self._reserved
        prefill_ms = (request.prompt_tokens - cached) * token_ms
        if donor is not None:
            held = self._lent_tokens(donor, cached)
            prefill_ms = np.minimum(prefill_ms, self._fetch_ms(request, donor, held))
        step_ms = table[STEP_MS] + sequences * token_ms
        switch_ms: Floats | float = 0.0
        if self._has_adapters:
            other_sets, switch_ms = self._adapter_costs(adapter_key(request.adapters))
            step_ms += other_sets * table[STEP_MS]
        # Prefill counts for its own wait, for the device's time, and for those it holds up.
        cost: Floats = prefill_ms * (2 + np.minimum(sequences, 4) / 2) + queued_prefill * token_ms
        # A full cache preempts, and a cache of idle prefixes evicts.
        cost += (1 + request.output_tokens) * step_ms * (1 + load * load) + switch_ms
        cost *= 1 + 0.05 * table[CACHED] / table[TOTAL]
        return cost

    def _lent_tokens(self, donor: _Target, cached: Floats) -> float:
        """What the donor could send now: it announces a prompt before it has its KV."""
        reserved = self._reserved[PREFILL, donor.column] + donor.reserved_incoming_tokens
        return max(0.0, float(cached[donor.column] - donor.report.queued_prefill_tokens - reserved))

    def _adapter_costs(self, key: str) -> tuple[Floats, Floats]:
        """For each target, how many other sets of adapters need decodes of their own, and the
        time to switch to this one. A switch that is yet to be measured counts as a step."""
        other_sets, switch_ms = np.zeros((2, len(self._columns)))
        for target in self._targets.values():
            if report := target.report.adapters:
                sets = report.in_use.union(target.reserved_sets)
                other_sets[target.column] = len(sets - {key})
                if key not in (sets or {report.active}):
                    switch_ms[target.column] = report.switch_ms or target.report.step_ms
        return other_sets, switch_ms

    def _reserve(
        self, request: RouteRequest, target: _Target, cached: int, now_ms: float, reads: bool = True
    ) -> None:
        """Count the request's load and blocks as the target's, until it reports them itself."""
        hashes = request.hashes[cached // BLOCK_TOKENS :] if self._policy == "kv" else []
        if reads and target.bit & self._without_history:
            hashes += list(map(resume_mark, hashes))
        self._announce(target, hashes)
        sequences = target.report.status.parallel if request.alone else request.sequences
        missing = request.prompt_tokens - cached
        incoming = 0 if reads else missing
        load = sequences, missing + request.sequences * request.output_tokens, missing - incoming
        self._reserved[:, target.column] += load
        key, expires_ms = adapter_key(request.adapters), now_ms + _RESERVE_MS
        target.reserved_sets[key] += 1
        target.reserved_incoming_tokens += incoming
        reservation = _Reservation(target, load, hashes, expires_ms, key, incoming)
        self._reservations[request.id] = reservation

    def _cached_tokens(self, request: RouteRequest) -> Floats:
        """How much of the prompt each target holds.

        Whoever has a block has those before it, so bisection finds where holders drop out.
        """
        cached, depth = np.zeros(len(self._columns)), 0
        hashes, holders_of = request.hashes, self._holders.get
        holders = holders_of(hashes[0], 0) if hashes else 0

        def some_lack(block: int) -> bool:
            return holders_of(block, 0) & holders != holders

        while holders:
            depth = bisect_left(hashes, True, depth + 1, key=some_lack)
            cached[self._unpack(holders)] = depth * BLOCK_TOKENS
            holders &= holders_of(hashes[depth], 0) if depth < len(hashes) else 0
        return self._cut_to_marks(cached, hashes) if self._without_history else cached

    def _cut_to_marks(self, cached: Floats, hashes: list[int]) -> Floats:
        """A window or a state can go on only from a block that has a resume mark."""
        left, holders_of = self._without_history, self._holders.get
        deepest = int(cached.max()) // BLOCK_TOKENS
        cached[self._unpack(left)] = 0
        for depth in range(deepest, 0, -1):
            block = hashes[depth - 1]
            if found := left & holders_of(resume_mark(block), 0) & holders_of(block, 0):
                cached[self._unpack(found)] = depth * BLOCK_TOKENS
                left ^= found
        return cached

    def _unpack(self, bits: int) -> NDArray[np.bool_]:
        n = len(self._columns)
        packed = np.frombuffer(bits.to_bytes(n // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=n, bitorder="little").view(np.bool_)

    def _fetch_ms(self, request: RouteRequest, donor: _Target, held_tokens: float) -> Floats:
        """Each target's time to have the prompt's KV, if the donor sends what it holds."""
        # A whole state ends in a window or a recurrent state, and a checkpoint may come with it.
        size_bytes = held_tokens * donor.report.bytes_per_cell + 2 * donor.report.checkpoint_bytes
        move_ms = size_bytes / MOVE_BYTES_PER_MS
        move_ms += MOVE_OVERHEAD_MS + donor.report.step_ms
        rest_ms = (request.prompt_tokens - held_tokens) * self._table[TOKEN_MS]
        compatible = self._table[FINGERPRINT] == self._table[FINGERPRINT, donor.column]
        return np.where(compatible, move_ms + rest_ms, np.inf)

    def _join(self, report: Report) -> _Target:
        if None not in self._columns:
            self._columns.append(None)
            self._table = np.pad(self._table, ((0, 0), (0, 1)))
            self._reserved = np.pad(self._reserved, ((0, 0), (0, 1)))
        target = self._targets[report.status.id] = _Target(self._columns.index(None), report)
        self._columns[target.column] = target
        self._without_history &= ~target.bit
        self._without_history |= target.bit * (report.status.memory != "attention")
        return target

    def _announce(self, target: _Target, hashes: list[int]) -> None:
        """Counts the target as a holder of these blocks."""
        holders, bit = self._holders, target.bit
        for block in hashes:
            # Most blocks have one holder, and then share its bit instead of a copy of it.
            if (others := holders.setdefault(block, bit)) is not bit:
                holders[block] = others | bit

    def _withdraw(self, target: _Target, hashes: Iterable[int]) -> None:
        """Stops counting the target as a holder of these blocks, except those it has reported."""
        holders, bit = self._holders, target.bit
        for block in filterfalse(target.blocks.__contains__, hashes):
            if (held := holders.pop(block, bit)) != bit:
                holders[block] = held & ~bit
