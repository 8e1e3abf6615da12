"""Fills a shelf of the cache. The caller holds its lock, and may have waited for another process
that did the same work."""

from fnmatch import fnmatch
from pathlib import Path

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_names
from caravan.llama.sidecars import head_beside
from caravan.store.cache import Shelf
from caravan.store.convert.checkpoint import SETTINGS_FILES, weight_files
from caravan.store.convert.converter import Converter
from caravan.store.gguf_names import canonical_quant, find_model, joined
from caravan.store.heads import download_head
from caravan.store.hub import Repository
from caravan.store.inspect import inspect_model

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
        shelf.discard_downloads(label)
        if head:
            shelf.discard_downloads(head_beside(path).name)
    shelf.remember(quant and canonical_quant(quant), label)
    return path


def convert_repository(shelf: Shelf, repository: Repository, quant: str | None) -> Path:
    if cached := shelf.find(quant and canonical_quant(quant)):
        return cached
    folder = shelf.downloads(_SAFETENSORS, repository.commit)
    settings = [f for f in repository.files if any(fnmatch(f, glob) for glob in SETTINGS_FILES)]
    _download_all(repository, settings, folder)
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


def _convert(shelf: Shelf, converter: Converter, quant: str | None) -> Path:
    path = shelf.find(converter.quant)
    if path is None:
        with shelf.scratch() as scratch:
            path = shelf.publish(converter.quant, [converter.write(scratch)], converted=True)
    shelf.remember(quant and canonical_quant(quant), converter.quant)
    return path


def _download_all(repository: Repository, files: list[str], folder: Path) -> list[Path]:
    pieces = (piece for file in files for piece in joined(file)[1])
    if missing := [piece for piece in pieces if piece not in repository.files]:
        raise UserError(f"{repository.name} is incomplete: it lacks {missing[0]}")
    return [repository.download(file, folder) for file in files]
