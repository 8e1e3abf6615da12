"""Runs other people's clients where they can reach nothing but a server of ours.

The command gets a network namespace with only loopback, so it must start that server itself.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from caravan.store.cache import cache_dir

_TELEMETRY_OFF = {"DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1"}


def _in_namespace(*command):
    as_root = ["--user", "--map-root-user"] if os.geteuid() else []
    script = f'{shutil.which("ip") or "/usr/sbin/ip"} link set lo up && exec "$@"'
    return ["unshare", *as_root, "--net", "sh", "-c", script, "sh", *map(str, command)]


def can_isolate():
    try:
        return subprocess.run(_in_namespace("true"), capture_output=True).returncode == 0
    except OSError:
        return False


def run_isolated(*command, home, env=None, **options):
    """With a clean environment. Models that are in the cache can be served."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    clean = {"PATH": path, "HOME": str(home), "CARAVAN_CACHE": str(cache_dir()), "LANG": "C.UTF-8"}
    return subprocess.run(
        _in_namespace(*command), env=clean | _TELEMETRY_OFF | (env or {}), **options
    )
