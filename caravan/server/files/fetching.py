"""Fetches a request's files from the hosts that the operator has listed, and from no other."""

import asyncio
import zlib
from collections.abc import Sequence
from typing import Any

import aiohttp

from caravan.media.limits import MAX_FILE_BYTES
from caravan.server import limits
from caravan.server.files.sources import TOO_LARGE, FileSource

_HEADERS = {"accept-encoding": "gzip", "user-agent": "caravan"}
_NOT_LISTED = (
    "its URL is on a host that the server's setting media_hosts does not list, or redirects to "
    "one. Send the file itself, as base64"
)


class _FetchError(Exception):
    """Its message is for the client."""


def is_listed(host: str, port: int | None, hosts: Sequence[str]) -> bool:
    """`hosts` are as `Config.media_hosts` has them. One without a port has only 80 and 443."""
    host = f"[{host}]" if ":" in host else host.lower().removesuffix(".")
    spellings = [f"{host}:{port}", *([host] if port in (80, 443) else [])]
    return any(
        spelling.endswith(entry[1:]) if entry.startswith("*.") else spelling == entry
        for entry in hosts
        for spelling in spellings
    )


class _ListedConnector(aiohttp.TCPConnector):
    """Every request passes here, each redirect's too, with its URL as aiohttp will use it."""

    def __init__(self, hosts: Sequence[str]) -> None:
        super().__init__()
        self._listed = hosts

    async def connect(
        self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any
    ) -> aiohttp.connector.Connection:
        url = req.url
        if not is_listed(url.raw_host or "", url.port, self._listed):
            raise _FetchError(_NOT_LISTED)
        if "authorization" in req.headers:
            raise _FetchError("its URL cannot have a user's name or a password")
        return await super().connect(req, *args, **kwargs)


class Fetcher:
    """For one request, whose files share a deadline and a limit on their bytes. Close it."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._due_s = asyncio.get_running_loop().time() + limits.FETCH_S
        self._left_bytes = limits.FETCHED_BYTES
        self._session = aiohttp.ClientSession(
            connector=_ListedConnector(hosts),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
            auto_decompress=False,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def fetch(self, source: FileSource) -> bytes:
        """No error quotes the URL, which may be signed, or anything that its host has sent."""
        try:
            async with asyncio.timeout_at(self._due_s):
                return await self._get(source.text)
        except _FetchError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"the request's URLs took over the limit of {limits.FETCH_S:g} s to fetch"
        except aiohttp.TooManyRedirects:
            cause = f"its URL redirects more than {limits.REDIRECTS} times"
        except (aiohttp.ClientError, OSError, ValueError, zlib.error):
            cause = "its URL could not be fetched"
        raise source.error(cause)

    async def _get(self, url: str) -> bytes:
        async with self._session.get(url, max_redirects=limits.REDIRECTS + 1) as response:
            if response.status != 200:
                raise _FetchError(f"its URL answered with status {response.status}")
            if (response.content_length or 0) > MAX_FILE_BYTES:
                raise _FetchError(TOO_LARGE)
            pieces, size_bytes = [], 0
            async for piece in response.content.iter_any():
                pieces.append(piece)
                self._count(size_bytes := size_bytes + len(piece), len(piece))
        data = await asyncio.to_thread(b"".join, pieces)
        if response.headers.get("content-encoding", "").lower() == "gzip":
            inflate = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress
            data = await asyncio.to_thread(inflate, data, MAX_FILE_BYTES + 1)
            self._count(len(data), len(data) - size_bytes)
        return data

    def _count(self, file_bytes: int, new_bytes: int) -> None:
        self._left_bytes -= new_bytes
        if file_bytes > MAX_FILE_BYTES:
            raise _FetchError(TOO_LARGE)
        if self._left_bytes < 0:
            most = f"{limits.FETCHED_BYTES} bytes"
            raise _FetchError(f"the request's URLs together are over the limit of {most}")
