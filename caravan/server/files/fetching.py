"""Fetches a request's files from the hosts that the operator has listed, and from no other."""

import asyncio
import zlib
from collections.abc import Sequence
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from caravan.media.limits import MAX_FILE_BYTES
from caravan.server import limits
from caravan.server.files.sources import TOO_LARGE, FileSource

_HEADERS = {"accept-encoding": "gzip", "user-agent": "caravan"}
_REDIRECTS = (301, 302, 303, 307, 308)
_URL_SAFE = "%/?:@!$&'()*+,;=[]"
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


def _exact(text: str) -> URL:
    """aiohttp would undo escapes that it finds needless, and so break a signature of the URL."""
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https"):
        raise _FetchError("its URL redirects to one that is not http: or https:")
    if "@" in parts.netloc:
        raise _FetchError("its URL cannot have a user's name or a password")
    path, query = (quote(part, _URL_SAFE, errors="surrogateescape") for part in parts[2:4])
    authority = URL(text).raw_authority
    return URL.build(
        scheme=parts.scheme, authority=authority, path=path, query_string=query, encoded=True
    )


class Fetcher:
    """Downloads one request's files, under one deadline and one limit on bytes. Close it."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._due_s = asyncio.get_running_loop().time() + limits.FETCH_S
        self._left_bytes = limits.FETCHED_BYTES
        self._session = aiohttp.ClientSession(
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
        except aiohttp.ClientSSLError:
            cause = (
                "its URL's host has no certificate that the server trusts, or does not speak TLS"
            )
        except aiohttp.ClientConnectorError:
            cause = "the server cannot reach its URL's host"
        except (aiohttp.ClientError, OSError, ValueError, zlib.error):
            cause = "its URL could not be fetched"
        raise source.error(cause)

    async def _get(self, text: str) -> bytes:
        for _ in range(limits.REDIRECTS + 1):
            url = _exact(text)
            if not is_listed(url.raw_host or "", url.port, self._hosts):
                raise _FetchError(_NOT_LISTED)
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return await self._read(response)
                text = urljoin(str(url), response.headers["location"])
        raise _FetchError(f"its URL redirects more than {limits.REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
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
