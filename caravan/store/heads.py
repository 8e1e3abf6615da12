"""Downloads a model's MTP head. A model serves without one, so no failure here is an error."""

import logging
from pathlib import Path

from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import architecture_in
from caravan.llama.sidecars import head_architecture, head_beside, heads_among, is_named_for, misfit
from caravan.store.cache import SourceCache
from caravan.store.gguf_names import models_by_label
from caravan.store.hub import Repository

_MTP_SETTING = b".nextn_predict_layers"

logger = logging.getLogger(__name__)


def download_head(cache: SourceCache, repository: Repository, model: Path) -> Path | None:
    """A head that fits `model`, among the cache's downloads. One that broke off stays there."""
    label = head_beside(model).name
    if not (names := _candidates(repository.files, model.name)):
        cache.discard_downloads(label)
        return None
    try:
        folder = cache.downloads(label, repository.commit)
        if name := _choose(repository, names, model):
            head = repository.download(name, folder)
            if not (reason := misfit(model, head)):
                return head
            logger.warning("%s is left out: %s", name, reason.replace(str(folder), repository.name))
        cache.discard_downloads(label)
    except (UserError, LoadError, OSError) as error:
        logger.warning("%s has no MTP head until `caravan pull` gets it: %s", model.name, error)
    return None


def resume_head(cache: SourceCache, name: str, revision: str | None, model: Path) -> None:
    """Finishes an interrupted download of a cached model's head, or else asks the hub nothing."""
    label = head_beside(model).name
    if not cache.has_downloads(label):
        return
    try:
        with cache.locked():
            if head := download_head(cache, Repository(name, revision), model):
                cache.add_head(model, head)
                cache.discard_downloads(label)
    except UserError as error:
        logger.warning("%s still has no MTP head: %s", model.name, error)


def _candidates(files: list[str], model_name: str) -> list[str]:
    """A head that is named for none of the repository's models may be this one's."""
    heads, models = heads_among(files, model_name), models_by_label(files).values()
    named = [head for head in heads if is_named_for(head, model_name)]
    return named or [head for head in heads if not any(is_named_for(head, m) for m in models)]


def _choose(repository: Repository, names: list[str], model: Path) -> str | None:
    """The file that is a head for this model, judged by the settings in its first bytes."""
    if (architecture := head_architecture(model)) is None:
        return None
    for name in names:
        start = repository.first_bytes(name)
        if architecture_in(start) == architecture and _MTP_SETTING in start:
            return name
    logger.warning("%s is left out: it is not an MTP head for %s", names[0], model.name)
    return None
