"""One model's targets: what each holds, how busy it is, and which would serve an ask soonest."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import filterfalse
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from caravan.cluster.arrays import Floats
from caravan.cluster.kv.prefixes import BLOCK_TOKENS
from caravan.cluster.routing.messages import Ask, Assignment, Policy, Report

_RESERVATION_MS = 10_000.0  # an ingress that died with an assignment never delivers it
_MOVE_BYTES_PER_MS = 200_000.0  # save, object store, network and restore together
_MOVE_OVERHEAD_MS = 20.0

# Rows of the table, which has a column for each target. Reservations add to the first three.
_SEQUENCES, _CELLS, _OWED, _SEATS, _TOTAL, _CACHED = range(6)
_CTX, _STEP_MS, _TOKEN_MS, _KIND, _READY = range(6, 11)


class _Reservation(NamedTuple):
    target: "_Target"
    load: tuple[int, int, int]
    hashes: list[int]
    expires_ms: float


class _Target:
    def __init__(self, column: int, report: Report) -> None:
        self.column = column
        self.bit = 1 << column
        self.report = report
        self.blocks: set[int] = set()
        self.in_step = False  # no report has been missed


class Pool:
    def __init__(self, policy: Policy = "kv") -> None:
        self._policy = policy
        self._targets: dict[str, _Target] = {}
        self._columns: list[_Target | None] = []
        self._table: Floats = np.zeros((_READY + 1, 0))
        self._reserved: Floats = np.zeros((3, 0))
        self._holders: dict[int, int] = {}  # block hash -> a bit for each target that has it
        self._reservations: dict[str, _Reservation] = {}  # oldest first
        self._turn = -1

    @property
    def known_blocks(self) -> int:
        return len(self._holders)

    def update(self, report: Report) -> bool:
        """Take in a report. Returns False if its target has to send a snapshot."""
        status = report.status
        target = self._targets.get(status.id) or self._join(report)
        follows = target.in_step and report.number == target.report.number + 1
        target.report, target.in_step = report, report.snapshot or follows
        gone = target.blocks.difference(report.added) if report.snapshot else report.removed
        target.blocks.difference_update(gone)
        self._withdraw(target, gone)
        target.blocks.update(report.added)
        self._announce(target, report.added)
        for ask_id in report.received:
            self.release(ask_id)
        self._table[:, target.column] = (
            status.running + status.waiting,
            status.kv_used_cells + report.owed_tokens,
            report.owed_tokens,
            0 if report.isolating else status.parallel,
            status.kv_total_cells or np.inf,  # an encoder has no cache to fill
            status.kv_cached_cells,
            status.ctx_size,
            report.step_ms,
            report.token_ms,
            crc32(report.fingerprint.encode()),  # a hint: the target checks the whole of it
            status.state == "ready",
        )
        return target.in_step

    def remove(self, target_id: str) -> None:
        if target := self._targets.pop(target_id, None):
            for ask_id in [i for i, r in self._reservations.items() if r.target is target]:
                self.release(ask_id)
            blocks, target.blocks = target.blocks, set()
            self._withdraw(target, blocks)
            self._columns[target.column] = None
            self._table[_READY, target.column] = 0

    def release(self, ask_id: str) -> None:
        if reservation := self._reservations.pop(ask_id, None):
            self._reserved[:, reservation.target.column] -= reservation.load
            self._withdraw(reservation.target, reservation.hashes)

    def expire(self, now_ms: float) -> None:
        while self._reservations:
            ask_id, oldest = next(iter(self._reservations.items()))
            if oldest.expires_ms > now_ms:
                break
            self.release(ask_id)

    def open(self) -> NDArray[np.bool_]:
        """The targets that have a free seat."""
        sequences = self._table[_SEQUENCES] + self._reserved[_SEQUENCES]
        free: NDArray[np.bool_] = (self._table[_READY] > 0) & (sequences < self._table[_SEATS])
        return free

    def candidates(self, ask: Ask) -> NDArray[np.bool_]:
        """Targets whose context holds the expected reply, or as much of it as any does.

        A reply that outgrows its target's context moves on to a longer one.
        """
        ready, contexts = self._table[_READY] > 0, self._table[_CTX]
        wanted = min(ask.prompt_tokens + ask.output_tokens, contexts.max(where=ready, initial=0))
        fitting: NDArray[np.bool_] = ready & (contexts >= max(ask.prompt_tokens, wanted))
        return fitting

    def emptiest(self, among: NDArray[np.bool_]) -> int:
        sequences, cells = self._table[:2] + self._reserved[:2]
        fullness = cells / self._table[_TOTAL] + sequences / np.maximum(self._table[_SEATS], 1)
        return int(np.where(among, fullness, np.inf).argmin())

    def assign(self, ask: Ask, able: NDArray[np.bool_], now_ms: float) -> Assignment | None:
        """Choose among `able`, which are open, and reserve. None means that none has room."""
        table = self._table
        sequences, cells, owed = table[:3] + self._reserved
        cached = self._cached_tokens(ask) if self._policy == "kv" else np.zeros(len(able))
        missing = ask.prompt_tokens - cached
        needed = missing + ask.sequences * ask.output_tokens
        load = (cells + needed) / table[_TOTAL]
        has_room = (load <= 1) & (not ask.alone)
        able = able & (has_room | (sequences == 0))
        if not (candidates := int(np.count_nonzero(able))):
            return None

        fullest = int(cached.argmax())
        donor = self._columns[fullest] if cached[fullest] else None
        if self._policy == "round-robin":
            cost = (np.arange(len(able)) - self._turn - 1.0) % len(able)
        elif self._policy == "least-loaded":
            cost = load
        else:
            token_ms = table[_TOKEN_MS]
            prefill_ms = missing * token_ms
            if donor is not None:
                # A target announces a prompt before it has computed it.
                held = max(0.0, cached[donor.column] - owed[donor.column])
                prefill_ms = np.minimum(prefill_ms, self._fetch_ms(ask, donor, held))
            step_ms = table[_STEP_MS] + sequences * token_ms
            # Prefill counts for its own wait, for the device's time, and for those it holds up.
            cost = prefill_ms * (2 + np.minimum(sequences, 4) / 2) + owed * token_ms
            # A full cache preempts, and a cache of idle prefixes evicts.
            cost += (1 + ask.output_tokens) * step_ms * (1 + load * load)
            cost *= 1 + 0.05 * table[_CACHED] / table[_TOTAL]
        column = self._turn = int(np.where(able, cost, np.inf).argmin())
        target = self._columns[column]
        assert target is not None

        own, to_read = int(cached[column]), int(missing[column])
        promised = ask.hashes[own // BLOCK_TOKENS :] if self._policy == "kv" else []
        self._announce(target, promised)
        seats = int(table[_SEATS, column]) if ask.alone else ask.sequences
        taken = seats, int(needed[column]), to_read
        self._reserved[:, column] += taken
        self._reservations[ask.id] = _Reservation(target, taken, promised, now_ms + _RESERVATION_MS)
        assignment = Assignment(target.report.status.id, cached_tokens=own, candidates=candidates)
        if donor is not None and cached[fullest] > own:
            fetch_ms = self._fetch_ms(ask, donor, cached[fullest])[column]
            if fetch_ms < to_read * table[_TOKEN_MS, column]:
                assignment.donor = donor.report.status.id
        return assignment

    def _cached_tokens(self, ask: Ask) -> Floats:
        """How much of the prompt each target holds.

        Whoever has a block has those before it, so bisection finds where holders drop out.
        """
        cached, depth = np.zeros(len(self._columns)), 0
        hashes, holders_of = ask.hashes, self._holders.get
        holders = holders_of(hashes[0], 0) if hashes else 0

        def some_lack(block: int) -> bool:
            return holders_of(block, 0) & holders != holders

        while holders:
            depth = bisect_left(hashes, True, depth + 1, key=some_lack)
            cached[self._unpack(holders)] = depth * BLOCK_TOKENS
            holders &= holders_of(hashes[depth], 0) if depth < len(hashes) else 0
        return cached

    def _unpack(self, bits: int) -> NDArray[np.bool_]:
        n = len(self._columns)
        packed = np.frombuffer(bits.to_bytes(n // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=n, bitorder="little").view(np.bool_)

    def _fetch_ms(self, ask: Ask, donor: _Target, held_tokens: float) -> Floats:
        """Each target's time to have the prompt's KV, if the donor sends what it holds."""
        move_ms = held_tokens * donor.report.bytes_per_cell / _MOVE_BYTES_PER_MS
        move_ms += _MOVE_OVERHEAD_MS + donor.report.step_ms
        rest_ms = (ask.prompt_tokens - held_tokens) * self._table[_TOKEN_MS]
        compatible = self._table[_KIND] == self._table[_KIND, donor.column]
        return np.where(compatible, move_ms + rest_ms, np.inf)

    def _join(self, report: Report) -> _Target:
        if None not in self._columns:
            self._columns.append(None)
            self._table = np.pad(self._table, ((0, 0), (0, 1)))
            self._reserved = np.pad(self._reserved, ((0, 0), (0, 1)))
        target = self._targets[report.status.id] = _Target(self._columns.index(None), report)
        self._columns[target.column] = target
        return target

    def _announce(self, target: _Target, hashes: list[int]) -> None:
        holders, bit = self._holders, target.bit
        for block in hashes:
            # Most blocks have one holder, and then share its bit instead of a copy of it.
            if (others := holders.setdefault(block, bit)) is not bit:
                holders[block] = others | bit

    def _withdraw(self, target: _Target, hashes: Iterable[int]) -> None:
        """Of these, take back the ones that the target has not confirmed."""
        holders, bit = self._holders, target.bit
        for block in filterfalse(target.blocks.__contains__, hashes):
            if (held := holders.pop(block, bit)) != bit:
                holders[block] = held & ~bit
