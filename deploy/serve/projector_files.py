"""Gets a model's projector onto this node, as its weights get there."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from caravan.config.schema import ModelConfig
from caravan.errors import UserError
from caravan.store.cache import noted_projector
from caravan.store.hub_names import read_hub_name
from caravan.store.projectors import (
    check_projector,
    find_projector,
    resolve_projector,
    warn_of_text_only,
)
from caravan.store.resolve import resolve_model

# Gets a file, given a name and revision for it, what finds it on any node, and the last resort.
FromAnywhere = Callable[[str, str | None, Callable[[], Path], Callable[[], Path]], Path]


class _AbsentError(UserError):
    """The model has no projector. The message is empty, unless a copy of one has failed."""


def fetch_projector(
    model: ModelConfig,
    path: Path,
    offline: bool,
    from_anywhere: FromAnywhere,
    *,
    required: bool = False,
) -> Path | None:
    """As `find_projector`, for a `model` as the user wrote it, whose file here is `path`."""
    source, mmproj = model.model.strip(), model.mmproj.strip()
    is_named = mmproj != "auto"
    if mmproj == "off" or (not is_named and noted_projector(path) == ""):
        return None
    # A repository or a folder may hold a model too, which the other nodes know by its plain name.
    name, revision = (mmproj, None) if is_named else (source, model.revision)
    if name == source or read_hub_name(name):
        name += " (projector)"
    if is_named:
        obtain = partial(resolve_projector, mmproj, offline=offline)
        locate = partial(obtain, download=False)
    else:
        find = partial(_find_own, source, model.revision, path, offline)
        obtain = partial(find, download=True, required=required)
        locate = partial(find, download=False, required=True)
    try:
        projector = from_anywhere(name, revision, locate, obtain)
        check_projector(projector, path)
        return projector
    except UserError as error:
        if not (cause := str(error).rstrip("; ")):
            return None
        if is_named or required:
            raise type(error)(f"cannot use the projector of {model.name}: {cause}") from None
        warn_of_text_only(source, cause)
        return None


def _find_own(
    source: str,
    revision: str | None,
    model: Path,
    offline: bool,
    *,
    download: bool,
    required: bool,
) -> Path:
    """On any node. `model` is a path on the node that asks."""
    if not model.is_file():
        model = resolve_model(source, offline=offline, download=False, revision=revision)
    found = find_projector(
        source,
        model,
        offline=offline,
        download=download,
        revision=revision,
        required=required,
    )
    if found is None:
        raise _AbsentError("")
    return found
