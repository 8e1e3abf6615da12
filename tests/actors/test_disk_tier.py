"""The disk tier on real files, with a scripted backend. A new harness is a restarted target."""

import asyncio
import errno
import os
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from caravan.actors.target import disk_format, disk_store
from caravan.actors.target.disk_tier import WRITE_RETRY_MS
from caravan.cluster.kv.prefixes import Prefix
from tests.cluster.kv.test_checkpoints import chat
from tests.cluster.kv.test_reuse import SYSTEM, request, run_checked
from tests.support.disk import DiskHarness
from tests.support.scripted import MEMORIES, Harness, ScriptedBackend

ROOM_FOR_THREE = 9000  # An entry of 200 tokens has about 2,600 bytes.


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def start(folder, size_bytes=1 << 30, **limits):
    return DiskHarness(folder, ScriptedBackend(**limits), size_bytes)


def cached(harness, prompt, **fields):
    run_checked(harness, request("r", prompt, **fields))
    return harness.cached_tokens("r")


def stored(folder):
    """Of the prompts that repeat one token, those that a new target would find."""
    target = start(folder)
    return [n for n in range(1, 10) if target.fetch(request("r", [n] * 200))]


def total_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_conversation_outlives_its_target(folder, memory):
    def restarted():
        return start(folder, memory=MEMORIES[memory])

    earlier = chat(SYSTEM, [1] * 60)
    prompt = earlier + chat([2] * 60)
    (reply,) = run_checked(restarted(), request("first", prompt))
    assert cached(restarted(), [*prompt, *reply, 9]) == len(prompt) + len(reply) - 1
    assert cached(restarted(), [*prompt, 60, 60], max_tokens=1) >= len(prompt) - 4
    assert cached(restarted(), chat(SYSTEM, [4] * 20), max_tokens=1) >= len(SYSTEM)
    assert cached(restarted(), earlier + chat([3] * 60)) >= len(earlier) - 4


def test_a_running_replica_finds_what_another_writes(folder):
    first, second = start(folder), start(folder)
    assert cached(second, [5] * 200) == 0
    assert cached(first, SYSTEM) == 0
    assert cached(second, [*SYSTEM, 1]) == len(SYSTEM)
    assert second.tier.used_bytes == total_bytes(folder) > 0


@pytest.mark.parametrize("memory", ["attention", "state"])
@pytest.mark.parametrize("rewrites_reply", [False, True])
def test_each_conversation_keeps_only_its_last_turn(folder, memory, rewrites_reply):
    target, talks = start(folder, memory=MEMORIES[memory]), [chat(SYSTEM), chat(SYSTEM)]
    for _ in range(4):
        for number, talk in enumerate(talks, 1):
            talk += chat([number] * 50)
            (reply,) = run_checked(target, request("r", talk.copy(), 40))
            talk += chat([60] * 10 if rewrites_reply else reply)
    assert len(list(folder.iterdir())) == 2
    for talk in talks:
        assert cached(start(folder, memory=MEMORIES[memory]), talk) >= len(talk) - 20


def test_an_earlier_turn_that_is_written_late_is_left_out(folder):
    target = start(folder)
    for prompt in (SYSTEM, SYSTEM + [2] * 100):
        Harness.run(target, request("r", prompt, 40))
    target.flush()
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("used_from", ["disk", "memory"])
def test_the_least_recently_used_entry_gives_way(folder, used_from):
    target = start(folder, ROOM_FOR_THREE)
    for n in (1, 2, 3):
        cached(target, [n] * 200)
    if used_from == "disk":
        assert start(folder).fetch(request("r", [1] * 200))
    else:
        cached(target, [1] * 200)
    cached(target, [4] * 200)
    assert stored(folder) == [1, 3, 4]


def test_one_limit_holds_for_all_models_and_for_a_store_that_was_larger(folder):
    for n in range(1, 6):
        cached(start(folder, ROOM_FOR_THREE, fingerprint=f"model {n}"), [n] * 200)
    assert len(list(folder.iterdir())) == 3
    start(folder, 3000)
    assert cached(start(folder, fingerprint="model 5"), [5] * 200) == 199
    cached(start(folder, 3000), [7] * 300)  # It could never fit, so nothing gives way to it.
    assert len(list(folder.iterdir())) == 1


WRITER = """
import sys
from pathlib import Path
from tests.actors.test_disk_tier import *
folder = Path(sys.argv[1])
target = start(folder, ROOM_FOR_THREE)
print(flush=True), sys.stdin.readline()
for n in range(60):
    cached(target, [int(sys.argv[2]), n + 1] * 100)
    with target.tier._store._locked():
        assert total_bytes(folder) <= ROOM_FOR_THREE
"""


def test_processes_that_write_at_once_stay_within_the_limit(folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    root = Path(__file__).parents[2]
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, folder, n], cwd=root, **pipes) for n in "12"
    ]
    for writer in writers:
        writer.stdout.readline()
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda writer: writer.communicate(b"\n"), writers))
    assert results == [(b"", b"")] * 2
    assert len(list(folder.iterdir())) == 3


def test_nothing_is_read_that_the_target_has_or_was_lent_or_cannot_use(folder):
    donor, asked = start(folder), request("r", [*SYSTEM, 1])
    cached(donor, SYSTEM)
    assert donor.fetch(asked) is None
    lent = donor.engine.export(Prefix("", asked.prompt))
    assert start(folder).fetch(asked, lent) is lent
    assert start(folder).fetch(request("r", asked.prompt, prompt_logprobs=True)) is None
    assert start(folder, cells=128).fetch(request("r", SYSTEM[:100])) is None
    target = start(folder)
    assert target.fetch(asked) is target.fetch(asked) is not None


