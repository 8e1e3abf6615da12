import json
import socket

import pytest

from caravan.cli import main


def test_two_servers_get_the_same_prompts_and_a_column_each(start_server, tmp_path, capsys):
    first, second = start_server(), start_server()
    figures, picture = tmp_path / "out.json", tmp_path / "out.svg"
    arguments = ["bench", first.url, f"{second.url}/v1/", "-w", "Turns", "--api-key", "s3cret"]
    assert main([*arguments, "--json", str(figures), "--plot", str(picture)]) == 0

    assert sorted(map(str, first.bodies)) == sorted(map(str, second.bodies))
    assert first.keys == {"Bearer s3cret"}
    runs = json.loads(figures.read_text())["runs"]
    assert [(run["urls"], run["requests"], run["completion_tokens"]) for run in runs] == [
        ([first.url], 16, 48),
        ([second.url], 16, 48),
    ]
    printed = capsys.readouterr()
    assert ["completion", "tokens", "48", "48"] in map(str.split, printed.out.splitlines())
    assert second.url in picture.read_text()
    assert "s3cret" not in printed.out + printed.err + figures.read_text()


def test_round_robin_splits_one_run(start_server):
    first, second = start_server(), start_server()
    assert main(["bench", first.url, second.url, "--round-robin", "-w", "streams"]) == 0
    assert len(first.bodies) == len(second.bodies) == 1 + 8


def test_a_second_run_does_not_replay_the_first(server):
    for _ in range(2):
        main(["bench", server.url, "-w", "chat", "--scale", "0.1"])
    _, first, _, second = server.bodies
    assert first["messages"][0] != second["messages"][0]


def test_failed_requests_are_reported_and_fail_the_command(server, capsys):
    assert main(["bench", server.url, "-w", "extract"]) == 1
    printed = capsys.readouterr()
    assert "8 failed: 'the reply is not JSON'" in printed.out
    assert printed.err.endswith("caravan: 8 of 8 requests failed\n")


def test_a_server_that_is_down_gets_one_line(capsys):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert main(["bench", f"127.0.0.1:{not_listening.getsockname()[1]}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot reach" in line


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("--scale nan", "--scale"),
        ("--scale 1e9", "--scale"),
        ("--rate 0", "--rate"),
        ("--clients 1.5", "--clients"),
        ("--rate 1 --clients 2", "--rate"),
        ("-w chats", "chats"),
        ("--plot out.png", ".svg"),
        ("--json {tmp}/missing/out.json", "cannot write"),
        ("{url}/v1", "twice"),
        ("{url}x", "not an HTTP address"),
    ],
)
def test_a_mistake_is_named_before_any_request(server, tmp_path, capsys, mistake, named):
    try:
        status = main(["bench", server.url, *mistake.format(tmp=tmp_path, url=server.url).split()])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status != 0
    assert named in line
    assert server.bodies == []
