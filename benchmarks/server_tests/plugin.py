"""The `conftest.py` that llama.cpp's server tests get in place of their own.

It gives them small models of ours for theirs, starts the server under test, and records where
each test fails.
"""

import json
import os
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from tests.support.server import serve

sys.modules["wget"] = types.ModuleType("wget")  # they import it, and nothing here downloads

import utils  # noqa: E402

RUN = json.loads(os.environ["SERVER_TESTS_RUN"])

_FLAGS = {
    "n_slots": "--parallel",
    "n_batch": "--batch-size",
    "n_predict": "--max-tokens",
    "pooling": "--pooling",
    "api_key": "--api-key",
    "chat_template_file": "--chat-template-file",
    "reasoning": "--reasoning",
}
_LLAMA_SERVER_DEFAULTS = "--top-k", 40, "--top-p", 0.95, "--min-p", 0.05

_running = ExitStack()
_running_with: list[Any] = []
_outcomes: dict[str, tuple[int, str] | None] = {}


def _model_for(server: Any) -> str:
    task = (
        "rerank" if server.server_reranking else "embed" if server.server_embeddings else "generate"
    )
    return str(RUN["models"][task])


def _caravan_flags(server: Any) -> list[Any]:
    flags = [_model_for(server), "--alias", (server.model_alias or "model").split(",")[0]]
    if server.server_embeddings or server.server_reranking:
        return [*flags, *(["--pooling", server.pooling] if server.pooling else [])]
    for name, flag in _FLAGS.items():
        if (value := getattr(server, name)) not in (None, -1):
            flags += [flag, value]
    if server.n_ctx:  # llama-server divides its cache among its slots
        flags += ["--ctx-size", server.n_ctx // (1 if server.kv_unified else server.n_slots or 1)]
    return [*flags, "--temp", server.temperature, *_LLAMA_SERVER_DEFAULTS]


def _start_caravan(server: Any, timeout_seconds: int = 0) -> None:
    """A start takes seconds, so tests with the same flags share one."""
    if (flags := _caravan_flags(server)) != _running_with:
        _running.close()
        _running_with.clear()
        _running.enter_context(serve(*flags, "--threads", 1, port=server.server_port))
        _running_with.extend(flags)


def _start_llama_server(server: Any, timeout_seconds: int = 0) -> None:
    server.model_file, server.model_hf_repo, server.model_hf_file = _model_for(server), None, None
    server.server_path, server.n_threads = RUN["llama_server"], 1
    _their_start(server)


_their_start = utils.ServerProcess.start
utils.ServerProcess.start = _start_llama_server if RUN["llama_server"] else _start_caravan


@pytest.fixture(autouse=True)
def _stop_llama_server() -> Iterator[None]:
    yield
    for server in list(utils.server_instances):
        server.stop()


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.excinfo is None:
        if call.when == "call":
            _outcomes[item.nodeid] = None
    elif not call.excinfo.errisinstance(pytest.skip.Exception):
        frames = [entry for entry in call.excinfo.traceback if entry.path == item.path]
        error = call.excinfo.exconly()[:300]
        # Their tests call the reply `res`. One that is too short may simply have ended.
        body = getattr(frames[0].locals.get("res"), "body", None) if frames else None
        if isinstance(body, dict) and "stop_type" in body:
            error += f" (stop_type: {body['stop_type']})"
        _outcomes[item.nodeid] = frames[0].lineno + 1 if frames else 0, error


def pytest_sessionfinish() -> None:
    _running.close()
    Path(RUN["report"]).write_text(json.dumps(_outcomes))
