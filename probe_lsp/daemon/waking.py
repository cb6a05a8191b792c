"""Making a process open its letter, by the safest route that it offers."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import probe_lsp
from probe_lsp.daemon.injector import FORBIDDEN
from probe_lsp.daemon.processes import as_owner_of, status_field
from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout, mailbox

PACKAGE = Path(probe_lsp.__file__).parent
BOOT = PACKAGE / "capture" / "boot"
WAY_OUT = "run `probe hook on` in its environment, and processes started from then on can be attached without ptrace"
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def wake(process: psutil.Process) -> None:
    if has_dormant_hook(process):
        process.send_signal(signal.SIGURG)
        return
    # An exception that left the pending call would be raised in the training loop.
    start = f"exec, ({(BOOT / 'dormant.py').read_text()!r}, {{'__name__': '_probe_injected'}})"
    code = f"try:\n    __import__('_thread').start_new_thread({start})\nexcept BaseException:\n    pass\n"
    with as_owner_of(process):
        script = mailbox.path_of(process.pid, "py")
        layout.replace_file(script, code.encode())
    # Not `subprocess.run`, which kills its child on Ctrl-C.
    injector = start_detached("probe_lsp.daemon.injector", str(process.pid), str(script), stdout=subprocess.PIPE)
    cause = injector.communicate()[0].decode(errors="replace").strip()
    if injector.returncode == FORBIDDEN:
        raise ProbeError(f"{_why_ptrace_is_forbidden(process)}; {WAY_OUT}")
    if injector.returncode:
        raise ProbeError(cause or f"the injector ended with status {injector.returncode}")


def start_detached(module: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Out of the terminal's reach, and not in the project, whose files `-m` would put before Python's own."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | streams
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, cwd=PACKAGE.parent, start_new_session=True, **streams)


def has_dormant_hook(process: psutil.Process) -> bool:
    if sys.platform != "linux":
        # Nothing shows the hook there, and the signal does nothing without it.
        return not (hasattr(sys, "remote_exec") and os.geteuid() == 0)
    caught = int(status_field(process, "SigCgt") or "0", 16)
    return all(caught >> number - 1 & 1 for number in (signal.SIGURG, signal.SIGRTMAX - 7))


def _why_ptrace_is_forbidden(process: psutil.Process) -> str:
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return "probe uses ptrace only on x86-64 Linux"
    if (tracer := status_field(process, "TracerPid")) not in ("", "0"):
        return f"process {tracer} is tracing it already"
    with suppress(OSError):
        if (scope := _YAMA.read_text().strip()) == "3" or (scope != "0" and os.geteuid()):
            return f"ptrace is forbidden by kernel.yama.ptrace_scope = {scope}" + " (sudo may)" * (scope != "3")
    return "the system forbids ptrace, as a container without CAP_SYS_PTRACE does"
