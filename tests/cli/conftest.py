"""The commands run in this process, against the real API on scripted targets."""

import io
from collections import namedtuple

import pytest

from caravan.cli import main
from caravan.config.access import AccessConfig
from caravan.config.keys import KEYS_VARIABLE, digest
from caravan.server.app import create_app
from tests.server.conftest import (  # noqa: F401
    gateway,
    models,
    prompt_text,
    scripted,
    served,
    thinker,
    url,
    vocabulary,
)
from tests.support.api import listening

Ended = namedtuple("Ended", "status out err")


@pytest.fixture
def caravan(capsys, monkeypatch):
    """`piped` is bytes on standard input, and `typed` is lines at a terminal."""
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    # The server shares this process, and its log is not the command's output.
    monkeypatch.setattr("caravan.cli.logs.log_to_terminal", lambda: None)

    def run(*arguments, piped=b"", typed=None):
        stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed.encode() if typed else piped)))
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stdin)
        try:
            status = main([str(word) for word in arguments])
        except SystemExit as ending:
            status = ending.code
        return Ended(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def guarded_url(models, scripted):  # noqa: F811
    """Takes the key sk-right, and two requests at once."""
    access = AccessConfig(concurrent_requests=2)
    access.add_keys(frozenset([digest(b"sk-right")]))
    with listening(create_app(models, scripted, access)) as address:
        yield address
