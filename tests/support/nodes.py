"""Machines made of network namespaces, for tests of real Ray nodes that can be cut off or killed.

    with Network() as network:              # skips the test where namespaces are not permitted
        head, worker = network.add_node(), network.add_node()
        head.start_ray("--head", "--num-cpus=0")
        worker.start_ray(f"--address={head.ray_address}", "--num-cpus=2")
        server = head.serve([...a command that listens on 127.0.0.1:8000 there...], 8000)
        worker.cut_off()

Each node has a veth pair to a bridge, on a private subnet with no route beyond it. The bridge has
a namespace of its own, so this machine's network is never touched, and the namespaces have no
names, so they end with their last process. Nodes share the process ids and the file system, except
that one added with `own_disk` sees its own `node.disk` at `network.disk`, with its model cache.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from caravan.deploy.launch.settings import QUICK_NODE_CHECKS
from caravan.deploy.processes import is_running
from tests.support.server import Server, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
_RAY_PORT = 6379
_SUBNET = "10.213.0"


class _Namespace:
    """Held open by a process that ends with this one."""

    def __init__(self, unshare):
        self._holder = subprocess.Popen(
            [*unshare, "--net", "sh", "-c", "echo ready; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            raise PermissionError(self._holder.communicate()[1].decode().strip())
        self.pid = self._holder.pid
        self._identity = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._identity != os.readlink("/proc/self/ns/net")
        self._started = []

    def inside(self, *command):
        """The command line that runs `command` here."""
        as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        return ["nsenter", f"--target={self.pid}", *as_user, "--net", *map(str, command)]

    def ip(self, *lines):
        batch = "\n".join(lines)
        command = self.inside(_ip(), "-batch", "-")
        subprocess.run(command, input=batch, text=True, check=True, capture_output=True)

    def processes(self):
        """Everything that was started here, and all that it started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._identity:
                    found.append(process)
        return [process for process in found if process.pid != self.pid and is_running(process)]

    def kill(self):
        """Ends every process at once. The node can start Ray again."""
        while processes := self.processes():
            for stop in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        stop(process)
        while self._started:
            self._started.pop().wait()

    def close(self):
        self.kill()
        self._holder.communicate()


class Node(_Namespace):
    def __init__(self, switch, number, folder, environment, own_disk):
        super().__init__(switch.inside("unshare", *["--mount"] * own_disk))
        self.disk = folder / f"disk{number}" if own_disk else None
        self.address = f"{_SUBNET}.{number}"
        self.ray_address = f"{self.address}:{_RAY_PORT}"
        self.environment = environment
        self._switch = switch
        self.port = f"node{number}"
        self._log = folder / f"{self.port}.log"

    def inside(self, *command):
        # Entering a mount namespace moves to its root folder.
        with_disk = ["--mount", "env", "-C", os.getcwd()] if self.disk else []
        return super().inside(*with_disk, *command)

    def run(self, *command, env=None):
        """Returns the ended process, with its output and errors together in `stdout`."""
        return subprocess.run(
            self.inside(*command),
            env=self.environment | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )

    def mount(self, folder, at, options="rw"):
        self.run("mkdir", "-p", folder, at)
        mounted = self.run("mount", "--bind", "-o", options, folder, at)
        assert mounted.returncode == 0, mounted.stdout

    def plug_in(self):
        self._switch.ip(
            f"link add {self.port} type veth peer name eth0 netns {self.pid}",
            f"link set {self.port} master switch up",
        )
        self.ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def cut_off(self):
        """Its packets vanish: neither side sees a link go down or a connection close."""
        self._switch.ip(f"link set {self.port} nomaster")

    def reconnect(self):
        self._switch.ip(f"link set {self.port} master switch")

    @property
    def output(self):
        """Of everything that `start` has started."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def start(self, *command, env=None, **popen_options):
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                self.inside(*command),
                env=self.environment | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen_options,
            )
        self._started.append(process)
        return process

    def start_ray(self, *flags, env=None):
        """Runs `ray start` with these flags, and returns when the node is up."""
        if "--head" in flags:
            flags = (f"--port={_RAY_PORT}", "--include-dashboard=false", *flags)
            env = QUICK_NODE_CHECKS | (env or {})
        command = RAY, "start", "--block", f"--node-ip-address={self.address}"
        before = self.output.count("Ray runtime started")
        process = self.start(*command, f"--object-store-memory={100 << 20}", *flags, env=env)

        def started():
            assert process.poll() is None, self.output
            return self.output.count("Ray runtime started") > before

        wait_until(started)

    def forward(self, port):
        """Returns a port on this machine's loopback that leads to `port` on the node's."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            descriptor = listener.fileno()  # a socket stays in the namespace that it was made in
            self.start(sys.executable, "-m", __name__, descriptor, port, pass_fds=[descriptor])
            return listener.getsockname()[1]

    def serve(self, command, port, env=None, **popen_options):
        """A `Server` for a command that will listen on `port` of the node's loopback."""
        environment = self.environment | (env or {})
        return Server(self.inside(*command), self.forward(port), env=environment, **popen_options)


class Network:
    """`environment` is what every node's processes start with. It holds Ray's token."""

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            # Short, for the sake of Ray's sockets.
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            self.disk = self.folder / "disk"
            self._nodes = []
            self.environment = _environment(self.folder)
            try:
                as_root = ["--user", "--map-root-user"] if os.geteuid() else []
                self.switch = _Namespace(["unshare", *as_root])
                cleanup.callback(self.switch.close)
                self.switch.ip(
                    "link add switch type bridge",
                    "link set switch up",
                    "link add probe0 type veth peer name probe1",
                    "link delete probe0",
                )
            except (OSError, subprocess.CalledProcessError) as error:
                cause = getattr(error, "stderr", error)
                pytest.skip(f"needs network namespaces, veth pairs and a bridge: {cause}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_node(self, own_disk=False):
        number, environment = len(self._nodes) + 1, self.environment.copy()
        node = Node(self.switch, number, self.folder, environment, own_disk)
        self._cleanup.callback(node.close)
        self._nodes.append(node)
        node.plug_in()
        if own_disk:
            node.mount(node.disk, self.disk)
            environment["CARAVAN_CACHE"] = str(self.disk / "cache")
        return node


def _ip():
    return shutil.which("ip") or "/usr/sbin/ip"


def _environment(folder):
    # With this file in its home, Ray does not ask which cloud it is on.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and not name.lower().endswith("_proxy")
    }
    return inherited | {
        "HOME": str(folder),
        "PYTHONUNBUFFERED": "1",
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


async def _forward(listener, port):
    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    async def connect(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

    await (await asyncio.start_server(connect, sock=listener)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_forward(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])))
