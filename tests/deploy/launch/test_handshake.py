"""What is checked before a machine joins, on loopback and without Ray."""

import contextlib
import re
import socket
import subprocess
import sys
import threading

import pytest

from caravan.cli import parse_arguments
from caravan.deploy.launch.handshake import HandshakeClient, HandshakeServer, UnreachableError
from caravan.deploy.launch.versions import find_versions, require_linux
from caravan.deploy.ports import NodeAddress
from caravan.errors import UserError
from tests.support.server import free_block, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="clusters need Linux")

TOKEN = "0123456789abcdef"
VERSIONS = find_versions()


@pytest.fixture
def head():
    head = free_block()
    with contextlib.closing(HandshakeServer(head, TOKEN, VERSIONS)), head.listen(head.gcs_port):
        yield head


def visit(head, token=TOKEN, own=None, **versions):
    own = own or free_block()._replace(host="")
    return contextlib.closing(HandshakeClient(head, own, token, VERSIONS | versions))


def test_a_member_learns_its_address_and_sees_the_head_go():
    head = free_block()
    server = HandshakeServer(head, TOKEN, VERSIONS)
    with head.listen(head.gcs_port), visit(head) as member:
        assert member.own.host == "127.0.0.1"
        assert member.wait(0.05)
        server.close()
        assert not member.wait(30)
    with pytest.raises(UnreachableError, match="check that `caravan serve --cluster` runs there"):
        visit(head)


def test_every_difference_is_named_with_its_fix(head):
    with pytest.raises(UserError) as refusal:
        visit(head, Python="3.11.0", Ray="2.0.0", Caravan="0.0.1", source="other")
    message = str(refusal.value)
    assert f"Python is 3.11.0 here and {VERSIONS['Python']} on the head" in message
    assert f"uv sync --python {VERSIONS['Python']}" in message
    assert f"ray[serve]=={VERSIONS['Ray']}" in message
    assert "Caravan is 0.0.1 here" in message
    assert "llama-cpp-python" not in message


def test_another_system_is_told_what_to_use(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match=r"Linux only.*a Linux VM"):
        require_linux()


def test_a_port_in_use_is_passed_over_unless_the_head_needs_it(head):
    with head.listen(head.port + 2), visit(head, own=head):
        assert head.port + 2 not in head.spare_ports()
    with pytest.raises(UserError, match=f"in use; .* --node-address 127.0.0.1:{head.port + 400}"):
        head.check_free()


def test_a_closed_port_on_the_head():
    head = free_block()
    with (
        contextlib.closing(HandshakeServer(head, TOKEN, VERSIONS)),
        pytest.raises(UnreachableError, match=f"let TCP ports {head.block_text} in there"),
    ):
        visit(head)


def test_a_probe_that_the_network_lost_is_worth_another_try(head, monkeypatch):
    monkeypatch.setattr("caravan.deploy.launch.handshake._answers", lambda *_: False)
    with pytest.raises(UnreachableError, match="the head cannot reach this machine"):
        visit(head)


def test_a_head_without_a_gpu_says_what_it_waits_for():
    script = (
        "from caravan.cli import main; from caravan.deploy.launch import local as cluster\n"
        "from caravan.deploy.placement.machine import Machine\n"
        "cluster.find_machine = lambda *_, **__: Machine(2, 0); main()"
    )
    line = f"serve absent.gguf --gpus 1 --port {free_port()} --cluster --node-address"
    command = [sys.executable, "-c", script, *line.split(), str(free_block())]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert re.search(r"(?s)waiting for a machine with a GPU.*CMAKE_ARGS.*not found", ended.stderr)


@pytest.mark.parametrize("junk", [b"", b"GET / HTTP/1.1\r\n\r\n", b"[]\n", b'{"proof": 1}\n'])
def test_a_stray_client_is_told_nothing_and_harms_nothing(head, junk):
    with socket.create_connection(head, 30) as stray, stray.makefile("rb") as answer:
        answer.readline()
        stray.sendall(junk)
        with contextlib.suppress(OSError):  # the head may have hung up already
            stray.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):
            assert answer.read() == b""
    with visit(head) as member:
        assert member.heads_versions == VERSIONS


@pytest.mark.parametrize(
    ("says", "message"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "does not answer as the head"),
        (b'{"caravan": "1"}\n{"proof": "00", "versions": {}}\n', "the token is not that of"),
    ],
)
def test_another_server_is_not_joined_and_never_sees_the_token(says, message):
    other, heard = free_block(), []

    def answer():
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            connection.sendall(says)
            heard.append(connection.recv(4096))

    with other.listen(other.port) as listener:
        thread = threading.Thread(target=answer)
        thread.start()
        with pytest.raises(UserError, match=message):
            visit(other)
        thread.join()
    assert TOKEN.encode() not in b"".join(heard)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" localhost ", ("127.0.0.1", 7400)), (":9000", ("", 9000)), ("", ("", 7400))],
)
def test_addresses(text, expected):
    assert NodeAddress.parse(text, "it") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("join 127.0.0.1", "give the cluster's token"),
        ("join 127.0.0.1 --token short", "--token should be 16 to"),
        (f"join http://127.0.0.1 --token {TOKEN}", "should be HOST or HOST:PORT"),
        (f"join 127.0.0.1:65500 --token {TOKEN}", "should be from 1024 to 65136"),
        (f"join 127.0.0.1 --token {TOKEN} --label big", "should be KEY=VALUE"),
        (f"join 127.0.0.1 --token {TOKEN} --label caravan/device=gpu", "reserved"),
        ("serve m.gguf --node-address 127.0.0.1", "needs --cluster"),
        ("serve m.gguf --cluster --address auto", "does not go with --address"),
        ("serve m.gguf --cluster --node-address 0.0.0.0", "one machine's address"),
        ("serve m.gguf --port {port} --address ray://127.0.0.1:1", "should be auto, or"),
        ("serve m.gguf --port {port} --address 127.0.0.1:{port}", "cannot reach Ray at"),
    ],
)
def test_a_bad_command_line(line, message, monkeypatch):
    monkeypatch.delenv("CARAVAN_CLUSTER_TOKEN", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    arguments = parse_arguments(line.format(port=free_port()).split())
    with pytest.raises(UserError, match=message):
        arguments.run(arguments)
