"""The models on offer: files on this machine that are loaded when a request names them."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from caravan.cluster.media import Modality
from caravan.config.schema import Config, name_of
from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import shard_names
from caravan.llama.projector_file import read_projector
from caravan.store.cache import ADAPTER_LABEL, COPY_LABEL
from caravan.store.gguf_names import is_sidecar
from caravan.store.inventory import list_cached
from caravan.store.ollama.listing import list_ollama_models
from caravan.store.projectors import find_projector

# Front ends poll the lists of models, and matching a projector reads its model's header.
_MODALITIES_TTL_S = 60


class Offer(NamedTuple):
    name: str
    path: Path
    source: str  # what `model` is in its settings


def offered_modalities(offer: Offer) -> frozenset[Modality]:
    """Those of the projector that it would be loaded with. This blocks."""
    return _modalities_of(offer, monotonic() // _MODALITIES_TTL_S)


@lru_cache(1024)
def _modalities_of(offer: Offer, period: float) -> frozenset[Modality]:
    with suppress(UserError, LoadError, OSError):
        if path := find_projector(
            offer.source, offer.path, offline=True, download=False, required=True
        ):
            return read_projector(path).modalities
    return frozenset()


def find_offers(config: Config) -> dict[str, Offer]:
    """By name. This blocks."""
    found = []
    if config.cached_models:
        for own in list_ollama_models():  # by name, so that its parameters come with it
            if not own.damaged:
                found.append(Offer(own.name.removesuffix(":latest"), own.path, own.name))
        for cached in list_cached():
            label = cached.name.rpartition(":")[2]
            is_model = not (cached.is_projector or cached.is_part)
            if is_model and not label.startswith((ADAPTER_LABEL, COPY_LABEL)):
                found.append(Offer(name_of(cached.name), cached.path, str(cached.path)))
    if config.models_dir:
        folder = Path(config.models_dir).expanduser().absolute()
        for path in sorted([*folder.glob("*/*"), *folder.glob("*")], key=lambda p: -len(p.parts)):
            name = path.relative_to(folder).as_posix()
            is_first = path.suffix.lower() == ".gguf" and shard_names(name)[0] == name
            if is_first and not is_sidecar(name) and path.is_file():
                found.append(Offer(name_of(str(path)), path, str(path)))
    return {offer.name: offer for offer in sorted(found, key=lambda offer: offer.name)}
