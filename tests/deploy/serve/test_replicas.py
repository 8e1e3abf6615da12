import json
import subprocess
import sys
import tempfile
from pathlib import Path


def test_a_replica_replaces_an_actor_that_fails_its_check_and_drains_one_before_it_stops():
    with tempfile.TemporaryDirectory(dir="/tmp") as short_folder:
        ended = subprocess.run(
            [sys.executable, "-m", "tests.support.owned_actor", short_folder],
            cwd=Path(__file__).parents[3],
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == ["ready", "stalled", "ready", "drained"]
