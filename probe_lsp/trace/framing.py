"""The bytes of a trace file: a versioned preamble, then length-framed, checksummed msgpack."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from probe_lsp.errors import TraceError
from probe_lsp.trace import layout

# 1: the first format.
FORMAT_VERSION = 1
LARGEST_RECORD = 64 << 20
# In bytes, for the next sound frame after damage. What lies beyond is given up.
LONGEST_SEARCH = 4 * LARGEST_RECORD
_SEARCHED_FOR_A_BYTE = 256
_COST_OF_A_FALSE_MARKER = 2048
_WINDOW = 1 << 16
_LONGEST_MATCH = 64

_SIGNATURE = b"PROBE\n"
# The version is written twice, so that damage is not mistaken for a newer format.
_PREAMBLE = struct.Struct("<6sHH")
PREAMBLE = _PREAMBLE.pack(_SIGNATURE, FORMAT_VERSION, FORMAT_VERSION)

_MARKER = b"\xc1prb"
_FRAME = struct.Struct("<4sII")


def storable(name: str) -> str:
    """A file name that is not valid Unicode, which msgpack cannot hold, with its stray bytes spelled out."""
    return name.encode(errors="backslashreplace").decode()


def frame(record: object) -> bytes:
    payload = msgspec.msgpack.encode(record)
    return _FRAME.pack(_MARKER, len(payload), zlib.crc32(payload)) + payload


class FrameReader[T]:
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
        if layout.is_own_file(self.path):
            with self.path.open("rb", buffering=_WINDOW) as file:
                self._check_version(file.read(_PREAMBLE.size))
                yield from self._records(file, os.fstat(file.fileno()).st_size)
        else:
            self.damaged += os.path.lexists(self.path)
        self.damaged *= not self._is_selective

    def _records(self, file: BinaryIO, size: int) -> Iterator[T]:
        self.offset = max(self.offset, _PREAMBLE.size)
        read, decode, unpack, crc32 = file.read, self._decode, _FRAME.unpack, zlib.crc32
        # Each false marker claims a payload to check, so unbounded they would cost the square of the file's size.
        patience = min(LONGEST_SEARCH, _SEARCHED_FOR_A_BYTE * size)
        torn_at = size
        for start in self._markers(file, size):
            file.seek(start)
            while len(head := read(_FRAME.size)) == _FRAME.size:
                marker, length, checksum = unpack(head)
                end = start + _FRAME.size + length
                if marker != _MARKER or length > LARGEST_RECORD:
                    break
                if end > size:
                    torn_at = min(torn_at, start)
                    break
                if crc32(payload := read(length)) != checksum:
                    patience -= length
                    break
                if start != self.offset:
                    self.damaged, torn_at = self.damaged + 1, size
                self.offset = start = end
                try:
                    yield decode(payload)
                except msgspec.DecodeError, UnicodeDecodeError, RecursionError, MemoryError:
                    self.damaged += 1
                if self._is_selective:
                    break
            patience -= _COST_OF_A_FALSE_MARKER * (start != self.offset)
            if patience < 0:
                break
        is_torn = torn_at == self.offset or size - self.offset < _FRAME.size
        self.damaged += patience < 0 or not is_torn
        if self._is_selective:
            self.offset = max(self.offset, min(torn_at, size - _LONGEST_MATCH))

    def _markers(self, file: BinaryIO, size: int) -> Iterator[int]:
        """Where a frame may start, never before `offset`."""
        base = self.offset
        while base < min(size, self.offset + LONGEST_SEARCH):
            file.seek(base)
            window, start = file.read(_WINDOW + _LONGEST_MATCH), -1
            while (found := self._find(window, max(start + 1, self.offset - base))) and found.start() < _WINDOW:
                yield base + (start := found.start())
            base = max(base + _WINDOW, self.offset)

    def _check_version(self, preamble: bytes) -> None:
        if len(preamble) < _PREAMBLE.size:
            return
        signature, version, again = _PREAMBLE.unpack(preamble)
        if signature == _SIGNATURE and version == again != FORMAT_VERSION:
            raise TraceError(
                f"{self.path} is in trace format {version}, and this probe reads format {FORMAT_VERSION}: upgrade probe"
            )


def read_single[T](path: Path, kind: type[T]) -> T | None:
    """Of a file that holds one value; None if that is missing or damaged."""
    return next(iter(FrameReader[T](path, kind)), None)


def write_single(path: Path, value: object) -> None:
    layout.replace_file(path, PREAMBLE + frame(value))
