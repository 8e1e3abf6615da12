from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_session

from caravan.store import retries
from tests.store.checkpoints import write_decoder
from tests.support.hub import Hub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CARAVAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "cache"


@pytest.fixture
def ollama(cache, tmp_path):
    """The folder of Ollama's store, which is not there yet."""
    return tmp_path / "ollama"


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.waits_s = []
        monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=hub.waits_s.append))
        monkeypatch.setenv("HF_TOKEN", "test-token")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        # This process read its settings at import.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

        def stay_on_the_hub(request):
            if not str(request.url).startswith("http://127.0.0.1:"):
                pytest.fail(f"a request for {request.url} would leave this machine")

        hooks = get_session().event_hooks
        monkeypatch.setitem(hooks, "request", [stay_on_the_hub, *hooks["request"]])
        yield hub


@pytest.fixture
def checkpoint(cache, tmp_path):
    """The folder of a tiny Llama."""
    write_decoder(tmp_path / "tiny")
    return tmp_path / "tiny"
