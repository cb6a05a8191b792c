"""Addresses of another process's exported symbols.

They are read from its memory, since a library's file may have been upgraded in the hours since the process loaded it.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import Any

_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 4, 5, 6, 0x6FFFFEF5
_SYMBOL_SIZE = 24
_LIBRARIES = re.compile(r"libpython.*|libc\.so.*|libc-[\d.]+\.so.*|ld-musl.*")


class Image:
    """A 64-bit ELF file as it is loaded at `start`."""

    def __init__(self, memory: int, start: int) -> None:
        self._memory = memory
        self._tables: dict[int, int] = {}
        magic, offset, count = self._read("<5s27xQ16xH", start)
        if magic != b"\x7fELF\x02":
            return
        segments = [self._read("<I12xQ16xQ8x", start + offset + 56 * each) for each in range(count)]
        self._bias = start - (min(address for kind, address, _ in segments if kind == _PT_LOAD) & ~0xFFF)
        for kind, address, size in segments:
            if kind == _PT_DYNAMIC:
                entries = struct.iter_unpack("<qQ", os.pread(memory, size, self._bias + address))
                # glibc has relocated these addresses, and musl has not.
                self._tables = {tag: value + self._bias * (value < start) for tag, value in entries}

    def address_of(self, name: bytes) -> int | None:
        for index in self._candidates(name):
            name_at, section, value = self._read("<I2xHQ", self._tables[_DT_SYMTAB] + index * _SYMBOL_SIZE)
            if section and os.pread(self._memory, len(name) + 1, self._tables[_DT_STRTAB] + name_at) == name + b"\0":
                return int(self._bias + value)
        return None

    def _candidates(self, name: bytes) -> Iterator[int]:
        if table := self._tables.get(_DT_GNU_HASH):
            code = 5381
            for byte in name:
                code = (code * 33 + byte) & 0xFFFFFFFF
            bucket_count, first_hashed, filter_words = self._read("<III", table)
            buckets = table + 16 + 8 * filter_words
            (index,) = self._read("<I", buckets + 4 * (code % bucket_count))
            while index:
                yield index
                is_last = self._read("<I", buckets + 4 * (bucket_count + index - first_hashed))[0] & 1
                index = 0 if is_last else index + 1
        elif table := self._tables.get(_DT_HASH):
            yield from range(self._read("<4xI", table)[0])

    def _read(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(layout, os.pread(self._memory, struct.calcsize(layout), address))


class Symbols:
    """Those of the executable, libpython and libc, in that order."""

    def __init__(self, pid: int, memory: int) -> None:
        executable = os.readlink(f"/proc/{pid}/exe")
        starts: dict[str, int] = {}
        with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
            for line in maps:
                span, _, offset, _, _, *rest = line.rstrip("\n").split(maxsplit=5)
                path = "".join(rest)
                if not int(offset, 16) and (path == executable or _LIBRARIES.fullmatch(os.path.basename(path))):
                    starts.setdefault(path, int(span.partition("-")[0], 16))
        self._images = [Image(memory, starts[path]) for path in sorted(starts, key=lambda path: path != executable)]

    def find(self, name: str) -> int | None:
        return next(filter(None, (image.address_of(name.encode()) for image in self._images)), None)
