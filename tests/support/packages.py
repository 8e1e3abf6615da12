"""The checkout as something to install: a wheel, or a git URL."""

import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
UV = os.environ.get("UV") or "uv"


def run(*command, **options):
    ended = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout.strip()


def from_wheel(folder):
    run(UV, "build", "--out-dir", folder, CHECKOUT)  # builds the wheel from the source package
    [wheel] = folder.glob("*.whl")
    return wheel


def from_git(folder):
    """A repository of the working tree as it stands, committed or not."""
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *step, cwd=folder)
    return f"git+{folder.as_uri()}"
