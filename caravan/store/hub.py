"""Lists and downloads a Hugging Face repository.

`hf_hub_download` throws away a partial file when it is interrupted, so the transfer is done here.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import (
    HfApi,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)
from tqdm import tqdm

from caravan.errors import HubOutageError, UnknownSourceError, UserError
from caravan.store.cache import require_space
from caravan.store.gguf_names import joined
from caravan.store.progress import byte_bar
from caravan.store.retries import describe, is_transient, with_retries

_LISTING_TIMEOUT_S = 15
_QUICK_TIMEOUT_S = 5
_TRANSFER_TIMEOUT_S = 10.0
_RANGE_BYTES = 8 << 30  # the hub refuses to send a very large file in one response
_HEAD_BYTES = 1 << 16
_QUIET_BELOW_BYTES = 10_000_000


class _Remote(NamedTuple):
    url: str
    size_bytes: int
    etag: str


class Repository:
    """One commit of a repository, so that its files belong together.

    With `quick`, the hub gets one short try at the listing, for a caller that can do without it.
    """

    def __init__(self, name: str, revision: str | None, *, quick: bool = False) -> None:
        self.name, self._revision = name, revision
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        timeout_s = _QUICK_TIMEOUT_S if quick else _LISTING_TIMEOUT_S
        ask = partial(self._api.model_info, name, revision=revision, timeout=timeout_s)
        with self._explained_errors():
            info = ask() if quick else with_retries(ask)
        self.commit = info.sha or revision or "main"
        listed = (file.rfilename for file in info.siblings or [])
        self.files = [file for file in listed if not {"", ".."} & set(file.split("/"))]

    def download(self, file: str, folder: Path) -> Path:
        """Fetch `file` to the same relative path in `folder`, continuing an earlier attempt.

        The first of a file's `.partNofM` pieces stands for all of them, which are joined.
        """
        whole, pieces = joined(file)
        path = folder / whole
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other Hugging Face tools may have it already.
        if isinstance(held := try_to_load_from_cache(self.name, whole, revision=self.commit), str):
            with suppress(OSError):
                path.hardlink_to(Path(held).resolve())
                return path

        remotes = list(map(self._find, pieces))
        *starts, size_bytes = accumulate((remote.size_bytes for remote in remotes), initial=0)
        part = path.with_name(path.name + ".part")
        part.touch()
        require_space(folder, size_bytes - part.stat().st_size)
        held_bytes, quiet = part.stat().st_size, size_bytes < _QUIET_BELOW_BYTES
        with (
            self._explained_errors(),
            byte_bar(f"Downloading {path.name}", size_bytes, held_bytes, hidden=quiet) as bar,
        ):
            for remote, start in zip(remotes, starts, strict=True):
                while part.stat().st_size < start + remote.size_bytes:
                    with_retries(
                        partial(_append, remote, part, start, bar), lambda: part.stat().st_size
                    )
        if part.stat().st_size != size_bytes or not all(
            map(partial(_is_intact, part), remotes, starts)
        ):
            part.unlink()
            raise UserError(f"{self.name}/{file} arrived damaged; run the command again")
        return part.rename(path)

    def first_bytes(self, file: str) -> bytes:
        """Its first bytes, which say what it is."""

        def read() -> bytes:
            with _get(self._url(file), 0, _HEAD_BYTES) as response:
                return bytes(next(response.iter_bytes(_HEAD_BYTES), b""))

        with self._explained_errors():
            return with_retries(read)

    def _url(self, file: str) -> str:
        return hf_hub_url(self.name, file, revision=self.commit, endpoint=self._api.endpoint)

    def _find(self, file: str) -> _Remote:
        url, endpoint = self._url(file), self._api.endpoint
        with self._explained_errors():
            found = with_retries(
                partial(get_hf_file_metadata, url, timeout=_timeout_s(), endpoint=endpoint)
            )
        if found.size is None:
            raise UserError(f"{endpoint} did not give the size of {self.name}/{file}")
        return _Remote(url, found.size, found.etag or "")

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
            raise UnknownSourceError(
                f"model not found: {name} is neither a local path nor a repository at {endpoint} "
                "(a private one needs HF_TOKEN)"
            ) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno is not None and not is_transient(error):
                raise  # of the disk, which the cache explains
            kind = HubOutageError if is_transient(error) else UserError
            raise kind(f"cannot get {name} from {endpoint}: {describe(error)}") from None


def _timeout_s() -> float:
    return float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or _TRANSFER_TIMEOUT_S)


@contextmanager
def _get(url: str, start: int, end: int) -> Iterator[Any]:
    headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}
    with get_session().stream(
        "GET",
        url,
        headers=build_hf_headers() | headers,
        timeout=_timeout_s(),
        follow_redirects=True,
    ) as response:
        hf_raise_for_status(response)
        yield response


def _append(remote: _Remote, part: Path, start: int, bar: "tqdm[Any]") -> None:
    """One range of the file that begins at `start` of `part`."""
    held_bytes = part.stat().st_size - start
    end = min(remote.size_bytes, held_bytes + _RANGE_BYTES)
    with _get(remote.url, held_bytes, end) as response, part.open("r+b") as file:
        # A server that ignores the range sends the file from its start.
        file.seek(start + held_bytes * (response.status_code == 206))
        for chunk in response.iter_bytes():
            file.write(chunk)
            bar.update(file.tell() - bar.n)
        if file.tell() < start + end:
            raise ConnectionError("the download ended early")


def _is_intact(part: Path, remote: _Remote, start: int) -> bool:
    if not re.fullmatch(r"[0-9a-f]{64}", remote.etag):  # only large files are tagged with a SHA-256
        return True
    digest = hashlib.sha256()
    with part.open("rb") as file:
        file.seek(start)
        for left_bytes in range(remote.size_bytes, 0, -(1 << 20)):
            digest.update(file.read(min(left_bytes, 1 << 20)))
    return digest.hexdigest() == remote.etag
