"""What a daemon says about itself, in a folder of its own in the dump directory."""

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
LARGEST_FILE = 1 << 20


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
    layout.check_unlinked(directory)
    return directory


def write_status(project: Path, directory: Path, status: Status) -> None:
    folder = _folder(project, directory)
    layout.check_unlinked(directory, folder)
    if not (folder / ".gitignore").exists():
        layout.create_run(folder)
    status = msgspec.structs.replace(status, problems=list(map(storable, status.problems)))
    layout.replace_file(folder / _FILE, msgspec.json.encode(status))


def read_status(project: Path, pid: int) -> Status | None:
    with suppress(OSError, ProbeError, ValueError, RecursionError):
        path = _folder(project, dump_directory_of(project)) / _FILE
        layout.check_file(path, LARGEST_FILE)
        status = msgspec.json.decode(path.read_bytes(), type=Status)
        return status if status.pid == pid else None
    return None


def _folder(project: Path, directory: Path) -> Path:
    """Users, hosts and projects may share a dump directory."""
    return directory / f"daemon-{zlib.crc32(os.fsencode(f'{os.geteuid()} {socket.gethostname()} {project}')):08x}"
