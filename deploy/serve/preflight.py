"""Gets a model's files onto this node and checks them, before anything slow is started.

A file is this node's own, a copy of another node's, or a download, in that order.
"""

import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from caravan.config.errors import dotted
from caravan.config.pools import EncoderConfig, PoolConfig, ScalingConfig
from caravan.config.schema import AdapterConfig, AliasConfig, Config, ModelConfig
from caravan.deploy.serve.ollama_defaults import with_ollama_defaults
from caravan.deploy.serve.projector_files import fetch_projector
from caravan.errors import HubOutageError, UserError
from caravan.llama.errors import LoadError
from caravan.store.adapters import inspect_adapter, layout_of, resolve_adapter
from caravan.store.cache import ADAPTER_LABEL
from caravan.store.hub_names import read_hub_name
from caravan.store.inspect import check_draft, has_deepstack, inspect_model, warn_of_unfit_heads
from caravan.store.ollama.manifests import is_blob
from caravan.store.projectors import has_projector
from caravan.store.resolve import resolve_model

# For a model that may turn out to have a projector. It takes nothing until a file comes.
_JUST_IN_CASE = EncoderConfig(replicas=ScalingConfig(min=0, max=1), gpus=0)

logger = logging.getLogger(__name__)


def fetch(pool: PoolConfig, offline: bool) -> Path:
    """The model's file on this node: its own, a copy of another node's, or one from the hub."""
    resolve = partial(resolve_model, pool.model, offline=offline, revision=pool.revision)
    return _from_anywhere(pool.model.strip(), pool.revision, locator(pool, offline), resolve)


def locator(pool: PoolConfig, offline: bool) -> Callable[[], Path]:
    """Finds the model on whichever node calls it, and downloads nothing."""
    return partial(
        resolve_model, pool.model, offline=offline, revision=pool.revision, download=False
    )


def _fetch_adapter(adapter: AdapterConfig, model: Path, offline: bool) -> Path:
    """Its GGUF file on this node, found as a model's is, and checked against the model."""
    source = adapter.model.strip()
    resolve = partial(
        resolve_adapter, source, layout_of(model), offline=offline, revision=adapter.revision
    )
    # A repository may hold a model too, which the other nodes know by its plain name.
    is_shared_name = read_hub_name(source) is not None
    try:
        path = _from_anywhere(
            f"{source}:{ADAPTER_LABEL}" if is_shared_name else source,
            adapter.revision,
            partial(resolve, download=False),
            resolve,
        )
        inspect_adapter(adapter.name, path, model)
    except UserError as error:
        raise type(error)(f"cannot use the adapter {adapter.name}: {error}") from None
    return path


def _fetch_projector(model: ModelConfig, path: Path, offline: bool) -> Path | None:
    """Where an encoder pool counts on it, an outage of the hub is an error even for `auto`."""
    is_asked_for = model.projector or model.encoder
    is_required = model.encoder_pool not in (None, _JUST_IN_CASE) or bool(is_asked_for)
    try:
        found = fetch_projector(model, path, offline, _from_anywhere, required=is_required)
    except UserError as error:
        if is_asked_for or isinstance(error, HubOutageError):
            raise
        logger.warning("Warning: %s takes text only: %s", model.name, error)
        return None
    if found is None and model.encoder:
        raise UserError(f"{model.name} has no projector, so encoder is of no use: set mmproj")
    return found


def with_expected_projectors(config: Config) -> Config:
    """For a config that is placed before its files are fetched: says which models get encoders."""

    def settled(model: ModelConfig) -> ModelConfig:
        if model.mmproj == "off" or model.encoder:
            return model
        if model.task in ("embed", "rerank"):
            return model.without_projector()
        source, revision = model.model.strip(), model.revision
        found = has_projector(source, model.mmproj, offline=config.offline, revision=revision)
        if found is False:
            return model.without_projector()
        # Where the user divides the GPUs, a part that is idle now may be meant for a target.
        usual = EncoderConfig(gpus=None if model.gpus is None else 0)
        return model.expecting_projector(usual if found else _JUST_IN_CASE)

    models = [settled(_with_mmproj_default(model, config)) for model in config.models]
    return config.model_copy(update={"models": models})


def _with_mmproj_default(model: ModelConfig, config: Config) -> ModelConfig:
    if config.mmproj_auto or model.projector:
        return model
    if model.encoder:
        raise UserError(f"mmproj_auto is off, so encoder is of no use to {model.name}: set mmproj")
    return model.without_projector()


def with_templates(model: ModelConfig) -> ModelConfig:
    """The result names template files that this node has."""
    found = model.model_copy(deep=True)
    for section in _sections(found):
        if section.chat_template:
            locate = partial(_template_file, section.chat_template)
            section.chat_template = str(_from_any_node(section.chat_template, locate))
    return found


