"""Ray as `ray.init` starts it, with nothing patched: slower and larger than `BareRay`."""

import logging
import os
import signal
import site
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray

from caravan.deploy.logs import send_logs, silence_ray
from caravan.deploy.processes import is_running, kill_all

_ESSENTIAL = ("gcs_server", "raylet")


class PublicRay:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._others = set(psutil.Process().children(recursive=True))

    def start(self, offer: dict[str, Any]) -> None:
        folder = self._folder

        def relay_logs() -> None:
            send_logs(folder)

        # Ray asks cloud metadata addresses where it is, even with usage statistics off, unless its
        # home has this file. So its own processes get another home, and its workers the user's.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        workers = {"env_vars": {"HOME": str(Path.home())}, "worker_process_setup_hook": relay_logs}
        moved = {
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
        }
        on_sigterm = signal.getsignal(signal.SIGTERM)  # Ray puts its own in place of ours
        silence_ray()
        try:
            with patch.dict(os.environ, moved):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    runtime_env=workers,
                    **offer,
                )
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
        self._essential = [p for p in psutil.Process().children() if p.name() in _ESSENTIAL]

    @property
    def alive(self) -> bool:
        return all(map(is_running, self._essential))

    def stop(self) -> None:
        processes = self._processes()  # now, while none is an orphan
        try:
            ray.shutdown()
        finally:
            kill_all(processes)

    def _processes(self) -> list[psutil.Process]:
        return list(set(psutil.Process().children(recursive=True)) - self._others)
