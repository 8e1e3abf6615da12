import signal

import pytest

from benchmarks.command import run_main
from caravan.errors import UserError


def exit_of(main):
    before = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit) as ended:
            run_main(main)
    finally:
        signal.signal(signal.SIGTERM, before)
    return ended.value.code


def test_a_missed_aim_and_an_error_both_fail():
    def refuse():
        raise UserError("no such model")

    assert exit_of(lambda: 1) == 1
    assert exit_of(refuse) == "error: no such model"


def test_sigterm_unwinds_so_that_servers_are_stopped():
    stopped = []

    def main():
        try:
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        finally:
            stopped.append(True)

    assert exit_of(main) == 130
    assert stopped