def claim_files(config: Config) -> None:
    """Has every node use the very bytes that this one has, given a config `with_local_files`."""
    from caravan.deploy.serve.peers import claim

    for model in config.models:
        templates = [section.chat_template for section in _sections(model)]
        adapters = [adapter.model for adapter in model.adapters]
        helpers = model.draft and model.draft.model, model.projector
        for path in (model.model, *helpers, *templates, *adapters):
            if path:
                claim(path)


def _from_anywhere(
    source: str, revision: str | None, locate: Callable[[], Path], obtain: Callable[[], Path]
) -> Path:
    """`locate` looks on one node. `obtain` is the last resort, and says what is wrong."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return obtain()
    from caravan.deploy.serve.peers import Peers

    peers = Peers(source, revision, locate)
    if path := peers.find():
        return path
    if peers.failure and os.path.exists(os.path.expanduser(source)):  # but with other contents
        raise UserError(peers.failure)
    peers.fetcher()  # so that a node which needs only a part of it waits for this one
    try:
        path = obtain()
    except UserError as error:
        raise type(error)(f"{peers.failure}; {error}" if peers.failure else str(error)) from None
    peers.note_original()
    return path


def _from_any_node(source: str, locate: Callable[[], Path]) -> Path:
    """Finds a file that cannot be downloaded, on this node or another."""
    return _from_anywhere(source, None, locate, locate)


def _sections(model: ModelConfig) -> list[ModelConfig | AliasConfig]:
    return [model, *model.aliases]


def _template_file(template: str) -> Path:
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(template))):
        raise UserError(f"chat_template {template} is not a file")
    return Path(path)


def on_this_node(model: ModelConfig, offline: bool) -> ModelConfig:
    """Fetches and checks a model and its other files. The result has paths, and a task."""
    path = fetch(model, offline)
    task = inspect_model(path) if model.task == "auto" else model.task
    warn_of_unfit_heads(path)
    found = model.model_copy(deep=True, update={"model": str(path), "revision": None, "task": task})
    source = model.model.strip()
    # A blob that is named by its path, even another node's, is a file like any other.
    if is_blob(path) and not is_blob(Path(source)):
        found = with_ollama_defaults(source, found, _from_any_node)
    if unused := found.unused_setting():
        raise UserError(f"{model.name} does not generate text, so {dotted(unused)} is of no use")
    _check_stages(found, path)
    return with_other_files(model, found, offline)


def with_other_files(model: ModelConfig, found: ModelConfig, offline: bool) -> ModelConfig:
    """Completes `found`, which has the path and the task of `model`, with the other paths."""
    path = Path(found.model)
    projector = _fetch_projector(model, path, offline) if found.task == "generate" else None
    found.mmproj = str(projector or "off")
    if projector and _most_stages(found) > 1 and has_deepstack(path):
        raise UserError(
            f"{model.name} cannot run in stages with its projector, which has deepstack layers: "
            "set mmproj to off"
        )
    if found.draft:
        draft_path = fetch(found.draft, offline)
        check_draft(path, draft_path)
        found.draft.model, found.draft.revision = str(draft_path), None
    for adapter in found.adapters:
        adapter.model, adapter.revision = str(_fetch_adapter(adapter, path, offline)), None
    return found


def _most_stages(model: ModelConfig) -> int:
    """The most stages that the user has asked for in any of the model's pools."""
    return max(pool.stages or 1 for pool in model.target_pools())


def _check_stages(model: ModelConfig, path: Path) -> None:
    if (stages := _most_stages(model)) == 1:
        return
    from caravan.llama.slicing import layer_table

    if model.task != "generate":
        raise UserError(f"{model.name} does not generate text, so it cannot run in stages")
    try:
        most = len(layer_table(path).cuts) + 1
    except LoadError as error:
        raise UserError(str(error)) from None
    if stages > most:
        raise UserError(f"{model.name} can be cut into {most} stages at most, not {stages}")


def with_local_files(config: Config) -> Config:
    for model in config.models:
        if model.drafter:
            _check_drafter(model.drafter)
    models = [with_templates(model) for model in config.models]  # before any download
    models = [on_this_node(_with_mmproj_default(model, config), config.offline) for model in models]
    return config.model_copy(update={"models": models})


def _check_drafter(drafter: str) -> None:
    sys.path.insert(0, os.getcwd())  # as Ray does for the target
    try:
        pkgutil.resolve_name(drafter)
    except Exception as error:
        raise UserError(f"cannot load the drafter {drafter}: {error}") from None
    finally:
        sys.path.remove(os.getcwd())
