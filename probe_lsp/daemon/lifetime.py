"""Starting, finding and stopping a project's daemon.

A daemon is known by its command line. There is no pid file that could be stale, or be planted to aim a signal.
"""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from probe_lsp.daemon.processes import own_processes
from probe_lsp.daemon.status import dump_directory_of
from probe_lsp.daemon.waking import PACKAGE
from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout

SERVICE = "probe_lsp.daemon.service"
LONGEST_WAIT_SECONDS = 20.0


def find(project: Path) -> psutil.Process | None:
    for process in own_processes():
        with suppress(psutil.Error):
            if process.cmdline()[1:] == ["-m", SERVICE, str(project)]:
                return process
    return None


def start(project: Path) -> tuple[int, bool]:
    """Return the daemon's pid, and whether it is new."""
    with _one_at_a_time(project):
        if running := find(project):
            return running.pid, False
        layout.check_writable(dump_directory_of(project))
        # Out of the terminal's reach, and not in the project, whose files `-m` would put before Python's own.
        daemon = subprocess.Popen(
            [sys.executable, "-m", SERVICE, str(project)],
            cwd=PACKAGE.parent,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        assert daemon.stderr
        with daemon.stderr:
            complaint = daemon.stderr.read().decode(errors="replace").strip()
        if complaint and not psutil.wait_procs([psutil.Process(daemon.pid)], 1)[1]:
            raise ProbeError(f"the daemon could not start: {complaint.splitlines()[-1]}")
        return daemon.pid, True


def stop(project: Path) -> bool:
    """Return whether there was one."""
    daemon = find(project)
    if daemon is None:
        return False
    with suppress(psutil.NoSuchProcess):
        daemon.terminate()
        daemon.resume()
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        # In a container, nothing may ever collect it.
        while daemon.is_running() and daemon.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise ProbeError(f"the daemon, process {daemon.pid}, has not ended: its disk may be stalled")
            time.sleep(0.02)
    return True


@contextmanager
def _one_at_a_time(project: Path) -> Iterator[None]:
    folder = os.open(project, os.O_RDONLY)
    try:
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while not _lock(folder):
            if time.monotonic() > deadline:
                raise ProbeError(f"another process holds a lock on {project}")
            time.sleep(0.02)
        yield
    finally:
        os.close(folder)


def _lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # A file system without locks must not rule the daemon out.
        return not isinstance(error, BlockingIOError)
    return True
