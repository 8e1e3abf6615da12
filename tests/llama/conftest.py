from functools import cache

import pytest

from caravan.llama.context import Context
from caravan.llama.model import Model
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    @cache
    def write(kind="attention", **settings):
        return write_tiny_model(tmp_path_factory.mktemp("tiny") / f"{kind}.gguf", kind, **settings)

    return write


@pytest.fixture(scope="session")
def tiny(tiny_path):
    """Opens a context on a tiny model. One thread, because spinning threads crawl on busy cores."""

    def open_context(kind="attention", **options):
        return Context(Model(tiny_path(kind)), **{"n_ctx": 256, "n_threads": 1, **options})

    return open_context


@pytest.fixture(scope="module")
def model(small_model):
    with Model(small_model) as loaded:
        yield loaded
