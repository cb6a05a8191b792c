"""Keeping the process's secrets out of its trace.

Neither the environment nor the arguments are ever stored. But a token from there may also stand in a source file,
in an exception's message, or among a recorded call's arguments.
"""

import os
import re
import sys
import zlib
from itertools import pairwise

import msgspec

from probe_lsp.trace.records import Source

_SECRET_NAME = re.compile(r"secret|passw|credential|(token|key|auth|[_-]pass|[_-]pwd|[_-]pat)([_-]id)?$", re.IGNORECASE)
_PASSWORD_IN_A_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# A path or an ordinary word may also be a file's or a module's name, which must stay readable.
# It matches the shortest beginning that is neither, since a message may be cut off in the middle of a secret.
_HARD_TO_GUESS = re.compile(r"(?![/~.])((?=.{0,7}\d).{8}|.{8,15}?\d|.{16})", re.DOTALL)


class Mask:
    """For the secrets that the process has at this moment."""

    def __init__(self) -> None:
        words = [*sys.orig_argv, *map(str, sys.argv)]
        # The program may be changing its environment in another thread.
        named = [(name, os.environ.get(name, "")) for name in os.environ]
        named += [(flag, value) for flag, value in pairwise(words) if flag.startswith("-")]
        named += [word.partition("=")[::2] for word in words]
        values = [value for name, value in named if _SECRET_NAME.search(name)]
        values += _PASSWORD_IN_A_URL.findall(" ".join([*(value for _, value in named), *words]))
        self._secrets = {
            value.encode(errors="replace"): beginning[0].encode(errors="replace")
            for value in values
            if (beginning := _HARD_TO_GUESS.match(value))
        }

    def over[T](self, record: T) -> T:
        if not self._secrets:
            return record
        content = zlib.decompress(record.deflated) if isinstance(record, Source) else msgspec.msgpack.encode(record)
        masked = bytearray(content)
        for secret, beginning in self._secrets.items():
            for found in re.finditer(re.escape(beginning), content):
                start = found.start()
                length = next(size for size in range(len(secret), 0, -1) if content.startswith(secret[:size], start))
                # Of the same length, so that msgpack stays valid and columns stay right.
                masked[start : start + length] = b"*" * length
        if masked == content:
            return record
        if isinstance(record, Source):
            return msgspec.structs.replace(record, deflated=zlib.compress(masked))
        return msgspec.msgpack.decode(masked, type=type(record))
