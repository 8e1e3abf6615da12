"""Real models, fetched and converted into the user's model cache on first use."""

import logging

import pytest

from caravan.deploy.models.resolve import resolve_model


@pytest.fixture(autouse=True)
def _own_logging():
    """The command points our logger at a stream that closes with its test."""
    logger = logging.getLogger("caravan")
    handlers, propagate, level = logger.handlers.copy(), logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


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
