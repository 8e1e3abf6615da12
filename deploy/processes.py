"""Ends a process that we started, and all that it started."""

import contextlib
import subprocess
import time

import psutil

_EXIT_TIMEOUT_S = 10


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Returns once they have let go of their ports and memory."""
    descendants: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            root.suspend()  # or it could start one more behind our back
            descendants = root.children(recursive=True)
    kill_all(descendants)
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_running(process: psutil.Process) -> bool:
    """An orphan stays a zombie until init collects it, which a container's init may never do."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False
