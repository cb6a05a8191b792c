"""Where things lie in a dump directory: DIR/<run>/<process>/<segment>.msgpack."""

import errno
import itertools
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from probe_lsp.errors import TraceError
from probe_lsp.settings import DEFAULT_DUMP_DIRECTORY

INDEX = "index.msgpack"
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")
# Traces hold source code and samples of the data.
PRIVATE_DIRECTORY = 0o700
_SECONDS_IN_A_DAY = 86_400
_SEGMENT_NAME = re.compile(r"[0-9]{6,18}\.msgpack")


class Stamp(NamedTuple):
    """It differs whenever the file has changed."""

    inode: int
    size: int
    modified_ns: int


def stamp_of(path: Path) -> Stamp | None:
    """None for what is missing, or is no ordinary file and so might never end."""
    try:
        status = path.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def is_own_file(path: Path) -> bool:
    """An ordinary one that is no link, nor in a process's folder that is: a link in a clone may lead anywhere."""
    is_linked = path.is_symlink() or (path.parent.name.startswith("rank") and path.parent.is_symlink())
    return not is_linked and stamp_of(path) is not None


def check_file(path: Path, largest: int, name: str = "") -> None:
    """Before a file is read whole."""
    if not is_own_file(path):
        raise TraceError(f"{name or path} is {'a link, or no ordinary file' if os.path.lexists(path) else 'missing'}")
    if path.stat().st_size > largest:
        raise TraceError(f"{name or path} is larger than the {largest >> 20:,} MiB that such a file can be")


def is_run_name(name: str) -> bool:
    return bool(_RUN_NAME.fullmatch(name))


def new_run_path(dump_directory: str | os.PathLike[str]) -> Path:
    """A fresh name that sorts by start time, in UTC."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    return Path(dump_directory).expanduser().absolute() / f"{stamp}-{microseconds:06d}-{os.urandom(2).hex()}"


def create_run(run: Path, share: bool = False) -> None:
    """A shared run gets the permissions that the umask, or the dump directory's default ACL, gives any folder."""
    with _writing_to(run.parent):
        run.mkdir(0o777 if share else PRIVATE_DIRECTORY, exist_ok=True)
        # In the run and not above it: the dump directory may be one that holds the user's own files.
        replace_file(run / ".gitignore", b"*\n")


def check_writable(dump_directory: Path) -> None:
    with _writing_to(dump_directory):
        if not os.access(dump_directory, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def check_unlinked(*folders: Path) -> None:
    """Before writing to a run or a dump directory, either of which may have come with a clone as a link to anywhere."""
    for path in folders:
        if path.is_symlink():
            raise TraceError(f"{path} is a link, and probe writes through none: name the folder itself, or set `dir`")


def check_safe_to_annotate(run: Path) -> None:
    """For what is stored when a run is only opened. A dump directory of any other name is the user's own choice."""
    check_unlinked(run, *[run.parent] * (run.parent.name == DEFAULT_DUMP_DIRECTORY))


@contextmanager
def _writing_to(dump_directory: Path) -> Iterator[None]:
    try:
        dump_directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise TraceError(f"cannot write traces to {dump_directory}: {error.strerror}") from error


def process_path(run: Path, rank: int, pid: int) -> Path:
    """A fresh one: a pid comes again after an exec, a second attach, or a restart in a container."""
    names = (f"rank{rank}-{pid}" + f"-{number}" * (number > 1) for number in itertools.count(1))
    return next(run / name for name in names if not os.path.lexists(run / name))


def segment_path(process: Path, number: int) -> Path:
    return process / f"{number:06d}.msgpack"


def segment_numbers(process: Path) -> list[int]:
    return sorted(int(name.partition(".")[0]) for name in _names_in(process) if _SEGMENT_NAME.fullmatch(name))


def processes(run: Path) -> list[Path]:
    # A name that is not even text could not be stored in a gap.
    names = (name for name in sorted(_names_in(run)) if name.startswith("rank") and name.isprintable())
    return [run / name for name in names if segment_numbers(run / name)]


def by_start(name: str) -> tuple[bool, str]:
    """A run from a wrong clock, or from a clone, must not stay the newest for ever."""
    return name[:8] <= time.strftime("%Y%m%d", time.gmtime(time.time() + _SECONDS_IN_A_DAY)), name


def runs(dump_directory: Path) -> list[Path]:
    """Oldest first."""
    named = (dump_directory / name for name in sorted(_names_in(dump_directory), key=by_start) if is_run_name(name))
    # A rank that joins another's run leaves a link under the name that it had given out. A clone's may lead anywhere.
    return [path for path in named if not path.is_symlink() and path.is_dir()]


def last_written(process: Path) -> float:
    """When the process last wrote its index or, before it has one, its first segment."""
    stamp = stamp_of(process / INDEX) or stamp_of(segment_path(process, 0))
    return stamp.modified_ns / 1e9 if stamp else 0.0


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError, NotADirectoryError:
        return []


def is_run(path: Path) -> bool:
    return path.is_dir() and (is_run_name(path.resolve().name) or bool(processes(path)))


def find_run(path: Path) -> Path:
    """The run that `path` means: itself, or the newest run in it."""
    if not path.is_dir():
        cause = "is not a directory" if path.exists() else "does not exist"
        raise TraceError(f"{path} {cause}: give a run or a dump directory, or make one with `probe run train.py`")
    if found := runs(path):
        return found[-1]
    if is_run(path):
        return path
    raise TraceError(f"{path} holds no run: make one with `probe run train.py`")


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    # A new name, since a dump directory that came with a clone may have a link under any known one.
    draft = path.with_suffix(f".{os.urandom(4).hex()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
