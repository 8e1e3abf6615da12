"""`python -m tests.support.rpc_server FOLDER CARDS GIB`: the cards of `rpc_gpus`.

Each is the CPU with a limit on its memory. llama.cpp's RPC server takes one client, so there is one
for each of several loopback ports. It ends when its standard input closes.
"""

import ctypes
import os
import sys
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from pathlib import Path

import psutil

from caravan.llama.devices import list_devices
from caravan.llama.ggml_structs import BackendTable, BufferTypeTable, DeviceTable
from caravan.llama.library import ggml
from caravan.llama.stand_in import StandIn
from tests.support.rpc_gpus import load_rpc
from tests.support.server import free_port, wait_until
from tests.support.simulated_gpu import GIB, BufferTable

CLIENTS = 12


class Card(StandIn):
    def __init__(self, size_bytes):
        super().__init__("card", size_bytes)
        [self._cpu] = [device.pointer for device in list_devices() if device.backend == "CPU"]
        self._cpu_buffers = ggml("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(self._cpu)
        self._sizes = {}
        self._freeing = self.callback(self._free, None)
        buffers = BufferTypeTable.from_buffer_copy(BufferTypeTable.from_address(self._cpu_buffers))
        buffers.alloc_buffer = self.callback(self._allocate, c_void_p, c_size_t)
        self.buffer_type = buffers
        device = DeviceTable.from_buffer_copy(DeviceTable.from_address(self._cpu))
        device.init_backend = self.callback(self._start, c_void_p)
        device.get_buffer_type = self._constant(ctypes.addressof(buffers))
        device.get_memory = self.callback(self._memory, None, POINTER(c_size_t), POINTER(c_size_t))
        self.structure = device

    def _memory(self, _, free, total):
        free[0], total[0] = self.size_bytes - sum(self._sizes.values()), self.size_bytes

    def _start(self, device):
        backend = ggml("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(self._cpu, None)
        BackendTable.from_address(backend).device = device
        return backend

    def _allocate(self, _, size):
        if size + sum(self._sizes.values()) > self.size_bytes:
            return None
        allocate = ggml("ggml_backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
        buffer = allocate(self._cpu_buffers, size)
        calls = BufferTable.from_address(buffer)
        self._release = CFUNCTYPE(None, c_void_p)(calls.free_buffer)
        calls.free_buffer = self._freeing
        self._sizes[buffer] = size
        return buffer

    def _free(self, buffer):
        del self._sizes[buffer]
        self._release(buffer)


def main(folder, count, gib):
    cards = [Card(int(gib * GIB)) for _ in range(count)]
    pointers = (c_void_p * count)(*(ctypes.addressof(card.structure) for card in cards))
    serve = load_rpc().ggml_backend_rpc_start_server
    for _ in range(CLIENTS):
        port = free_port()
        arguments = f"127.0.0.1:{port}".encode(), None, c_size_t(1), c_size_t(count), pointers
        threading.Thread(target=serve, args=arguments, daemon=True).start()
        wait_until(lambda p=port: p in [c.laddr.port for c in psutil.Process().net_connections()])
        (folder / f"{port}.port").touch()
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
