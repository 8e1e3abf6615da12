import logging
import tempfile
from pathlib import Path

from caravan.deploy import logs as relay
from tests.support.server import wait_until


def test_a_burst_of_requests_arrives_whole_though_the_terminal_was_not_read(monkeypatch):
    lines, arrived = [f"request {n}" for n in range(2000)], []
    terminal = logging.Handler()
    terminal.emit = lambda record: arrived.append(record.getMessage())
    logger = logging.Logger(relay.REQUESTS_LOGGER)
    logger.addHandler(terminal)
    monkeypatch.setitem(logging.Logger.manager.loggerDict, logger.name, logger)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        folder = Path(short)
        receiver, sender = relay.LogReceiver(folder), relay._Sender(str(folder / "log"))
        with terminal.lock:
            for line in lines:
                sender.handle(logger.makeRecord(logger.name, logging.INFO, "", 0, line, (), None))
        wait_until(lambda: len(arrived) == len(lines), 30)
        receiver.close()
    assert arrived == lines
