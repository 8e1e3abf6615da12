"""A model that no single machine holds, on a cluster that a second machine joins."""

import shlex
import sys

from tests.deploy.launch.test_joining import on_core
from tests.support.nodes import Network
from tests.support.server import say_hello, wait_until

# The command, on a machine that reports less memory than the model and its cache need.
ON_A_SMALL_MACHINE = """
import sys, caravan.llama.host
caravan.llama.host.available_memory_bytes = lambda: 1_600_000_000
from caravan.cli import main
sys.exit(main(sys.argv[1:]))
"""


def test_it_starts_whole_and_is_divided_when_two_machines_hold_it(small_model):
    command = sys.executable, "-c", ON_A_SMALL_MACHINE
    with Network() as network:
        head, other = network.add_node(own_disk=True), network.add_node(own_disk=True)
        flags = "--cluster", "--gpus=0", "--kv-cells=60000"
        server = head.serve(on_core(0, *command, "serve", small_model, *flags), 8000)

        def lines():
            ready = [r for r in server.get("/cluster").json()["replicas"] if r["state"] == "ready"]
            return [len(replica["stages"]) for replica in ready]

        try:
            server.wait_ready()
            assert "It will be divided into stages" in server.output
            assert lines() == [0]
            [join] = [line for line in server.output.splitlines() if "caravan join" in line]
            other.start(*on_core(1, *command, *shlex.split(join)[1:]))
            wait_until(lambda: lines() == [2])
            say_hello(server)
        finally:
            server.stop()
            print(server.output, other.output)  # shown if the test fails
