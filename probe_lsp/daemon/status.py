"""What a daemon says about itself, in a folder of its own in the dump directory."""

from __future__ import annotations

import os
import socket
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from probe_lsp.errors import ProbeError
from probe_lsp.settings import Settings, load_settings
from probe_lsp.trace import layout
from probe_lsp.trace.framing import storable

_FILE = "status.json"


class Status(msgspec.Struct, frozen=True):
    pid: int
    size: int
    limit: int
    # How many are in each state.
    runs: dict[str, int]
    hooked: list[int]
    problems: list[str]


def dump_directory_of(project: Path, settings: Settings | None = None) -> Path:
    directory = project / (settings or load_settings(project)).dir
    _refuse_link(directory, "set `dir` under [tool.probe] to the folder itself")
    return directory


def write_status(project: Path, directory: Path, status: Status) -> None:
    folder = _folder(project, directory)
    _refuse_link(directory, "remove it")
    _refuse_link(folder, "remove it")
    if not (folder / ".gitignore").exists():
        layout.create_run(folder)
    status = msgspec.structs.replace(status, problems=list(map(storable, status.problems)))
    layout.replace_file(folder / _FILE, msgspec.json.encode(status))


def read_status(project: Path, pid: int) -> Status | None:
    with suppress(OSError, ProbeError, msgspec.DecodeError):
        path = _folder(project, dump_directory_of(project)) / _FILE
        if layout.stamp_of(path) and (status := msgspec.json.decode(path.read_bytes(), type=Status)).pid == pid:
            return status
    return None


def _folder(project: Path, directory: Path) -> Path:
    """Users, hosts and projects may share a dump directory."""
    return directory / f"daemon-{zlib.crc32(os.fsencode(f'{os.geteuid()} {socket.gethostname()} {project}')):08x}"


def _refuse_link(path: Path, way_out: str) -> None:
    # It may have come with a clone, and lead anywhere.
    if path.is_symlink():
        raise ProbeError(f"{path} is a link, and the daemon writes through none: {way_out}")
