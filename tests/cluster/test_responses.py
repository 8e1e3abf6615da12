import random

import pytest

from caravan.cluster.responses import (
    DeleteResponse,
    ReadHistory,
    ReadItems,
    ReadResponse,
    ResponseStore,
    SaveResponse,
    StoredResponse,
)

CAPACITY = 30_000


def save(store, key, name, previous=None, size=100):
    text = name.encode()
    response = StoredResponse(name, previous, text, [b"in" * size], {f"item-{name}": text})
    answer = store.answer(key, SaveResponse(response))
    return not (answer.missing or answer.too_large)


def has(store, key, name):
    return store.answer(key, ReadResponse(name)).missing is None


@pytest.mark.parametrize("seed", range(10))
def test_a_history_is_whole_or_absent_and_the_store_stays_within_its_size(seed):
    rng, store, histories = random.Random(seed), ResponseStore(CAPACITY), {"a": {}, "b": {}}
    found = 0
    for number in range(500):
        key, name = rng.choice("ab"), str(number)
        known = histories[key]
        other = rng.choice([*list(known)[-12:], None])
        if other and rng.random() < 0.15:
            store.answer(key, DeleteResponse(other))
            assert not has(store, key, other)
            assert store.answer(key, ReadItems([f"item-{other}"], CAPACITY)).missing
        elif other and rng.random() < 0.3:
            answer = store.answer(key, ReadHistory(other, CAPACITY))
            assert answer.missing or answer.found == known[other]
            assert not has(store, "b" if key == "a" else "a", other)
            found += not answer.missing
        elif save(store, key, name, other, size := rng.randint(1, 1500)):
            known[name] = [*known.get(other, []), b"in" * size, name.encode()]
        assert store.size_bytes <= CAPACITY
    assert found > 10
    for key, known in histories.items():
        for name in known:
            store.answer(key, DeleteResponse(name))
    assert store.size_bytes == 0


def test_a_busy_key_drives_out_its_own_responses_and_the_least_used_first():
    store = ResponseStore(CAPACITY)
    assert save(store, "quiet", "old")
    assert all(save(store, "busy", name) for name in ("read", "unread"))
    for number in range(200):
        save(store, "busy", str(number))
        assert has(store, "busy", "read")
    assert (has(store, "quiet", "old"), has(store, "busy", "unread")) == (True, False)


def test_a_conversation_larger_than_the_store_costs_nobody_anything():
    store = ResponseStore(CAPACITY)
    assert save(store, "a", "first", size=CAPACITY // 4)
    assert not save(store, "a", "second", "first", size=CAPACITY // 4)
    assert has(store, "a", "first")


def test_reading_many_items_touches_each_response_once(monkeypatch):
    store, names = ResponseStore(2**20), list(map(str, range(50)))
    for previous, name in zip([None, *names], names, strict=False):
        save(store, "a", name, previous)
    touched = []
    monkeypatch.setattr(store._by_key["a"].entries, "move_to_end", touched.append)
    for order in (names, names[::-1]):
        store.answer("a", ReadItems([f"item-{name}" for name in order], 2**20))
    assert touched == names[::-1] * 2
