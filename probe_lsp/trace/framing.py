"""The bytes of a trace file: a versioned preamble, then length-framed, checksummed msgpack."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from probe_lsp.errors import TraceError
from probe_lsp.trace import layout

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
    With `kinds`, only such records are looked for, and damage goes unnoticed.
    """

    def __init__(self, path: Path, record_type: Any, offset: int = 0, kinds: tuple[Any, ...] = ()) -> None:
        self.path = path
        self.offset = offset
        self.damaged = 0
        self._decode = msgspec.msgpack.Decoder(record_type).decode
        self._is_selective = bool(kinds)
        # After the length and checksum come an array's header, of one or three bytes, and the record's kind.
        tags = b"|".join(re.escape(msgspec.msgpack.encode(kind.__struct_config__.tag)) for kind in kinds)
        self._find = re.compile(_MARKER + (rb".{8}(?:\xdc..|.)(?:%b)" % tags if kinds else b""), re.DOTALL).search

    def __iter__(self) -> Iterator[T]:
        with self.path.open("rb") as file:
            self._check_version(file.read(_PREAMBLE.size))
            base = file.seek(max(self.offset, _PREAMBLE.size))
            data = file.read()
        view = memoryview(data)
        expected = search_from = 0
        while found := self._find(data, search_from):
            start = found.start()
            if (payload := _payload_at(view, start)) is None:
                search_from = start + 1
                continue
            self.damaged += start != expected
            expected = search_from = start + _FRAME.size + len(payload)
            self.offset = base + expected
            try:
                yield self._decode(payload)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self.damaged += 1
        self.damaged += not _is_torn(view[expected:])
        if self._is_selective:
            self.damaged, self.offset = 0, base + _start_of_last_frame(data, expected)

    def _check_version(self, preamble: bytes) -> None:
        if len(preamble) < _PREAMBLE.size:
            return
        signature, version, again = _PREAMBLE.unpack(preamble)
        if signature == _SIGNATURE and version == again != FORMAT_VERSION:
            raise TraceError(
                f"{self.path} is in trace format {version}, and this probe reads format {FORMAT_VERSION}: upgrade probe"
            )


def read_single(path: Path, kind: type[T]) -> T | None:
    """Of a file that holds one value; None if that is missing or damaged."""
    return next(iter(FrameReader[T](path, kind)), None) if layout.stamp_of(path) else None


def write_single(path: Path, value: object) -> None:
    layout.replace_file(path, PREAMBLE + frame(value))


def _start_of_last_frame(data: bytes, start: int) -> int:
    """Of the last whole one after `start`: a selective reader need not search what lies before it again."""
    end = len(data)
    while (end := data.rfind(_MARKER, start, end)) >= 0:
        if _payload_at(memoryview(data), end) is not None:
            return end
    return start


def _payload_at(view: memoryview, start: int) -> memoryview | None:
    if start + _FRAME.size > len(view):
        return None
    _, length, checksum = _FRAME.unpack_from(view, start)
    payload = view[start + _FRAME.size : start + _FRAME.size + length]
    return payload if len(payload) == length <= LARGEST_RECORD and zlib.crc32(payload) == checksum else None


def _is_torn(tail: memoryview) -> bool:
    """Whether the bytes after the last whole record could be the start of one that is still being written."""
    if len(tail) < _FRAME.size:
        return True
    marker, length, _ = _FRAME.unpack_from(tail)
    return bool(marker == _MARKER and len(tail) - _FRAME.size < length <= LARGEST_RECORD)
