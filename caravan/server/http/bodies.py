"""Reads requests' bodies within deadlines, and only so many bytes of them at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from starlette.requests import Request

from caravan.server import limits
from caravan.server.dialects.body import check_size
from caravan.server.errors import ApiError

_COMPRESSIONS = ("br", "deflate", "gzip", "zstd")
_SMALL_BYTES = 64 << 10  # the HTTP server has buffered as much already, so these reserve nothing
# While other bodies wait for memory, those that have reserved some must meet these stricter limits.
_CONTENDED_SILENCE_S, _CONTENDED_BYTES_PER_S = 2.0, 256 << 10


class _Upload:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self._timeout = timeout
        self._now_s = asyncio.get_running_loop().time
        self._started_s = self._heard_s = self._now_s()
        self.size_bytes = 0

    def add(self, size_bytes: int) -> None:
        self.size_bytes, self._heard_s = self.size_bytes + size_bytes, self._now_s()

    def set_deadline(self, *, contended: bool) -> None:
        silence_s = _CONTENDED_SILENCE_S if contended else limits.CLIENT_SILENCE_S
        rate = _CONTENDED_BYTES_PER_S if contended else limits.LEAST_BODY_BYTES_PER_S
        if not self._timeout.expired():
            due_s = min(self._heard_s, self._started_s + self.size_bytes / rate)
            self._timeout.reschedule(due_s + silence_s)


class _Reservation:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.granted = asyncio.get_running_loop().create_future()


class BodyReader:
    def __init__(self) -> None:
        self._free_bytes = limits.READING_BYTES
        self._waiting: list[_Reservation] = []
        self._uploads: set[_Upload] = set()  # those with a reservation

    @contextlib.asynccontextmanager
    async def read(
        self, request: Request, most_bytes: int = limits.BODY_BYTES
    ) -> AsyncIterator[tuple[bytes, Callable[[], None]]]:
        """Yields the body, and a function that frees its reservation before the block ends."""
        if request.headers.get("content-encoding", "").lower() in _COMPRESSIONS:
            raise ApiError("A compressed body is not supported", "Content-Encoding", status=415)
        declared = request.headers.get("content-length", "")
        size_bytes = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        check_size(size_bytes or 0, most_bytes)
        chunks: list[bytes] = []
        stream = request.stream()
        if (size_bytes or 0) <= _SMALL_BYTES and await self._receive(
            stream, chunks, most_bytes, small=True
        ):
            yield b"".join(chunks), lambda: None
            return
        reservation = _Reservation(size_bytes or most_bytes)
        self._waiting.append(reservation)
        try:
            self._admit()
            await asyncio.shield(reservation.granted)
            await self._receive(stream, chunks, most_bytes, small=False)
            is_huge = sum(map(len, chunks)) > limits.BODY_BYTES
            chunks[:] = [await asyncio.to_thread(b"".join, chunks) if is_huge else b"".join(chunks)]
            self._shrink(reservation, len(chunks[0]))
            yield chunks.pop(), lambda: self._shrink(reservation, 0)
        finally:
            self._shrink(reservation, 0)

    async def _receive(
        self, stream: AsyncIterator[bytes], chunks: list[bytes], most_bytes: int, *, small: bool
    ) -> bool:
        """Returns False if a body of no declared length proves not to be `small`."""
        try:
            async with asyncio.timeout(None) as timeout:
                upload = _Upload(timeout)
                upload.add(sum(map(len, chunks)))
                self._uploads.update([] if small else [upload])
                upload.set_deadline(contended=bool(self._waiting) and not small)
                async for chunk in stream:
                    chunks.append(chunk)
                    upload.add(len(chunk))
                    check_size(upload.size_bytes, most_bytes)
                    if small and upload.size_bytes > _SMALL_BYTES:
                        return False
                    upload.set_deadline(contended=bool(self._waiting) and not small)
        except TimeoutError:
            message = f"The body came too slowly: {upload.size_bytes} bytes of it have arrived"
            raise ApiError(message, status=408, headers={"connection": "close"}) from None
        finally:
            self._uploads.discard(upload)
        return True

    def _shrink(self, reservation: _Reservation, size_bytes: int) -> None:
        if reservation.granted.done():
            self._free_bytes += reservation.size_bytes - size_bytes
            reservation.size_bytes = size_bytes
        else:
            self._waiting.remove(reservation)
        self._admit()

    def _admit(self) -> None:
        """The smallest first, so that a crowd of the largest delays only its own kind."""
        self._waiting.sort(key=lambda reservation: reservation.size_bytes)
        while self._waiting and self._waiting[0].size_bytes <= self._free_bytes:
            reservation = self._waiting.pop(0)
            self._free_bytes -= reservation.size_bytes
            reservation.granted.set_result(None)
        for upload in self._uploads:
            upload.set_deadline(contended=bool(self._waiting))
