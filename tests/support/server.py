"""Runs `caravan serve`, or another command that serves, as a user would: in its own process."""

import contextlib
import ipaddress
import itertools
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from caravan.deploy.ports import BLOCK_PORTS, NodeAddress
from caravan.deploy.processes import is_running, kill_tree
from caravan.errors import UserError

CARAVAN = str(Path(sys.executable).with_name("caravan"))
_BLOCKS = itertools.cycle(range(20_000, 30_000, BLOCK_PORTS))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def free_block():
    """An `NodeAddress` on loopback for a node, below the ports that the kernel hands out."""
    while True:
        endpoint = NodeAddress("127.0.0.1", next(_BLOCKS))
        with contextlib.suppress(UserError):
            endpoint.check_free()
            return endpoint


def wait_until(condition, timeout_s=120):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.05)
    return value


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def title(process):
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.NoSuchProcess:
        return ""


class Server:
    """A process that will serve on `port`. `output` has its stdout and stderr so far."""

    def __init__(self, command, port, **popen_options):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {}  # for `get` and `say_hello`
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        self._final_output = None
        self._seen = set()
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen_options,
            )

    @property
    def output(self):
        if self._final_output is not None:
            return self._final_output
        return self._log.read_text(errors="replace")

    def processes(self):
        """Every descendant that was ever seen by this call and still runs, orphans included."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if is_running(process)]

    def get(self, path):
        return httpx.get(self.url + path, headers=self.headers, timeout=60, trust_env=False)

    def replicas(self, role=None):
        found = self.get("/cluster").json().get("replicas", [])
        return [replica for replica in found if role in (None, replica["role"])]

    def healthy(self):
        assert self.process.poll() is None, f"the server has exited:\n{self.output}"
        try:
            return self.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def wait_ready(self):
        """Until every replica has started, not only the first that makes /health say 200."""
        wait_until(lambda: self.process.poll() is not None or "Serving at" in self.output, 300)
        wait_until(self.healthy)

    def wait_exit(self):
        """Returns the exit status, having noted every process that was started meanwhile."""

        def exited():
            self.processes()
            return self.process.poll() is not None

        wait_until(exited)
        return self.process.returncode

    def stop(self):
        self.processes()
        self.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        kill_tree(self.process)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._final_output = self.output
        self._folder.cleanup()


@contextlib.contextmanager
def serve(*arguments, port=None, wait=True, caravan=CARAVAN, **popen_options):
    """`with serve(model, "--threads", 1) as server:` has `caravan serve` ready on a free port."""
    port = port or free_port()
    server = Server([caravan, "serve", *arguments, "--port", port], port, **popen_options)
    try:
        if wait:
            server.wait_ready()
        yield server
    finally:
        server.stop()


def say_hello(server):
    """The text of one short chat."""
    body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 8, "temperature": 0}
    url = f"{server.url}/v1/chat/completions"
    reply = httpx.post(url, json=body, headers=server.headers, timeout=120, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


@contextlib.contextmanager
def streaming(server, n_tokens):
    """Waits for the first event of a completion, and yields a function that reads the rest.

    That function returns how many tokens the server says it generated.
    """
    body = {
        "prompt": "Once upon a time",
        "max_tokens": n_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    url = f"{server.url}/v1/completions"
    with httpx.stream("POST", url, json=body, timeout=120, trust_env=False) as reply:
        assert reply.status_code == 200, reply.read()
        events = (line[6:] for line in reply.iter_lines() if line.startswith("data: "))
        next(events)

        def finish():
            *_, usage, done = events
            assert done == "[DONE]"
            return json.loads(usage)["usage"]["completion_tokens"]

        yield finish
