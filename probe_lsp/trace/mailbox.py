"""How `probe attach` and a running process talk: a letter and its reply, as files that only their user can reach.

They are JSON, since capture/boot reads and answers a letter before it knows whether probe can be imported.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout


class Letter(msgspec.Struct, frozen=True):
    # In nanoseconds. It tells letters apart, also from those to an earlier process with the same pid.
    sent: int
    wish: Literal["attach", "detach"]
    options: str = ""
    # The script that answers, the sender's versions, and the folders of packages that the process may borrow.
    script: str = ""
    probe: str = ""
    python: str = ""
    packages: dict[str, str] = {}


class Reply(msgspec.Struct, frozen=True):
    sent: int
    state: Literal["queued", "attached", "detached", "failed"]
    # The run, or the cause of a failure.
    detail: str = ""


def folder() -> Path:
    # Not TMPDIR, on which the two processes may disagree.
    return Path(f"/tmp/probe-{os.geteuid()}")


def path_of(pid: int, kind: str) -> Path:
    return folder() / f"{pid}.{kind}"


def send(pid: int, mail: Letter | Reply) -> None:
    folder().mkdir(layout.PRIVATE_DIRECTORY, exist_ok=True)
    if not _is_private():
        raise ProbeError(f"{folder()} must be a folder that only you can reach: remove it, or have its owner do so")
    layout.replace_file(path_of(pid, type(mail).__name__.lower()), msgspec.json.encode(mail))


def read[Mail: (Letter, Reply)](pid: int, kind: type[Mail], since_ns: int) -> Mail | None:
    with suppress(OSError, msgspec.DecodeError):
        if _is_private():
            mail = msgspec.json.decode(path_of(pid, kind.__name__.lower()).read_bytes(), type=kind)
            return mail if mail.sent >= since_ns else None
    return None


def _is_private() -> bool:
    status = folder().lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
