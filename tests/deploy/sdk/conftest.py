"""The handle and `Cluster` run on the real API, with scripted targets."""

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
