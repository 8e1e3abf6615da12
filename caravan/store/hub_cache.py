"""Finds what other Hugging Face tools have downloaded, for when the hub may not be asked."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import CacheNotFound, constants, scan_cache_dir

from caravan.errors import UnknownSourceError, UserError
from caravan.store.hub_names import HubName


def from_hub_cache(name: HubName, take: Callable[[Path], Path]) -> Path:
    """What `take` makes of the first snapshot of the repository that it does not refuse.

    A snapshot has only the files that were asked for at its commit, so an older one may hold a
    quantisation that the newest lacks.
    """
    causes = []
    for folder in _snapshots(name):
        try:
            return take(folder)
        except UserError as error:
            causes.append(str(error).replace(str(folder), name.repository))
    detail = f" (in Hugging Face's cache, {causes[0]})" if causes else ""
    wanted = f"{name.repository}:{name.quant}" if name.quant else name.repository
    raise UnknownSourceError(
        f"{wanted} is not in the model cache, and downloads are off (offline){detail}"
    )


def _snapshots(name: HubName) -> list[Path]:
    try:
        repositories = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except (CacheNotFound, OSError, ValueError):
        return []
    revisions = [
        revision
        for repository in repositories
        if (repository.repo_type, repository.repo_id.lower()) == ("model", name.repository.lower())
        for revision in repository.revisions
    ]
    revisions.sort(key=lambda revision: (bool(revision.refs), revision.last_modified), reverse=True)
    if name.revision:
        found = [r for r in revisions if name.revision in (*r.refs, r.commit_hash)]
    else:  # a branch's earlier commits have lost their reference
        found = [r for r in revisions if "main" in r.refs or not r.refs]
    return [revision.snapshot_path for revision in found]
