"""Fills a shelf of the cache. The caller holds its lock, and may have waited for another process
that did the same work."""

from fnmatch import fnmatch
from pathlib import Path

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_names
from caravan.llama.sidecars import head_beside
from caravan.store.cache import Shelf, note_projector
from caravan.store.convert.checkpoint import SETTINGS_FILES, weight_files
from caravan.store.convert.converter import Converter
from caravan.store.gguf_names import canonical_quant, find_model, joined
from caravan.store.heads import download_head
from caravan.store.hub import Repository
from caravan.store.inspect import inspect_model
from caravan.store.projector_names import CONVERTED_LABEL, label_of, projectors_for

_SAFETENSORS = "safetensors"


def download_gguf(shelf: Shelf, repository: Repository, quant: str | None) -> Path:
    label, name = find_model(repository.files, quant, repository.name, repository.head_of)
    path = shelf.find(label)
    if path is None:
        folder = shelf.downloads(label, repository.commit)
        files = _download_all(repository, shard_names(name), folder)
        try:
            inspect_model(files[0])
        except UserError as error:
            shelf.discard_downloads(label)
            raise UserError(str(error).replace(str(folder), repository.name)) from None
        head = download_head(shelf, repository, files[0])
        path = shelf.publish(label, files, converted=False, head=head)
        projectors = projectors_for(name, repository.files)
        note_projector(path, label_of(projectors[0]) if projectors else "")
        shelf.discard_downloads(label)
        if head:
            shelf.discard_downloads(head_beside(path).name)
    shelf.remember(quant and canonical_quant(quant), label)
    return path


def convert_repository(shelf: Shelf, repository: Repository, quant: str | None) -> Path:
    if cached := shelf.find(quant and canonical_quant(quant)):
        return cached
    folder = _download_settings(shelf, repository)
    # Whatever cannot be converted is refused before its weights are fetched.
    converter = Converter(folder, repository.name, quant)
    if shelf.find(converter.quant) is None:
        _download_all(repository, weight_files(folder, repository.files), folder)
    path = _convert(shelf, converter, quant)
    shelf.discard_downloads(_SAFETENSORS)
    return path


def convert_folder(shelf: Shelf, folder: Path, source: str, quant: str | None) -> Path:
    """`source` names the model, in errors and in the GGUF."""
    return _convert(shelf, Converter(folder, source, quant), quant)


def download_projector(shelf: Shelf, repository: Repository, name: str) -> Path:
    label = label_of(name)
    if (path := shelf.find(label)) is None:
        files = _download_all(repository, [name], shelf.downloads(label, repository.commit))
        path = shelf.publish(label, files, converted=False)
        shelf.discard_downloads(label)
    return path


def convert_projector(shelf: Shelf, source: Repository | Path) -> Path:
    """Without its model, from a repository or a folder."""
    if cached := shelf.find(CONVERTED_LABEL):
        return cached
    folder = source if isinstance(source, Path) else _download_settings(shelf, source)
    name = str(source) if isinstance(source, Path) else source.name
    converter = Converter(folder, name, None)
    if not converter.has_projector:
        raise UserError(f"{name} has no projector")
    if isinstance(source, Repository):
        _download_all(source, weight_files(folder, source.files), folder)
    path = _convert_projector(shelf, converter)
    shelf.discard_downloads(_SAFETENSORS)
    return path


def _download_settings(shelf: Shelf, repository: Repository) -> Path:
    folder = shelf.downloads(_SAFETENSORS, repository.commit)
    settings = [f for f in repository.files if any(fnmatch(f, glob) for glob in SETTINGS_FILES)]
    _download_all(repository, settings, folder)
    return folder


def _convert_projector(shelf: Shelf, converter: Converter) -> Path:
    with shelf.scratch() as scratch:
        return shelf.publish(CONVERTED_LABEL, [converter.write_projector(scratch)], converted=True)


def _convert(shelf: Shelf, converter: Converter, quant: str | None) -> Path:
    path = shelf.find(converter.quant)
    if path is None:
        # Its weights are in the same safetensors, which are about to be deleted.
        if converter.has_projector and not shelf.find(CONVERTED_LABEL):
            _convert_projector(shelf, converter)
        with shelf.scratch() as scratch:
            path = shelf.publish(converter.quant, [converter.write(scratch)], converted=True)
        note_projector(path, CONVERTED_LABEL if converter.has_projector else "")
    shelf.remember(quant and canonical_quant(quant), converter.quant)
    return path


def _download_all(repository: Repository, files: list[str], folder: Path) -> list[Path]:
    pieces = (piece for file in files for piece in joined(file)[1])
    if missing := [piece for piece in pieces if piece not in repository.files]:
        raise UserError(f"{repository.name} is incomplete: it lacks {missing[0]}")
    return [repository.download(file, folder) for file in files]
