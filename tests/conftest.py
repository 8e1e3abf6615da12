"""Two lanes of tests, and real models, fetched and converted into the user's cache on first use."""

import gc
import logging
import os
from functools import cache, partial

import pytest

from caravan.kernels.loader import UNSUPPORTED_CPU, UNSUPPORTED_PLATFORM
from caravan.llama.library import installed_kernels
from caravan.store.projectors import find_projector
from caravan.store.resolve import resolve_model
from tests.support.large_models import write_large_model
from tests.support.ollama_store import altered

_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
# These mostly wait, so they run beside the others. They include every test that makes network
# namespaces or takes a block of ports, which must not run at once. The sanitiser's and the
# installs' tests are here to make the two lanes equally long.
_WAITING = (
    "tests/failover/",
    "tests/scaling/",
    "tests/k8s/",
    "tests/gpu/",
    "tests/actors/test_router_actor.py",
    "tests/kernels/test_build.py",
    "tests/deploy/launch/test_handshake.py",
    "tests/deploy/launch/test_joining.py",
    "tests/deploy/launch/test_oversized.py",
    "tests/deploy/launch/test_public_api.py",
    "tests/deploy/serve/test_peers.py",
    "tests/system/test_install.py",
    "tests/system/test_stages.py",
)


def pytest_configure():
    """The lanes share cores, so a thread that spins at a barrier holds up the one it waits for."""
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        lane = "waiting" if item.nodeid.startswith(_WAITING) else "working"
        item.add_marker(pytest.mark.xdist_group(lane))


def pytest_collection_finish():
    """Modules and tests are not garbage, and every full collection would go through them all."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_logging():
    """The command points our logger at a stream that closes with its test."""
    logger = logging.getLogger("caravan")
    handlers, propagate, level = logger.handlers.copy(), logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


@pytest.fixture(scope="session", autouse=True)
def exact_kernels():
    """A `kernels` setting that is exact where any is: with AMX, `auto` is not.

    It also installs ours before any model loads, so that every test may pack its weights.
    """
    return "auto" if isinstance(installed_kernels(), str) else "caravan"


@pytest.fixture(scope="session")
def kernels():
    """For tests of Caravan's kernels, and of the exactness that only they give."""
    found = installed_kernels()
    if found in (UNSUPPORTED_PLATFORM, UNSUPPORTED_CPU):
        pytest.skip(found)
    assert not isinstance(found, str), found
    return found


@pytest.fixture(scope="session")
def small_model():
    return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")


@pytest.fixture(scope="session")
def medium_model():
    return resolve_model("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")


@pytest.fixture(scope="session")
def embedding_model():
    return resolve_model("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def rerank_model():
    return resolve_model("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def vision_model():
    return resolve_model(_VISION_MODEL)


@pytest.fixture(scope="session")
def vision_projector(vision_model):
    """As published: it cuts a picture into as many as 16 tiles, and adds an overview."""
    return find_projector(_VISION_MODEL, vision_model, required=True)


@pytest.fixture(scope="session")
def quick_projector(vision_projector, tmp_path_factory):
    """The same weights, for which any picture is one tile."""
    path = tmp_path_factory.mktemp("projector") / "mmproj-SmolVLM-256M-Instruct-512.gguf"
    return altered(vision_projector, path, {"clip.vision.preproc_image_size": 512})


@pytest.fixture(scope="session")
def large_model(tmp_path_factory):
    """By name, a file with a popular model's dimensions and no weights."""
    return cache(partial(write_large_model, tmp_path_factory.mktemp("large")))
