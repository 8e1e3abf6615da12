"""Downloads and converts into the cache.

The caller holds the source's lock, and may have waited for another process that did the same work.
"""

from fnmatch import fnmatch
from pathlib import Path

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_names
from caravan.llama.sidecars import head_beside
from caravan.store.cache import SourceCache, note_projector
from caravan.store.convert.checkpoint import SETTINGS_FILES, weight_files
from caravan.store.convert.converter import Converter
from caravan.store.gguf_names import canonical_quant, find_model, joined
from caravan.store.heads import download_head
from caravan.store.hub import Repository
from caravan.store.inspect import inspect_model
from caravan.store.projector_names import CONVERTED_LABEL, label_of, projectors_for

_SAFETENSORS = "safetensors"


def download_gguf(cache: SourceCache, repository: Repository, quant: str | None) -> Path:
    label, name = find_model(repository.files, quant, repository.name, repository.first_bytes)
    path = cache.find(label)
    if path is None:
        folder = cache.downloads(label, repository.commit)
        files = _download_all(repository, shard_names(name), folder)
        try:
            inspect_model(files[0])
        except UserError as error:
            cache.discard_downloads(label)
            raise UserError(str(error).replace(str(folder), repository.name)) from None
        head = download_head(cache, repository, files[0])
        path = cache.publish(label, files, converted=False, head=head)
        projectors = projectors_for(name, repository.files)
        note_projector(path, label_of(projectors[0]) if projectors else "")
        cache.discard_downloads(label)
        if head:
            cache.discard_downloads(head_beside(path).name)
    cache.remember(quant and canonical_quant(quant), label)
    return path


def convert_repository(cache: SourceCache, repository: Repository, quant: str | None) -> Path:
    if cached := cache.find(quant and canonical_quant(quant)):
        return cached
    folder = _download_settings(cache, repository)
    # Whatever cannot be converted is refused before its weights are fetched.
    converter = Converter(folder, repository.name, quant)
    if cache.find(converter.quant) is None:
        _download_all(repository, weight_files(folder, repository.files), folder)
    path = _convert(cache, converter, quant)
    cache.discard_downloads(_SAFETENSORS)
    return path


def convert_folder(cache: SourceCache, folder: Path, source: str, quant: str | None) -> Path:
    """`source` names the model, in errors and in the GGUF."""
    return _convert(cache, Converter(folder, source, quant), quant)


def download_projector(cache: SourceCache, repository: Repository, name: str) -> Path:
    label = label_of(name)
    if (path := cache.find(label)) is None:
        files = _download_all(repository, [name], cache.downloads(label, repository.commit))
        path = cache.publish(label, files, converted=False)
        cache.discard_downloads(label)
    return path


def convert_projector(cache: SourceCache, source: Repository | Path) -> Path:
    """Without its model, from a repository or a folder."""
    if cached := cache.find(CONVERTED_LABEL):
        return cached
    folder = source if isinstance(source, Path) else _download_settings(cache, source)
    name = str(source) if isinstance(source, Path) else source.name
    converter = Converter(folder, name, None)
    if not converter.has_projector:
        raise UserError(f"{name} has no projector")
    if isinstance(source, Repository):
        _download_all(source, weight_files(folder, source.files), folder)
    path = _convert_projector(cache, converter)
    cache.discard_downloads(_SAFETENSORS)
    return path


def _download_settings(cache: SourceCache, repository: Repository) -> Path:
    folder = cache.downloads(_SAFETENSORS, repository.commit)
    settings = [f for f in repository.files if any(fnmatch(f, glob) for glob in SETTINGS_FILES)]
    _download_all(repository, settings, folder)
    return folder


def _convert_projector(cache: SourceCache, converter: Converter) -> Path:
    with cache.scratch() as scratch:
        return cache.publish(CONVERTED_LABEL, [converter.write_projector(scratch)], converted=True)


def _convert(cache: SourceCache, converter: Converter, quant: str | None) -> Path:
    path = cache.find(converter.quant)
    if path is None:
        # Its weights are in the same safetensors, which are about to be deleted.
        if converter.has_projector and not cache.find(CONVERTED_LABEL):
            _convert_projector(cache, converter)
        with cache.scratch() as scratch:
            path = cache.publish(converter.quant, [converter.write(scratch)], converted=True)
        note_projector(path, CONVERTED_LABEL if converter.has_projector else "")
    cache.remember(quant and canonical_quant(quant), converter.quant)
    return path


def _download_all(repository: Repository, files: list[str], folder: Path) -> list[Path]:
    pieces = (piece for file in files for piece in joined(file)[1])
    if missing := [piece for piece in pieces if piece not in repository.files]:
        raise UserError(f"{repository.name} is incomplete: it lacks {missing[0]}")
    return [repository.download(file, folder) for file in files]
