"""GPUs for a machine that has none: llama.cpp's RPC backend, on loopback.

Their buffers are in another process and their calls are asynchronous, as a real card's are.
"""

import ctypes
import fcntl
import os
import subprocess
import sys
from ctypes import c_size_t, c_void_p
from functools import cache
from pathlib import Path

from benchmarks.llama_source import ROOT, rpc_backend
from caravan.llama import devices
from caravan.llama.devices import Device
from caravan.llama.library import ggml

FOLDER_VARIABLE = "CARAVAN_TEST_RPC_GPUS"
# Python runs this at the start of every process that has the folder on its path.
_SITE = "from tests.support import rpc_gpus\nrpc_gpus.attach()\n"
_SERVERS = []


@cache
def load_rpc():
    return ctypes.CDLL(str(rpc_backend("-O1")))  # which is quicker to build


def with_rpc_gpus(list_devices, folder):
    """A `list_devices` that also finds the cards, through a port that this process keeps."""

    @cache
    def cards():
        add_server = load_rpc().ggml_backend_rpc_add_server
        add_server.restype = c_void_p
        registry = add_server(f"127.0.0.1:{_take_port(folder)}".encode())
        count = ggml("ggml_backend_reg_dev_count", c_size_t, c_void_p)(registry)
        get = ggml("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
        return [Device.at(get(registry, index)) for index in range(count)]

    return lambda: [*list_devices(), *cards()]


def attach():
    devices.list_devices = with_rpc_gpus(devices.list_devices, Path(os.environ[FOLDER_VARIABLE]))


class RpcGpus:
    """They last as long as this process, because llama.cpp aborts when it loses one."""

    def __init__(self, folder, count, gib):
        load_rpc()
        self._folder = folder
        self._list_devices = with_rpc_gpus(devices.list_devices, folder)
        command = [sys.executable, "-m", "tests.support.rpc_server", folder, str(count), str(gib)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        _SERVERS.append(subprocess.Popen(command, cwd=ROOT, **pipes))
        assert _SERVERS[-1].stdout.readline() == b"ready\n"
        (folder / "sitecustomize.py").write_text(_SITE)

    def install(self, monkeypatch):
        """Has this process, and all that it starts, find them."""
        monkeypatch.setenv("GGML_RPC_NO_COMM", "1")  # or a tensor split listens on every interface
        monkeypatch.setenv(FOLDER_VARIABLE, str(self._folder))
        monkeypatch.setenv("PYTHONPATH", f"{self._folder}{os.pathsep}{ROOT}", prepend=os.pathsep)
        monkeypatch.setattr(devices, "list_devices", self._list_devices)


def _take_port(folder):
    for path in folder.glob("*.port"):
        handle = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return path.stem
        except BlockingIOError:
            os.close(handle)
    raise RuntimeError("every RPC server has a client")
