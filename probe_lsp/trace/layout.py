"""Where things lie in a dump directory: DIR/<run>/<process>/<segment>.msgpack."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from probe_lsp.errors import TraceError

INDEX = "index.msgpack"
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")
# Traces hold source code and samples of the data.
PRIVATE_DIRECTORY = 0o700


def new_run_path(dump_directory: str | os.PathLike[str]) -> Path:
    """A fresh name that sorts by start time, in UTC."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    return Path(dump_directory).expanduser().absolute() / f"{stamp}-{microseconds:06d}-{os.urandom(2).hex()}"


def create_run(run: Path) -> None:
    try:
        run.parent.mkdir(parents=True, exist_ok=True)
        run.mkdir(PRIVATE_DIRECTORY)
        # In the run and not above it: the dump directory may be one that holds the user's own files.
        (run / ".gitignore").write_text("*\n")
    except OSError as error:
        raise TraceError(f"cannot write traces to {run.parent}: {error.strerror}") from error


def process_path(run: Path, rank: int, pid: int) -> Path:
    return run / f"rank{rank}-{pid}"


def segment_path(process: Path, number: int) -> Path:
    return process / f"{number:06d}.msgpack"


def segment_numbers(process: Path) -> list[int]:
    return sorted(int(path.stem) for path in process.glob("*.msgpack") if re.fullmatch(r"[0-9]{6,}", path.stem))


def processes(run: Path) -> list[Path]:
    return sorted(path for path in run.glob("rank*-*") if segment_numbers(path))


def find_run(path: Path) -> Path:
    """The run that `path` means: itself, or the newest run in it."""
    if not path.is_dir():
        cause = "is not a directory" if path.exists() else "does not exist"
        raise TraceError(f"{path} {cause}: give a run or a dump directory, or make one with `probe run train.py`")
    runs = sorted(child for child in path.iterdir() if _RUN_NAME.fullmatch(child.name) and child.is_dir())
    if runs:
        return runs[-1]
    if _RUN_NAME.fullmatch(path.resolve().name) or processes(path):
        return path
    raise TraceError(f"{path} holds no run: make one with `probe run train.py`")


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_suffix(".tmp")
    draft.write_bytes(content)
    draft.replace(path)
