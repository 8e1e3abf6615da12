"""The stored responses of OpenAI's Responses API, which later requests continue or refer to.

A response holds only its own input and output, and a link to the one that it continued. So a
conversation takes room in proportion to its length. Its items are opaque JSON here.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

_OVERHEAD_BYTES = 256  # of each response and item, for its id and its place in the tables


class StoredResponse(NamedTuple):
    id: str
    previous_id: str | None
    body: bytes  # as the client got it
    input_items: list[bytes]
    output_items: dict[str, bytes]  # by their ids


class SaveResponse(NamedTuple):
    response: StoredResponse


class ReadResponse(NamedTuple):
    id: str


class DeleteResponse(NamedTuple):
    id: str


class ReadHistory(NamedTuple):
    """Every item of a response's conversation, oldest first."""

    id: str
    most_bytes: int


class ReadItems(NamedTuple):
    ids: list[str]
    most_bytes: int


StoreCall = SaveResponse | ReadResponse | DeleteResponse | ReadHistory | ReadItems


class StoreAnswer(NamedTuple):
    found: list[bytes]
    missing: str | None = None  # the first id that is not stored
    too_large: bool = False


@dataclass(eq=False)
class _Entry:
    response: StoredResponse
    previous: "_Entry | None"
    size_bytes: int
    depth: int  # responses before it in its conversation
    continuations: int = 0
    deleted: bool = False  # only its continuations can still reach it


@dataclass
class _KeyStore:
    """One API key's. An entry is always used later than its continuations, so they go first."""

    entries: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    by_item: dict[str, _Entry] = field(default_factory=dict)
    size_bytes: int = 0

    def find(self, response_id: str) -> _Entry | None:
        entry = self.entries.get(response_id)
        return None if entry is None or entry.deleted else entry

    def use(self, *entries: _Entry) -> list[_Entry]:
        """Returns them with all that they continue, each before the one that it continues."""
        used: dict[_Entry, None] = {}
        link: _Entry | None
        for link in entries:
            while link and link not in used:
                used[link], link = None, link.previous
        ordered = sorted(used, key=lambda entry: -entry.depth)
        for entry in ordered:
            self.entries.move_to_end(entry.response.id)
        return ordered

    def add(self, entry: _Entry) -> None:
        self.entries[entry.response.id] = entry
        self.by_item |= dict.fromkeys(entry.response.output_items, entry)
        self.size_bytes += entry.size_bytes
        if entry.previous:
            entry.previous.continuations += 1

    def delete(self, entry: _Entry) -> None:
        entry.deleted = True
        for item_id in entry.response.output_items:
            self.by_item.pop(item_id, None)
        unused: _Entry | None = entry
        while unused and unused.deleted and not unused.continuations:
            del self.entries[unused.response.id]
            self.size_bytes -= unused.size_bytes
            if unused := unused.previous:
                unused.continuations -= 1


class ResponseStore:
    """When it is full, the key that holds most loses what it has used least recently."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._by_key: dict[str, _KeyStore] = {}

    @property
    def size_bytes(self) -> int:
        return sum(store.size_bytes for store in self._by_key.values())

    def answer(self, key: str, call: StoreCall) -> StoreAnswer:
        store = self._by_key.setdefault(key, _KeyStore())
        if isinstance(call, SaveResponse):
            return self._save(store, call.response)
        if isinstance(call, ReadItems):
            return _read_items(store, call)
        if (entry := store.find(call.id)) is None:
            return StoreAnswer([], missing=call.id)
        if isinstance(call, DeleteResponse):
            store.delete(entry)
            return StoreAnswer([])
        responses = [link.response for link in reversed(store.use(entry))]
        if isinstance(call, ReadResponse):
            return StoreAnswer([entry.response.body])
        items = [item for r in responses for item in (*r.input_items, *r.output_items.values())]
        return _within(items, call.most_bytes)

    def _save(self, store: _KeyStore, response: StoredResponse) -> StoreAnswer:
        previous = store.entries.get(response.previous_id) if response.previous_id else None
        if response.previous_id and previous is None:
            return StoreAnswer([], missing=response.previous_id)
        parts = response.body, *response.input_items, *response.output_items.values()
        size_bytes = sum(len(part) + _OVERHEAD_BYTES for part in parts)
        entry = _Entry(response, previous, size_bytes, previous.depth + 1 if previous else 0)
        store.add(entry)
        if sum(link.size_bytes for link in store.use(entry)) > self._capacity_bytes:
            store.delete(entry)  # before it drives out all the others in vain
        while self.size_bytes > self._capacity_bytes:
            largest = max(self._by_key.values(), key=lambda other: other.size_bytes)
            largest.delete(next(iter(largest.entries.values())))
        return StoreAnswer([], too_large=entry.deleted)


def _read_items(store: _KeyStore, call: ReadItems) -> StoreAnswer:
    if missing := [item_id for item_id in call.ids if item_id not in store.by_item]:
        return StoreAnswer([], missing=missing[0])
    store.use(*(store.by_item[item_id] for item_id in call.ids))
    return _within([store.by_item[i].response.output_items[i] for i in call.ids], call.most_bytes)


def _within(items: list[bytes], most_bytes: int) -> StoreAnswer:
    too_large = sum(map(len, items)) > most_bytes
    return StoreAnswer([] if too_large else items, too_large=too_large)
