"""The servers that are compared, each started fresh on loopback and stopped by process id."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.llama_source import TOOLS, llama_server
from caravan.errors import UserError

LOGS = TOOLS / "logs"

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 600
_STOP_TIMEOUT_S = 30
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Budget:
    """What every contender of a row is given. Threads and cells are for each replica."""

    model: Path
    draft: Path
    replicas: int
    threads: int
    kv_cells: int
    ctx_size: int = 2048
    ik_server: Path | None = None
    parallel: int = 16  # Caravan's; its peers' slots are among their flags


@dataclass(frozen=True)
class Caravan:
    flags: str = ""
    drafts: bool = True

    def commands(self, budget: Budget) -> list[list[str]]:
        command = [str(Path(sys.executable).with_name("caravan")), "serve", str(budget.model)]
        command += ["--replicas", str(budget.replicas), "--threads", str(budget.threads)]
        command += ["--kv-cells", str(budget.kv_cells), "--parallel", str(budget.parallel)]
        command += ["--ctx-size", str(budget.ctx_size), *self.flags.split()]
        return [command + ["--draft", str(budget.draft)] * self.drafts]

    def is_ready(self, url: str, budget: Budget) -> bool:
        # /health turns 200 with the first target, while the others may still be loading.
        _get(f"{url}/health")
        roles = [replica["role"] for replica in replicas_of(url)]
        return roles.count("target") >= budget.replicas and ("draft" in roles or not self.drafts)


@dataclass(frozen=True)
class LlamaServer:
    flags: str
    compact_json: bool = False  # it gets each schema as a grammar without blanks

    def commands(self, budget: Budget) -> list[list[str]]:
        command = [*self._program(budget), "-m", str(budget.model), "-fa", "on"]
        command += ["-t", str(budget.threads), "-c", str(budget.kv_cells), *self.flags.split()]
        # The same distribution as Caravan's order gives, with the cheap cut first.
        command += ["--samplers", "top_k;temperature;top_p;min_p"]
        if "draft" in self.flags:
            command += ["-md", str(budget.draft)]
        return [command] * budget.replicas

    def _program(self, budget: Budget) -> list[str]:
        return [str(llama_server()), "--offline"]

    def is_ready(self, url: str, budget: Budget) -> bool:
        _get(f"{url}/health")
        return True


class IkServer(LlamaServer):
    """ik_llama.cpp's `llama-server`, which is built elsewhere. `-rtr` repacks the weights."""

    def _program(self, budget: Budget) -> list[str]:
        if budget.ik_server is None:
            raise UserError("name ik_llama.cpp's llama-server with --ik-server")
        return [str(budget.ik_server), "-rtr", "--jinja", "--log-disable"]


@dataclass(frozen=True)
class PythonServer:
    """`llama_cpp.server`, which runs one request at a time and streams a chunk for each token."""

    flags: str = ""

    def commands(self, budget: Budget) -> list[list[str]]:
        command = [sys.executable, "-m", "llama_cpp.server", "--model", str(budget.model)]
        command += ["--n_threads", str(budget.threads), "--n_threads_batch", str(budget.threads)]
        command += ["--n_ctx", str(budget.ctx_size), "--flash_attn", "true"]
        command += ["--logits_all", "false", "--interrupt_requests", "false", "--verbose", "false"]
        return [command + self.flags.split()] * budget.replicas

    def is_ready(self, url: str, budget: Budget) -> bool:
        _get(f"{url}/v1/models")
        return True


Server = Caravan | LlamaServer | PythonServer


@contextmanager
def serving(server: Server, budget: Budget, log: Path) -> Iterator[list[str]]:
    """The contender's URLs, once it is ready. No process of it outlives the block."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        urls = []
        for command in server.commands(budget):
            port = _free_port()
            process = subprocess.Popen(
                [*command, "--host", _HOST, "--port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches it once, through _stop
            )
            stack.callback(_stop, process)
            urls.append(f"http://{_HOST}:{port}")
            deadline_s = time.monotonic() + _START_TIMEOUT_S
            while not _is_ready(server, urls[-1], budget):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise UserError(f"the server did not start; its output is in {log}")
                time.sleep(0.2)
        yield urls


def _is_ready(server: Server, url: str, budget: Budget) -> bool:
    try:
        return server.is_ready(url, budget)
    except OSError:
        return False


def replicas_of(url: str) -> list[dict[str, Any]]:
    return list(json.loads(_get(f"{url}/cluster"))["replicas"])


def _get(url: str) -> bytes:
    with _direct.open(url, timeout=5) as response:
        return bytes(response.read())


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_TIMEOUT_S)
    process.kill()
    process.wait()
    # A straggler would take CPU from the next contender.
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
