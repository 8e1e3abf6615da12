"""Finds the MTP head that is published as a GGUF of its own, from names and headers alone."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import GgufFile, read_gguf, shard_names, shard_paths

ASSISTANT_ARCHITECTURE = "gemma4-assistant"  # it attends over its model's cache, and has none
_ASSISTANTS = {"gemma4": ASSISTANT_ARCHITECTURE}  # any other head has its model's architecture
_HEAD_FILE = re.compile(r"(^|/)mtp[-/][^/]*\.gguf$", re.IGNORECASE)
_FILE_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_ROLE_WORD = re.compile(r"[-._](mtp|assistant)(?![a-z0-9])")
_NAME_END = re.compile(r"[-._](?:ud-|i1-)?((?:[it]?q\d|b?fp?16|fp?32|(?:mx|nv)fp4)(?![a-z0-9]).*)")
_SIZE_WORD = re.compile(r"-[ae]?\d+(\.\d+)?[bm](?![a-z0-9])")
_RENAMED_TOKENS = 0.001  # a head's tokeniser may lack a few of its model's special tokens


def find_head(model_path: Path) -> Path | None:
    """The best head near the model that fits it. None too if the model holds its own."""
    return next((head for head in heads_near(model_path) if not misfit(model_path, head)), None)


def heads_near(model_path: Path) -> list[Path]:
    """The files whose names say that they are this model's head, best first."""
    folders = [model_path.parent]
    named, quant = _split(model_path.parent.name)
    if quant and named in ("", _split(model_path.name)[0]):  # a folder for each quantisation
        folders.append(model_path.parent.parent)
    found = []
    for folder in folders:
        with suppress(OSError):
            files = [*folder.glob("*"), *folder.glob("[Mm][Tt][Pp]/*")]
            names = heads_among((f.relative_to(folder).as_posix() for f in files), model_path.name)
            found += [folder / name for name in names if is_named_for(name, model_path.name)]
    return [head for head in found if head.is_file()]


def heads_among(names: Iterable[str], model_name: str) -> list[str]:
    """Any model's heads: of this one's quantisation, then Q8_0, then the nearest in bits."""
    wanted = _split(model_name)[1]

    def rank(name: str) -> tuple[bool, bool, int, int, str]:
        quant = _split(name)[1]
        bits = _bits(quant)
        return quant != wanted, quant != "q8_0", abs(bits - _bits(wanted)), -bits, name

    return sorted((n for n in names if _HEAD_FILE.search(n) and shard_names(n) == [n]), key=rank)


def is_named_for(name: str, model_name: str) -> bool:
    """llama.cpp's converter leaves the model's size out of a head's name."""
    model = _split(model_name)[0]
    return _split(name)[0] in (model, _SIZE_WORD.sub("", model))


def head_beside(model_path: Path) -> Path:
    """Where to put a head, whatever it was called, for `find_head` to find it."""
    return model_path.with_name(f"mtp-{_FILE_ENDING.sub('', model_path.name)}.gguf")


def head_architecture(model_path: Path) -> str | None:
    """What a separate head for this model must be. None if it holds its own."""
    shards = [read_gguf(shard) for shard in shard_paths(model_path)]
    if any(_has_mtp_block(shard.tensors) for shard in shards):
        return None
    architecture = str(shards[0].metadata.get("general.architecture"))
    return _ASSISTANTS.get(architecture, architecture)


def is_mtp_only(tensor_names: Collection[str]) -> bool:
    return _has_mtp_block(tensor_names) and not any(n.startswith("blk.0.") for n in tensor_names)


def misfit(model_path: Path, head_path: Path) -> str | None:
    """Why that file cannot be the model's head, if it cannot."""
    try:
        wanted = head_architecture(model_path)
        model, head = read_gguf(shard_paths(model_path)[0]), read_gguf(head_path)
    except LoadError as error:
        return str(error)
    if wanted is None:
        return "the model has an MTP block of its own"
    if (architecture := head.metadata.get("general.architecture")) != wanted:
        return f"its architecture is {architecture}, not {wanted}"
    keys = {"embedding_length": "embedding_length"}
    if wanted in _ASSISTANTS.values():  # it is narrower than its model, and reads that one's cache
        keys = {key: key for key in ("attention.key_length", "attention.key_length_swa")}
        keys["embedding_length_out"] = "embedding_length"
    elif not is_mtp_only(head.tensors):
        return "it is not an MTP head"
    for key, model_key in keys.items():
        if (size := _setting(head, key)) != (model_size := _setting(model, model_key)):
            return f"its {key} is {size}, not {model_size}"
    if not _share_vocabulary(model, head):
        return "it has another vocabulary"
    if any(tensor.offset >= head.size_bytes for tensor in head.tensors.values()):
        return "it is truncated"
    return None


def _has_mtp_block(tensor_names: Iterable[str]) -> bool:
    return any(".nextn." in name for name in tensor_names)


def _setting(file: GgufFile, key: str) -> object:
    return file.metadata.get(f"{file.metadata.get('general.architecture')}.{key}")


def _share_vocabulary(model: GgufFile, head: GgufFile) -> bool:
    ours, theirs = (file.metadata.get("tokenizer.ggml.tokens") for file in (model, head))
    if not (isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs)):
        return False
    return sum(a != b for a, b in zip(ours, theirs, strict=True)) <= _RENAMED_TOKENS * len(ours)


def _split(name: str) -> tuple[str, str]:
    """What a file's name calls the model, and its quantisation. Either may be empty."""
    stem = _ROLE_WORD.sub("", "-" + _FILE_ENDING.sub("", PurePosixPath(name).name).lower())
    end = _NAME_END.search(stem)
    return (stem[: end.start()], end[1]) if end else (stem, "")


def _bits(quant: str) -> int:
    digits = re.search(r"\d+", quant)
    return int(digits[0]) if digits else 8
