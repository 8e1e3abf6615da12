"""Gets the bytes of a request's files, and has an encoder lay each of them out."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import aclosing
from typing import Any, TypeVar

from caravan.cluster.media import Attachment, BadMediaError, MediaFile, MediaLayout
from caravan.server import limits
from caravan.server.files.fetching import Fetcher
from caravan.server.files.sources import FileSource
from caravan.server.generation.generation import RequestContext

T = TypeVar("T")
R = TypeVar("R")

_CONCURRENT_FILES = 4  # of each request


async def attach(
    sources: list[FileSource],
    context: RequestContext,
    salt: str,
    hosts: Sequence[str],
    threads: Executor,
) -> list[Attachment]:
    """One for each source. `salt` is the request's own, which follows its tenant's."""
    files = await _read(sources, hosts, threads)
    first: dict[tuple[str, str], tuple[MediaFile, FileSource]] = {}
    for file, source in zip(files, sources, strict=True):
        first.setdefault((file.kind, file.digest), (file, source))

    async def lay_out(found: tuple[MediaFile, FileSource]) -> MediaLayout:
        (file, source), tenant = found, context.tenant
        try:
            return await context.gateway.lay_out(
                context.model.key, file, tenant.name, tenant.salted(salt)
            )
        except BadMediaError as error:
            raise source.error(str(error)) from None

    layouts = dict(zip(first, await _map_concurrently(lay_out, first.values()), strict=True))
    attachments, tokens = [], 0
    for file, source in zip(files, sources, strict=True):
        key = file.kind, file.digest
        attachments.append(Attachment(first[key][0], layouts[key], source.field))
        if (tokens := tokens + layouts[key].n_tokens) > limits.FILE_TOKENS:
            most = f"{limits.FILE_TOKENS} tokens"
            raise source.error(f"the request's files together are over the limit of {most}")
    return attachments


def placeholders(sources: list[FileSource]) -> list[Attachment]:
    """One token for each file, so that a request can be checked before its encoder has answered."""
    return [Attachment(MediaFile(s.kind, b"", ""), MediaLayout((0,)), s.field) for s in sources]


async def _read(
    sources: list[FileSource], hosts: Sequence[str], threads: Executor
) -> list[MediaFile]:
    in_thread = asyncio.get_running_loop().run_in_executor
    urls = {s.text: s for s in reversed(sources) if s.base64_start is None}
    fetched = {}
    if urls:
        async with aclosing(Fetcher(hosts)) as fetcher:
            found = await _map_concurrently(fetcher.fetch, reversed(urls.values()))
        fetched = dict(zip(reversed(urls), found, strict=True))

    def read(source: FileSource) -> MediaFile:
        is_url = source.base64_start is None
        return MediaFile.of(source.kind, fetched[source.text] if is_url else source.decode())

    return await in_thread(threads, lambda: list(map(read, sources)))


async def _map_concurrently(
    work: Callable[[T], Coroutine[Any, Any, R]], items: Iterable[T]
) -> list[R]:
    """A few at a time. The first of the items to fail, in their order, ends the others."""
    semaphore = asyncio.Semaphore(_CONCURRENT_FILES)

    async def limited(item: T) -> R:
        async with semaphore:
            return await work(item)

    tasks = [asyncio.create_task(limited(item)) for item in items]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
