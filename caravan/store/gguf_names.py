"""What the names of GGUF files say about the models in a folder or a repository."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_names

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})+|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
# These accompany a model and cannot be served alone.
_COMPANION = re.compile(r"mmproj|(?:^|[.])imatrix\.gguf$|^mtp-", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_K_L", "Q4_K", "Q4_0")
_BITS_BY_PREFERENCE = (4, 5, 6, 8, 3, 16, 2, 32, 1)


def models_by_label(names: Iterable[str]) -> dict[str, str]:
    """The first shard of each model, under its quantisation or, if that is unclear, its name."""
    firsts = {
        shard_names(name)[0]
        for name in names
        if name.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(name).name)
    }
    models: dict[str, str] = {}
    # Where a model is published both whole and split, the shorter name is the whole one.
    for name in sorted(firsts, key=lambda name: (len(name), name)):
        quant = _quant_in(name)
        models[quant if quant and quant not in models else name.upper()] = name
    return models


def choose_model(models: dict[str, str], wanted: str | None, source: str) -> str:
    """The label of the model that is `wanted` by quantisation or file name, or of the default."""
    if wanted is None:
        return min(models, key=_distance_from_default)
    for label, name in models.items():
        if wanted.upper() in (name.upper(), PurePosixPath(name).name.upper()):
            return label
    for label in (canonical_quant(wanted), f"UD-{canonical_quant(wanted)}"):
        if label in models:
            return label
    offered = sorted(name if label == name.upper() else label for label, name in models.items())
    raise UserError(f"{source} has no {wanted}; it has {', '.join(offered)}")


def canonical_quant(quant: str) -> str:
    return {"FP16": "F16", "FP32": "F32"}.get(quant.upper(), quant.upper())


def _quant_in(name: str) -> str | None:
    found = _QUANT.findall(name.upper())
    return canonical_quant(found[-1]) if found else None


def _distance_from_default(label: str) -> tuple[int, int, bool, str]:
    digits = re.search(r"\d+", label) if _QUANT.fullmatch(label) else None
    bits = int(digits[0]) if digits else 0
    return (
        (*_PREFERRED, label).index(label),
        (*_BITS_BY_PREFERENCE, bits).index(bits),
        not label.endswith("_K_M"),
        label,
    )
