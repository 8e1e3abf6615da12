"""Loads, unloads, swaps and reloads at random under traffic, with room for two of five models.

No request to a listed model may fail, and no process or memory may leak. The models are tiny, with
random weights, and run on llama.cpp.
"""

import argparse
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.command import run_main
from benchmarks.costly import memory_bytes
from tests.support.server import Server, serve, title, wait_until
from tests.support.tiny_models import write_tiny_model

_NAMES = [f"m{n}" for n in range(5)]
_IN_FILE = _NAMES[:2]
_MOST_LOADED = 2
_LEAK_BYTES = 100e6


class Churn:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._rng = folder, random.Random(seed)
        # The last has another vocabulary, as when a model of another family takes a name.
        settings: list[dict[str, Any]] = [{"seed": 0}, {"seed": 1}, {"pre_tokenizer": "gpt-4o"}]
        self._weights = [
            write_tiny_model(folder / f"{n}.gguf", "attention", **one)
            for n, one in enumerate(settings)
        ]
        self.config = folder / "config.yaml"
        self._write_config()
        self._listed = set(_IN_FILE)
        self._unloads: Counter[str] = Counter()
        self._ended = threading.Event()
        self.failures: list[str] = []
        self.answered = self.most_targets = 0

    def run(self, server: Server, changes: int, clients: int) -> Counter[str]:
        made: Counter[str] = Counter()
        self._ended.clear()
        with ThreadPoolExecutor(clients + 1) as threads:
            work = [threads.submit(self._ask, server, random.Random(n)) for n in range(clients)]
            work.append(threads.submit(self._count_targets, server))
            try:
                made.update(self._change(server) for _ in range(changes))
            finally:
                self._ended.set()
            for one in work:
                one.result()
        return made

    def empty(self, server: Server) -> None:
        for name in sorted(self._listed):
            post(server, "/models/unload", model=name).raise_for_status()
        self._listed.clear()
        wait_until(lambda: not _of_pools(server))

    def _change(self, server: Server) -> str:
        name, chance = self._rng.choice(_NAMES), self._rng.random()
        if chance < 0.15:
            self._write_config()
            kind, reply = "reloads", post(server, "/reload")
            self._listed |= {*_IN_FILE}
        elif name in self._listed and chance < 0.5:
            self._listed.discard(name)
            self._unloads[name] += 1
            kind, reply = "unloads", post(server, "/models/unload", model=name)
        else:
            kind = "swaps" if name in self._listed else "loads"
            reply = post(server, "/models/load", **self._settings(name))
            self._listed.add(name)
        if reply.is_error:
            self.failures.append(f"one of the {kind}: {reply.text}")
        return kind

    def _settings(self, name: str) -> dict[str, Any]:
        """A new file each time, so that no swap is one for the same model."""
        path = self._folder / f"{self._rng.getrandbits(32)}.gguf"
        shutil.copy(self._rng.choice(self._weights), path)
        return {"model": str(path), "name": name, "threads": 1, "ctx_size": 512, "kv_cells": 2048}

    def _write_config(self) -> None:
        models = [self._settings(name) | {"replicas": {"min": 0, "max": 1}} for name in _IN_FILE]
        self.config.write_text(str({"models": models, "max_loaded_models": _MOST_LOADED}))

    def _ask(self, server: Server, rng: random.Random) -> None:
        while not self._ended.wait(rng.uniform(0, 0.3)):
            unloads = self._unloads.copy()
            if not (listed := sorted(self._listed.copy())):
                continue
            name, tokens = rng.choice(listed), rng.choice([5, 200])
            body = {"model": name, "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
            reply = post(server, "/v1/completions", **body)
            if reply.is_success and reply.json()["usage"]["completion_tokens"] == tokens:
                self.answered += 1
            elif reply.status_code != 404 or self._unloads[name] == unloads[name]:
                self.failures.append(f"{name}: {reply.status_code} {reply.text[:200]}")

    def _count_targets(self, server: Server) -> None:
        while not self._ended.wait(0.25):
            self.most_targets = max(self.most_targets, len(server.replicas("target")))


def post(server: Server, path: str, **body: Any) -> httpx.Response:
    return httpx.post(server.url + path, json=body, timeout=300, trust_env=False)


def _of_pools(server: Server) -> list[str]:
    titles = map(title, server.processes())
    return [one for one in titles if "TargetActor" in one or ":target-" in one]


def measure(changes: int, seed: int, clients: int = 3) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        churn = Churn(Path(folder), seed)
        with serve("--config", churn.config) as server:
            # The first few start whatever is started once, so leaks are counted from their end.
            started_s, first = time.monotonic(), max(2, changes // 10)
            made = churn.run(server, first, clients)
            churn.empty(server)
            processes, size_bytes = len(server.processes()), memory_bytes(server)
            made += churn.run(server, changes - first, clients)
            elapsed_s = time.monotonic() - started_s
            churn.empty(server)
            wait_until(lambda: len(server.processes()) <= processes)
            leaked_bytes = memory_bytes(server) - size_bytes
    print(f"{dict(made)} in {elapsed_s:.0f} s; {churn.answered} requests answered")
    print(f"No process is left over, and memory has changed by {leaked_bytes / 1e6:+.0f} MB")
    print(f"{len(churn.failures)} failed; at most {churn.most_targets} targets ran at once")
    print(*churn.failures[:10], sep="\n")
    took_turns = churn.answered > 0 and churn.most_targets == _MOST_LOADED
    return took_turns and not churn.failures and leaked_bytes < _LEAK_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.churn", description=__doc__)
    parser.add_argument("--changes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    return 0 if measure(options.changes, options.seed) else 1


if __name__ == "__main__":
    run_main(main)
