"""The bytes of a trace file: a versioned preamble, then length-framed, checksummed msgpack."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from probe_lsp.errors import TraceError

# 1: the first format.
FORMAT_VERSION = 1
LARGEST_RECORD = 64 << 20

_SIGNATURE = b"PROBE\n"
# The version is written twice, so that damage is not mistaken for a newer format.
_PREAMBLE = struct.Struct("<6sHH")
PREAMBLE = _PREAMBLE.pack(_SIGNATURE, FORMAT_VERSION, FORMAT_VERSION)

_MARKER = b"\xc1prb"
_FRAME = struct.Struct("<4sII")

T = TypeVar("T")


def storable(name: str) -> str:
    """A file name that is not valid Unicode, which msgpack cannot hold, with its stray bytes spelled out."""
    return name.encode(errors="backslashreplace").decode()


def frame(record: object) -> bytes:
    payload = msgspec.msgpack.encode(record)
    return _FRAME.pack(_MARKER, len(payload), zlib.crc32(payload)) + payload


class FrameReader(Generic[T]):
    """Reads the whole records of one file from `offset` on, and moves `offset` past each.

    A torn tail is left for a later call. Damage is counted, and costs only the records that it touches.
    """

    def __init__(self, path: Path, record_type: Any, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.damaged = 0
        self._decode = msgspec.msgpack.Decoder(record_type).decode

    def __iter__(self) -> Iterator[T]:
        with self.path.open("rb") as file:
            self._check_version(file.read(_PREAMBLE.size))
            base = file.seek(max(self.offset, _PREAMBLE.size))
            data = file.read()
        view = memoryview(data)
        expected = search_from = 0
        while (start := data.find(_MARKER, search_from)) >= 0 and start + _FRAME.size <= len(data):
            _, length, checksum = _FRAME.unpack_from(data, start)
            payload = view[start + _FRAME.size : start + _FRAME.size + length]
            if length > LARGEST_RECORD or len(payload) < length or zlib.crc32(payload) != checksum:
                search_from = start + 1
                continue
            self.damaged += start != expected
            expected = search_from = start + _FRAME.size + length
            self.offset = base + expected
            try:
                yield self._decode(payload)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self.damaged += 1
        self.damaged += not _is_torn(view[expected:])

    def _check_version(self, preamble: bytes) -> None:
        if len(preamble) < _PREAMBLE.size:
            return
        signature, version, again = _PREAMBLE.unpack(preamble)
        if signature == _SIGNATURE and version == again != FORMAT_VERSION:
            raise TraceError(
                f"{self.path} is in trace format {version}, and this probe reads format {FORMAT_VERSION}: upgrade probe"
            )


def _is_torn(tail: memoryview) -> bool:
    """Whether the bytes after the last whole record could be the start of one that is still being written."""
    if len(tail) < _FRAME.size:
        return True
    marker, length, _ = _FRAME.unpack_from(tail)
    return bool(marker == _MARKER and len(tail) - _FRAME.size < length <= LARGEST_RECORD)