def test_files_are_private_and_tenants_stay_apart(folder):
    before = os.umask(0)
    try:
        cached(start(folder), SYSTEM, cache_salt="alice-secret")
    finally:
        os.umask(before)
    (path,) = folder.iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, path)] == [0o700, 0o600]
    assert b"alice" not in path.name.encode() + path.read_bytes()
    assert cached(start(folder), SYSTEM, cache_salt="bob") == 0
    assert cached(start(folder), SYSTEM) == 0
    assert cached(start(folder), SYSTEM, cache_salt="alice-secret") == len(SYSTEM) - 1


def test_only_our_own_files_are_removed(folder, tmp_path, monkeypatch):
    cached(start(folder), SYSTEM)
    (ours,) = folder.iterdir()
    (outside := tmp_path / "outside").write_bytes(bytes(9999))
    others = [folder / name for name in ("notes.txt", "a.caravan-kv", "b.partial")]
    for path in others:
        path.write_bytes(bytes(9999))
    others.append(ours.with_stem(ours.stem[:17] + "0" * 32))
    others[-1].symlink_to(outside)
    (orphan := ours.with_name(ours.name + ".partial")).write_bytes(b"from a crash")
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: ours.stat().st_uid + 1)
        assert cached(start(folder, 1), SYSTEM) == 0
    assert set(folder.iterdir()) == {*others, ours, orphan}
    start(folder, 1)
    assert set(folder.iterdir()) == set(others)


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGES = {
    "empty": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "torn": lambda data: data[:-100],
    "longer": lambda data: data + b"x",
    "header size": flip(15),
    "tokens": flip(300),
    "state": flip(-900),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_entries_are_recomputed_and_replaced_with_one_warning(folder, caplog, damage):
    for n in (1, 2):
        cached(start(folder), [n] * 200)
    for path in folder.iterdir():
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
    target = start(folder)
    assert [cached(target, [n] * 200) for n in (1, 2)] == [0, 0]
    assert (stored(folder), len(list(folder.iterdir()))) == ([1, 2], 2)
    assert ["skips an entry" in message for message in caplog.messages] == [True]


def test_a_newer_format_is_neither_read_nor_removed(folder, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(disk_format, "DISK_FORMAT_VERSION", 2)
        cached(start(folder), SYSTEM)
    (newer,) = folder.iterdir()
    assert cached(start(folder), SYSTEM) == 0
    assert newer.exists()
    assert ["version 2" in message for message in caplog.messages] == [True]


def test_another_models_entry_is_not_used_whatever_its_name(folder):
    cached(start(folder), [1] * 200)
    (ours,) = folder.iterdir()
    assert cached(start(folder, fingerprint="other"), [1] * 200) == 0
    (theirs,) = set(folder.iterdir()) - {ours}
    theirs.replace(ours)
    assert cached(start(folder), [1] * 200) == 0


def test_the_folder_may_be_removed_while_it_is_in_use(folder, caplog):
    cached(start(folder), [1] * 200)
    target = start(folder)
    assert target.fetch(request("r", [1] * 200))
    next(folder.iterdir()).unlink()
    folder.rmdir()
    assert cached(target, [1] * 200) == 0
    assert (stored(folder), caplog.messages) == ([1], [])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_writes_is_still_read_and_is_tried_again(
    folder, caplog, monkeypatch, code
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    cached(start(folder), [1] * 200)
    target = start(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", refuse)
        assert [cached(target, [n] * 200) for n in (2, 1)] == [0, 199]
        target.clock.now_ms += WRITE_RETRY_MS
        assert cached(target, [3] * 200) == 0
    assert len(list(folder.iterdir())) == 1
    assert [os.strerror(code) in message for message in caplog.messages] == [True]
    target.clock.now_ms += WRITE_RETRY_MS
    cached(target, [4] * 200)
    assert 4 in stored(folder)


def test_a_path_that_is_no_folder_costs_one_warning(folder, caplog):
    folder.write_text("mine")
    target = start(folder)
    assert [cached(target, [n] * 200) for n in (1, 2)] == [0, 0]
    assert (folder.read_text(), len(caplog.messages)) == ("mine", 1)


def test_a_disk_that_hangs_holds_up_no_request_and_gets_one_state_at_a_time(folder, monkeypatch):
    cached(start(folder), [1] * 200)
    target, recovered, saves = start(folder), threading.Event(), []
    save = target.backend.save
    target.backend.save = lambda seq_id: saves.append(seq_id) or save(seq_id)
    for method in ("read", "write"):
        monkeypatch.setattr(disk_store.DiskStore, method, lambda *_: recovered.wait(60) and None)
    try:
        for n in (1, 2, 3):
            asked = request("r", [n] * 200)
            assert Harness.run(target, asked) == [target.backend.script.continuation(asked)]
            target.tier.step()
        assert len(saves) == 1
        assert not target.tier.is_flushed()
    finally:
        recovered.set()


def test_no_file_is_touched_by_the_engines_thread_or_the_event_loop(folder, monkeypatch):
    threads = []

    def watch(function):
        def watched(path, *args, **options):
            if str(path).startswith(str(folder)):
                threads.append(threading.current_thread())
            return function(path, *args, **options)

        return watched

    for name in ("open", "stat", "lstat", "listdir", "utime", "unlink", "rename", "mkdir"):
        monkeypatch.setattr(os, name, watch(getattr(os, name)))
    cached(start(folder), SYSTEM)
    target = start(folder)
    assert asyncio.run(target.tier.fetch(request("r", SYSTEM), None))
    cached(target, SYSTEM)
    assert threads
    assert threading.current_thread() not in threads
