"""What must be the same on every machine of a cluster, and how to make it so."""

import hashlib
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import caravan
from caravan.errors import UserError

Versions = dict[str, str]

_PACKAGES = {"Ray": "ray[serve]", "llama-cpp-python": "llama-cpp-python"}


def find_versions() -> Versions:
    return {
        "Python": platform.python_version(),
        "Caravan": version("llama-caravan"),
        "Ray": version("ray"),
        "llama-cpp-python": version("llama-cpp-python"),
        "source": _source_digest(),
    }


def require_linux() -> None:
    if sys.platform != "linux":
        fix = "WSL 2 with mirrored networking" if sys.platform == "win32" else "a Linux VM"
        raise UserError(
            f"Ray supports clusters of several machines on Linux only, and this is "
            f"{platform.system()}: use {fix} here"
        )


def check_same(ours: Versions, heads: Versions) -> None:
    """Names every difference at once. Ray refuses even another patch release of Python."""
    faults = [
        f"{name} is {ours[name]} here and {theirs} on the head: {_fix(name, theirs)}"
        for name, theirs in heads.items()
        if name != "source" and ours.get(name, theirs) != theirs
    ]
    if faults:
        raise UserError("cannot join. " + ". ".join(faults))


def _fix(name: str, wanted: str) -> str:
    if name == "Python":
        return f"in Caravan's folder, run `uv sync --python {wanted}`"
    if name == "Caravan":
        return f"install {wanted} from where the head got it"
    return f"run `uv pip install '{_PACKAGES[name]}=={wanted}'`"


def _source_digest() -> str:
    """Two checkouts can differ under one version number."""
    root, digest = Path(caravan.__file__).parent, hashlib.sha256()
    # The first `*` also enters the packages that a checkout links to, which `**` would not.
    for file in sorted([*root.glob("*.py"), *root.glob("*/**/*.py")]):
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()
