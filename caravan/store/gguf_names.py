"""What the names of GGUF files say about the models in a folder or a repository."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from caravan.errors import UserError
from caravan.llama.gguf_file import architecture_in, shard_names

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})+|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_BARE_QUANT = re.compile(r"[-._](Q\d)(?:-\d{5}-OF-\d{5})?\.GGUF")
# These accompany a model and cannot be served alone.
_SIDECAR = re.compile(
    r"mmproj[^/]*$|(^|[./])imatrix\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$|(^|/)MTP/",
    re.IGNORECASE,
)
SIDECAR_ARCHITECTURES = ("clip", "dflash", "eagle3", "gemma4-assistant")
_PIECE = re.compile(r"(.*\.gguf)\.part0*1of(\d{1,3})", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_K_L", "Q4_K", "Q4_0")
_BITS_BY_PREFERENCE = (4, 5, 6, 8, 3, 16, 2, 32, 1)


def is_sidecar(name: str) -> bool:
    return bool(_SIDECAR.search(name))


def joined(name: str) -> tuple[str, list[str]]:
    """The file that `NAME.gguf.part1of2` begins, and its pieces. Most files have one."""
    if not (match := _PIECE.fullmatch(name)):
        return name, [name]
    digits = len(name) - len(f"{match[1]}.partof{match[2]}")
    numbers = range(1, int(match[2]) + 1)
    return match[1], [f"{match[1]}.part{n:0{digits}}of{match[2]}" for n in numbers]


def find_model(
    names: Iterable[str], wanted: str | None, source: str, first_bytes: Callable[[str], bytes]
) -> tuple[str, str]:
    """The label and first file of a model. Headers show the sidecars that names do not."""
    left = set(names)
    while models := models_by_label(left):
        label = choose_model(models, wanted, source)
        if architecture_in(first_bytes(models[label])) not in SIDECAR_ARCHITECTURES:
            return label, models[label]
        left -= set(shard_names(models[label]))
    raise only_sidecars(source)


def only_sidecars(source: str) -> UserError:
    return UserError(
        f"{source} has only projectors or draft heads, which are no models by themselves"
    )


def models_by_label(names: Iterable[str]) -> dict[str, str]:
    """The first file of each model, under its quantisation or, if that is unclear, its name."""
    firsts = {
        shard_names(name)[0]
        for name in names
        if joined(name)[0].lower().endswith(".gguf") and not is_sidecar(name)
    }
    models: dict[str, str] = {}
    # Where a model is published both whole and split, the shorter name is the whole one.
    for name in sorted(firsts, key=lambda name: (len(name), name)):
        quant = quant_in(name)
        models[quant if quant and quant not in models else name.upper()] = name
    return models


def choose_model(models: dict[str, str], wanted: str | None, source: str) -> str:
    """The label of the model that is `wanted` by quantisation or file name, or of the default."""
    if wanted is None:
        return min(models, key=_distance_from_default)
    for label, name in models.items():
        spellings = (
            s for full in (name, joined(name)[0]) for s in (full, PurePosixPath(full).name)
        )
        if wanted.upper() in map(str.upper, spellings):
            return label
    quant = canonical_quant(wanted)
    for label in (quant, f"UD-{quant}", f"{quant}_MOE", f"UD-{quant}_MOE"):
        if label in models:
            return label
    offered = sorted(name if label == name.upper() else label for label, name in models.items())
    raise UserError(f"{source} has no {wanted}; it has {', '.join(offered)}")


def canonical_quant(quant: str) -> str:
    return {"FP16": "F16", "FP32": "F32"}.get(quant.upper(), quant.upper())


def quant_in(name: str) -> str | None:
    found = _QUANT.findall(name.upper()) or _BARE_QUANT.findall(name.upper())
    return canonical_quant(found[-1]) if found else None


def _distance_from_default(label: str) -> tuple[int, int, bool, str]:
    digits = re.search(r"\d+", label) if quant_in(f"-{label}.gguf") == label else None
    bits = int(digits[0]) if digits else 0
    return (
        (*_PREFERRED, label).index(label),
        (*_BITS_BY_PREFERENCE, bits).index(bits),
        not label.endswith("_K_M"),
        label,
    )
