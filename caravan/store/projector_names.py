"""What the names of files say about which projector (`mmproj`) belongs to which model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from caravan.errors import UserError
from caravan.store.gguf_names import canonical_quant, joined, models_by_label, quant_in

PROJECTOR_LABEL = "MMPROJ"  # begins a projector's label in the cache
CONVERTED_LABEL = f"{PROJECTOR_LABEL}-F16"  # of one that is made from safetensors

_PRECISIONS = ("F16", "BF16", "F32", "Q8_0")  # best first
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_NO_PART_OF_A_NAME = re.compile(
    r"(?<![a-z0-9])(mmproj|model|ggml|gguf|text|vision|ud|i1|b?fp?(16|32)|(mx|nv)fp4(_moe)?"
    r"|[it]?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])"
)


def is_projector_name(name: str) -> bool:
    file = PurePosixPath(joined(name)[0]).name.lower()
    return "mmproj" in file and file.endswith(".gguf") and not file.startswith(".")


def label_of(name: str) -> str:
    """In the cache, such as MMPROJ-F16."""
    label = joined(name)[0].upper().removesuffix(".GGUF").replace(":", "-")
    return label if label.startswith(PROJECTOR_LABEL) else f"{PROJECTOR_LABEL}-{label}"


def stem_of(name: str) -> str:
    """What a file's name calls the model. It is empty for one like `mmproj-model-f16.gguf`."""
    file = _ENDING.sub("", PurePosixPath(joined(name)[0]).name.lower())
    return "-".join(re.findall(r"[a-z0-9]+", _NO_PART_OF_A_NAME.sub("", file)))


def begins(stem: str, start: str) -> bool:
    """A projector's name may stop short of its model's, as `gemma-3-4b` does of `gemma-3-4b-it`."""
    return not start or f"{stem}-".startswith(f"{start}-")


def projectors_for(model: str, names: Iterable[str]) -> list[str]:
    """The projectors among `names` that are not named for another model there, best first."""
    names = list(names)
    stem, folder = stem_of(model), PurePosixPath(model).parent
    stems = map(stem_of, models_by_label(names).values())
    others = {other for other in stems if not begins(stem, other)}

    def rank(name: str) -> tuple[bool, bool, bool, tuple[int, str]]:
        place = PurePosixPath(name).parent
        is_named = bool(stem) and stem_of(name) == stem
        return not is_named, place != folder, place not in folder.parents, _precision(name)

    return sorted((n for n in names if is_projector_name(n) and stem_of(n) not in others), key=rank)


def choose_projector(names: Iterable[str], wanted: str | None, source: str) -> str:
    """The file that is `wanted` by precision or by name, or else the one of the best precision."""
    names = list(names)
    for name in names:
        path = PurePosixPath(joined(name)[0].upper())
        if wanted and path.suffix == ".GGUF" and wanted.upper() in (str(path), path.name):
            return name  # even one that is not called mmproj
    projectors = sorted(filter(is_projector_name, names), key=_precision)
    if not projectors:
        raise UserError(f"{source} has no {wanted or 'mmproj file'}")
    if wanted:
        quant = canonical_quant(wanted)
        found = [name for name in projectors if quant in (quant_in(name), label_of(name))]
        if not found:
            raise UserError(f"{source} has no projector {wanted}; it has {', '.join(projectors)}")
        projectors = found
    if len(set(map(stem_of, projectors))) > 1:
        raise UserError(
            f"{source} has several projectors; add one as :FILE, of {', '.join(projectors)}"
        )
    return projectors[0]


def _precision(name: str) -> tuple[int, str]:
    quant = quant_in(name)
    return (*_PRECISIONS, quant).index(quant), name
