import random

import pytest

from caravan.config.errors import setting_paths
from caravan.errors import nearest

FLAGS = ["--rope-scale", "--log-format", "--no-op-offload", "--ctx-size", "--host", "--port", "-m"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--prot", "--port"),
        ("-CTX_SIZE", "--ctx-size"),
        ("--ctx", "--ctx-size"),
        ("--log-disable", None),
        ("--no-mmproj-offload", None),
        ("-x", None),
        ("", None),
        ("x" * 100_000, None),
    ],
    ids=lambda text: str(text)[:20],
)
def test_only_a_near_name_is_suggested(typed, meant):
    assert nearest(typed, FLAGS) == meant


def test_one_slip_in_any_setting_finds_it():
    rng = random.Random(0)
    for name in sorted({path[-1] for path in setting_paths() if len(path[-1]) > 3}):
        at = rng.randrange(len(name) - 1)
        before, (one, two), after = name[:at], name[at : at + 2], name[at + 2 :]
        for slip in (two, two + one, one + one + two, "z" + two):
            assert nearest(before + slip + after, [name, "unrelated"]) == name
