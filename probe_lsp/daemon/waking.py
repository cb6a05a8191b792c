"""Making a process open its letter, by the safest route that it offers."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import probe_lsp
from probe_lsp.daemon.processes import as_owner_of, status_field
from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout, mailbox

PACKAGE = Path(probe_lsp.__file__).parent
BOOT = PACKAGE / "capture" / "boot"
WAY_OUT = "run `probe hook on` in its environment, and processes started from then on can be attached"
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def wake(process: psutil.Process) -> None:
    if has_dormant_hook(process):
        process.send_signal(signal.SIGURG)
        return
    # The script runs in the training loop's thread, so it only starts another.
    start = f"exec, ({(BOOT / 'dormant.py').read_text()!r}, {{'__name__': '_probe_injected'}})"
    with as_owner_of(process):
        script = mailbox.path_of(process.pid, "py")
        layout.replace_file(script, f"__import__('_thread').start_new_thread({start})\n".encode())
    try:
        sys.remote_exec(process.pid, script)
    except (OSError, RuntimeError) as error:
        if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(process.pid) from error
        raise ProbeError(_cause_of(error)) from error


def has_dormant_hook(process: psutil.Process) -> bool:
    if sys.platform != "linux":
        # Nothing shows the hook there, and the signal does nothing without it.
        return os.geteuid() != 0
    caught = int(status_field(process, "SigCgt") or "0", 16)
    return all(caught >> number - 1 & 1 for number in (signal.SIGURG, signal.SIGRTMAX - 7))


def _cause_of(error: BaseException) -> str:
    if isinstance(error, PermissionError):
        return f"{_why_ptrace_is_forbidden()}; {WAY_OUT}"
    if "not enabled" in str(error):
        return f"its Python has remote debugging switched off; {WAY_OUT}"
    if earlier := error.__cause__ or error.__context__:
        return _cause_of(earlier)
    return f"it does not run Python {sys.version_info.major}.{sys.version_info.minor}, as this probe does ({error})"


def _why_ptrace_is_forbidden() -> str:
    with suppress(OSError):
        if (scope := _YAMA.read_text().strip()) == "3" or (scope != "0" and os.geteuid()):
            return f"ptrace is forbidden by kernel.yama.ptrace_scope = {scope}" + " (sudo may)" * (scope != "3")
    return "the system forbids ptrace, as a container without CAP_SYS_PTRACE does"
