"""Turns what the user names as a LoRA adapter into a GGUF file that its model can have."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from gguf import GGMLQuantizationType, quants
from gguf.constants import GGML_QUANT_SIZES

from caravan.errors import UserError
from caravan.llama.adapter_file import check_adapter
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import GgufFile, read_gguf
from caravan.store.cache import ADAPTER_LABEL, SourceCache
from caravan.store.convert.checkpoint import ConversionError, malformed_input_errors
from caravan.store.convert.peft import (
    BASE_NAME_KEY,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    BaseLayout,
    PeftConverter,
)
from caravan.store.gguf_names import choose_model, models_by_label
from caravan.store.hub_names import HubName, read_hub_name
from caravan.store.inspect import read_whole
from caravan.store.sources import (
    cache_of_folder,
    check_name,
    hub_is_off,
    names_in,
    refuse_revision,
    without_download,
)

if TYPE_CHECKING:
    from caravan.store.hub import Repository

logger = logging.getLogger(__name__)


def layout_of(model: Path) -> BaseLayout:
    metadata = read_whole(model).metadata
    architecture = str(metadata.get("general.architecture"))
    heads = metadata.get(f"{architecture}.attention.head_count", 0)
    kv_heads = metadata.get(f"{architecture}.attention.head_count_kv", heads)
    return BaseLayout(architecture, int(np.max(heads)), int(np.max(kv_heads)))


def resolve_adapter(
    source: str,
    base: BaseLayout,
    *,
    offline: bool = False,
    download: bool = True,
    revision: str | None = None,
) -> Path:
    """The GGUF file for a file, a PEFT folder or an `org/repo[:FILE]`. Raises UserError.

    `offline` and `download` are as in `resolve_model`.
    """
    source = source.strip()
    check_name(source, "an adapter")
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.exists(path):
        refuse_revision(revision, path)
        if path.is_dir():
            return _from_peft_folder(path, base)
        if path.suffix in (".safetensors", ".json"):
            raise UserError(f"{path} is only part of an adapter; name its folder instead")
        if not path.is_file():
            raise UserError(f"{path} is not a GGUF file")
        return path
    if name := read_hub_name(source, revision):
        return _from_repository(name, base, offline or hub_is_off(), download)
    raise UserError(
        f"{source} was not found (expected a GGUF file, a PEFT folder or a Hugging Face org/repo)"
    )


def inspect_adapter(name: str, path: Path, model: Path) -> None:
    """Raises UserError unless the model can have it. Warns if it names another base."""
    header = read_whole(path)
    try:
        check_adapter(path, model)
    except LoadError as error:
        raise UserError(str(error)) from None
    _check_values(path, header)
    # Names are free text, and fine-tunes of one model often take each other's adapters.
    trained_on = str(header.metadata.get(BASE_NAME_KEY, "")).rstrip("/").rpartition("/")[2]
    served = str(read_gguf(model).metadata.get("general.name", ""))
    if trained_on and served and _letters(trained_on) != _letters(served):
        logger.warning(
            "Warning: the adapter %s was trained on %s, but its model is %s",
            *(name, trained_on, served),
        )


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _check_values(path: Path, header: GgufFile) -> None:
    """A NaN in the KV cache could reach the replies of other requests."""
    if not np.isfinite(header.metadata.get("adapter.lora.alpha", 0.0)):
        raise UserError("its alpha is NaN or infinity")
    for name, tensor in header.tensors.items():
        kind = GGMLQuantizationType(tensor.kind)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        size_bytes = tensor.values // block_values * block_bytes
        data = np.fromfile(path, np.uint8, size_bytes, offset=tensor.offset)
        with np.errstate(invalid="ignore"):
            if not np.isfinite(quants.dequantize(data, kind)).all():
                raise UserError(f"its {name} holds NaN or infinity")


def _converted_label(base: BaseLayout) -> str:
    return "-".join(map(str, (ADAPTER_LABEL, *base))).upper()


def _from_peft_folder(folder: Path, base: BaseLayout) -> Path:
    names = [file.name for file in folder.glob("*") if file.is_file()]
    _require_peft(str(folder), names)
    cache, label = cache_of_folder(folder, names), _converted_label(base)
    if cached := cache.find(label):
        return cached
    with cache.locked(), _explained_conversion():
        return cache.find(label) or _convert_peft(cache, PeftConverter(folder, base), label)


def _from_snapshot(wanted: str, base: BaseLayout, folder: Path) -> Path:
    names = names_in(folder)
    if (files := models_by_label(names)) and (wanted or PEFT_WEIGHTS not in names):
        return folder / files[choose_model(files, wanted or None, str(folder))]
    if wanted:
        raise UserError(f"{folder} has no {wanted}")
    return _from_peft_folder(folder, base)


def _from_repository(source: HubName, base: BaseLayout, offline: bool, download: bool) -> Path:
    name, wanted, revision = source.repository, source.quant or "", source.revision
    cache, converted = SourceCache(name, revision), _converted_label(base)
    downloaded = f"{ADAPTER_LABEL}-{wanted.upper() or 'GGUF'}"

    def find() -> Path | None:
        return (None if wanted else cache.find(converted)) or cache.find(downloaded)

    if cached := find():
        return cached
    if offline or not download:
        return without_download(source, offline, partial(_from_snapshot, wanted, base))

    from caravan.store.hub import Repository

    repository = Repository(name, revision)
    files = repository.files
    with cache.locked():
        if cached := find():  # another process was first
            return cached
        if wanted or (PEFT_WEIGHTS not in files and models_by_label(files)):
            return _download_gguf_adapter(cache, repository, wanted, downloaded)
        _require_peft(name, files)
        folder = cache.downloads(converted, repository.commit)
        repository.download(PEFT_CONFIG, folder)
        with _explained_conversion():
            converter = PeftConverter(folder, base)  # it refuses before the weights are fetched
            repository.download(PEFT_WEIGHTS, folder)
            path = _convert_peft(cache, converter, converted)
        cache.discard_downloads(converted)
        return path


def _download_gguf_adapter(
    cache: SourceCache, repository: "Repository", wanted: str, label: str
) -> Path:
    if not (files := models_by_label(repository.files)):
        raise UserError(f"{repository.name} has no GGUF file, so `:{wanted}` does not apply")
    name = files[choose_model(files, wanted or None, repository.name)]
    if b"adapter.type" not in repository.first_bytes(name):
        raise UserError(f"{repository.name}/{name} is not an adapter")
    file = repository.download(name, cache.downloads(label, repository.commit))
    path = cache.publish(label, [file], converted=False)
    cache.discard_downloads(label)
    return path


def _require_peft(source: str, names: list[str]) -> None:
    if PEFT_CONFIG not in names:
        raise UserError(f"{source} is not a PEFT adapter: it has no {PEFT_CONFIG}")
    if PEFT_WEIGHTS not in names:
        raise UserError(f"{source} has no {PEFT_WEIGHTS}; save it with safe_serialization=True")


def _convert_peft(cache: SourceCache, converter: PeftConverter, label: str) -> Path:
    with cache.scratch() as scratch:
        return cache.publish(label, [converter.write(scratch / "adapter.gguf")], converted=True)


@contextmanager
def _explained_conversion() -> Iterator[None]:
    try:
        with malformed_input_errors():
            yield
    except ConversionError as error:
        raise UserError(str(error)) from error.__cause__
