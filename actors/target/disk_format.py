"""The bytes of one entry of the disk tier. `docs/caching.md` describes them."""

import os
import struct
import zlib
from io import BufferedReader

import msgspec

from caravan.cluster.backend import Bytes
from caravan.cluster.kv.disk_index import DiskEntry, StoredPart, Turn
from caravan.cluster.kv.ram_tier import SavedState

DISK_FORMAT_VERSION = 1
_MAGIC = b"CARAVNKV"
_PREAMBLE = struct.Struct("<8sIII")  # The magic, the version, and the header's size and CRC-32.
_MOST_HEADER_BYTES = 64 << 20


class DamagedEntryError(Exception):
    """The file can be of no use to anyone."""


class ForeignEntryError(Exception):
    """The file is for another version or model, which may still want it."""


class _Header(msgspec.Struct):
    fingerprint: str
    key: bytes
    prompt_tokens: int
    parts: tuple[StoredPart, ...]


def encode_entry(fingerprint: str, turn: Turn, states: list[SavedState]) -> list[memoryview]:
    """The file's pieces in order. The states are not copied."""
    payloads = [saved.state.data for saved in states]
    parts = tuple(
        StoredPart(len(saved.tokens), payload.nbytes, zlib.crc32(payload))
        for saved, payload in zip(states, payloads, strict=True)
    )
    header = msgspec.msgpack.encode(_Header(fingerprint, turn.key, turn.prompt_tokens, parts))
    preamble = _PREAMBLE.pack(_MAGIC, DISK_FORMAT_VERSION, len(header), zlib.crc32(header))
    return [memoryview(preamble + header), *payloads]


def read_entry(file: BufferedReader, name: str, fingerprint: str) -> DiskEntry:
    """Reads only the header."""
    preamble = file.read(_PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
        raise DamagedEntryError("its first bytes are wrong")
    _, version, header_bytes, checksum = _PREAMBLE.unpack(preamble)
    if version != DISK_FORMAT_VERSION:
        raise ForeignEntryError(f"its format is version {version}, not {DISK_FORMAT_VERSION}")
    encoded = file.read(min(header_bytes, _MOST_HEADER_BYTES))
    if zlib.crc32(encoded) != checksum:
        raise DamagedEntryError("its header fails its checksum")
    try:
        header = msgspec.msgpack.decode(encoded, type=_Header)
    except msgspec.DecodeError as error:
        raise DamagedEntryError("its header cannot be decoded") from error
    if header.fingerprint != fingerprint:
        raise ForeignEntryError("it is from another model or other options")
    entry = DiskEntry(name, Turn(header.key, header.prompt_tokens), header.parts)
    size_bytes = file.tell() + sum(part.size_bytes for part in entry.parts)
    if not entry.is_consistent or size_bytes != os.fstat(file.fileno()).st_size:
        raise DamagedEntryError("its size is wrong")
    return entry


def read_part(file: BufferedReader, entry: DiskEntry, number: int) -> Bytes:
    part = entry.parts[number]
    before_end = sum(later.size_bytes for later in entry.parts[number:])
    file.seek(max(0, os.fstat(file.fileno()).st_size - before_end))
    data = part.new_buffer()
    if file.readinto(data.data) != part.size_bytes or zlib.crc32(data.data) != part.checksum:
        raise DamagedEntryError("a state fails its checksum")
    return data
