"""Lists and downloads a Hugging Face repository.

`hf_hub_download` throws away a partial file when it is interrupted, so the transfer is done here.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from caravan.errors import UserError
from caravan.store.cache import require_space
from caravan.store.copies import sha256_of
from caravan.store.progress import byte_bar

_LISTING_TIMEOUT_S = 15
_TRANSFER_TIMEOUT_S = 10.0
_ATTEMPTS_WITHOUT_PROGRESS = 3
_QUIET_BELOW_BYTES = 10_000_000


class Repository:
    """One commit of a repository, so that its files belong together."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        with self._explained_errors():
            info = self._api.model_info(name, revision=revision, timeout=_LISTING_TIMEOUT_S)
        self.commit = info.sha or revision or "main"
        listed = (file.rfilename for file in info.siblings or [])
        self.files = [file for file in listed if not {"", ".."} & set(file.split("/"))]

    def download(self, file: str, folder: Path) -> Path:
        """Fetch `file` to the same relative path in `folder`, continuing an earlier attempt."""
        path = folder / file
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other Hugging Face tools may have it already.
        if isinstance(held := try_to_load_from_cache(self.name, file, revision=self.commit), str):
            with suppress(OSError):
                path.hardlink_to(Path(held).resolve())
                return path

        url = hf_hub_url(self.name, file, revision=self.commit, endpoint=self._api.endpoint)
        with self._explained_errors():
            metadata = get_hf_file_metadata(url, timeout=_timeout_s(), endpoint=self._api.endpoint)
        if metadata.size is None:
            raise UserError(f"{self._api.endpoint} did not give the size of {self.name}/{file}")
        part = path.with_name(path.name + ".part")
        part.touch()
        require_space(folder, metadata.size - part.stat().st_size)
        with self._explained_errors():
            _transfer(url, part, metadata.size)
        if not _is_intact(part, metadata.size, metadata.etag or ""):
            part.unlink()
            raise UserError(f"{self.name}/{file} arrived damaged; run the command again")
        return part.rename(path)

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        name, endpoint = self.name, self._api.endpoint
        try:
            yield
        except GatedRepoError:
            raise UserError(
                f"{name} is gated: accept its terms at {endpoint}/{name}, then set HF_TOKEN"
            ) from None
        except RevisionNotFoundError:
            raise UserError(f"{name} has no revision {self._revision}") from None
        except RepositoryNotFoundError:
            raise UserError(
                f"model not found: {name} is neither a local path nor a repository at {endpoint} "
                "(a private one needs HF_TOKEN)"
            ) from None
        except HfHubHTTPError as error:
            status = error.response.status_code
            raise UserError(f"cannot get {name}: {endpoint} answered HTTP {status}") from None
        except Exception as error:
            if _is_disk_error(error):
                raise
            cause = " ".join(str(error).split()) or type(error).__name__
            raise UserError(f"cannot get {name} from {endpoint}: {cause}") from None


def _timeout_s() -> float:
    return float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or _TRANSFER_TIMEOUT_S)


def _is_disk_error(error: Exception) -> bool:
    # Which HTTP library raises the others depends on the version of huggingface_hub.
    return isinstance(error, OSError) and error.errno is not None


def _transfer(url: str, part: Path, size_bytes: int) -> None:
    failures = 0
    while (held_bytes := part.stat().st_size) < size_bytes:
        try:
            _append(url, part, held_bytes, size_bytes)
            failure: Exception = ConnectionError("the download ended early")
        except Exception as error:
            if _is_disk_error(error):
                raise
            failure = error
        failures = 0 if part.stat().st_size > held_bytes else failures + 1
        if failures == _ATTEMPTS_WITHOUT_PROGRESS:
            raise failure


def _append(url: str, part: Path, held_bytes: int, size_bytes: int) -> None:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if held_bytes:
        headers["Range"] = f"bytes={held_bytes}-"
    with get_session().stream(
        "GET", url, headers=headers, timeout=_timeout_s(), follow_redirects=True
    ) as response:
        if response.status_code not in (200, 206):
            raise ConnectionError(f"the download was answered with HTTP {response.status_code}")
        # A server that ignores the range sends the file from its start.
        position = held_bytes if response.status_code == 206 else 0
        quiet = size_bytes < _QUIET_BELOW_BYTES
        with (
            part.open("r+b") as file,
            byte_bar(f"Downloading {part.stem}", size_bytes, position, hidden=quiet) as bar,
        ):
            file.seek(position)
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))


def _is_intact(path: Path, size_bytes: int, etag: str) -> bool:
    if path.stat().st_size != size_bytes:
        return False
    # Only large files are tagged with their SHA-256.
    return not re.fullmatch(r"[0-9a-f]{64}", etag) or sha256_of(path) == etag
