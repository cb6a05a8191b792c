"""Which processes train, told from the outside and without touching them."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from probe_lsp.options import ENVIRONMENT_VARIABLE
from probe_lsp.trace import mailbox
from probe_lsp.trace.mailbox import Letter, Reply

# torch names these processes and threads.
_LOADER, _TORCHRUN = "pt_data_worker", "pt_elastic"
_RANK_THREADS = ("pt_gloo", "pt_nccl")
_TRAINING_THREADS = (*_RANK_THREADS, "pt_autograd")
_SECONDS_TO_SAMPLE = 0.1


def has_torch(process: psutil.Process) -> bool:
    with suppress(OSError, psutil.Error):
        if sys.platform != "linux":
            return "python" in process.name().lower()
        return b"/libtorch_python." in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def may_train(process: psutil.Process) -> bool:
    return not _is_helper(process) and process.name() != _TORCHRUN and has_torch(process)


def workers_of(process: psutil.Process) -> list[psutil.Process]:
    """The processes that train, at or below this one: no launcher, data loader or compile worker."""
    with suppress(psutil.Error):
        if _is_helper(process):
            return []
        children = [child for child in process.children() if _owner(child) == _owner(process)]
        below = [worker for child in children for worker in workers_of(child)]
        if not may_train(process):
            return below
        shows_training = _has_thread(process, _TRAINING_THREADS) or any(map(_is_helper, children))
        if below and not shows_training and _is_idle(process):
            return below
        # As under Lightning, where rank 0 starts the others. The rest of a trainer's children only serve it.
        return [process, *(each for each in below if _is_another_rank(each, process))]
    return []


def training_processes(candidates: list[psutil.Process]) -> list[psutil.Process]:
    """The workers of every job that has a process among these."""
    tops = {_top_of(each) for each in candidates if has_torch(each)}
    return sorted({worker for top in tops for worker in workers_of(top)}, key=lambda worker: worker.pid)


def own_processes() -> list[psutil.Process]:
    return [each for each in psutil.process_iter() if _owner(each) == os.geteuid() and each.pid != os.getpid()]


def launcher_of(worker: psutil.Process) -> psutil.Process:
    """The process that stands for the whole job: ranks with the same one share a run."""
    top = _top_of(worker)
    with suppress(psutil.Error):
        if top == worker and _rank(worker) and (parent := worker.parent()):
            return parent
    return top


def run_of(process: psutil.Process) -> Path | None:
    """The run whose trace the process has open."""
    with suppress(psutil.Error):
        for file in process.open_files():
            if match := re.fullmatch(rf"(.*)/rank\d+-{process.pid}(-\d+)?/\d+\.msgpack", file.path):
                return Path(match[1])
    return None


def is_watched(process: psutil.Process) -> bool:
    if run_of(process):
        return True
    # Under `probe run`, the trace is opened only at the first step.
    return ENVIRONMENT_VARIABLE in _environment(process) and not mail_of(process, Reply)


def mail_of[Mail: (Letter, Reply)](process: psutil.Process, kind: type[Mail]) -> Mail | None:
    with suppress(psutil.Error), as_owner_of(process):
        return mailbox.read(process.pid, kind, int(process.create_time() * 1e9))
    return None


@contextmanager
def as_owner_of(process: psutil.Process) -> Iterator[None]:
    """Under sudo, files in the other user's mailbox are handled with that user's rights and no more."""
    user, group, owner = os.geteuid(), os.getegid(), process.uids().effective
    if user == owner:
        yield
        return
    os.setegid(process.gids().effective)
    os.seteuid(owner)
    try:
        yield
    finally:
        os.seteuid(user)
        os.setegid(group)


def status_field(process: psutil.Process, name: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(.*)", Path(f"/proc/{process.pid}/status").read_text("latin-1"), re.M):
            return found[1]
    return ""


def _top_of(process: psutil.Process) -> psutil.Process:
    """Its farthest ancestor that has torch, with at most a shell in each gap."""
    with suppress(psutil.Error):
        for parent in process.parents()[:2]:
            if _owner(parent) == _owner(process) and has_torch(parent) and _is_part_of(process, parent):
                return _top_of(parent)
    return process


def _is_part_of(process: psutil.Process, ancestor: psutil.Process) -> bool:
    """A script that a notebook or a test starts is a job of its own; a fork, a spawned worker or a rank is not."""
    command = process.cmdline()
    is_copy = command == ancestor.cmdline() or any("from multiprocessing." in word for word in command[:8])
    return is_copy or _is_helper(process) or _is_another_rank(process, ancestor) or ancestor.name() == _TORCHRUN


def _owner(process: psutil.Process) -> int | None:
    with suppress(psutil.Error):
        return process.uids().effective
    return None


def _environment(process: psutil.Process) -> dict[str, str]:
    with suppress(psutil.Error):
        return process.environ()
    return {}


def _is_helper(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == _LOADER or any("_inductor/compile_worker" in word for word in process.cmdline()[:2])
    return False


def _rank(process: psutil.Process) -> str | None:
    environment = _environment(process)
    return environment.get("RANK") or environment.get("LOCAL_RANK")


def _is_another_rank(process: psutil.Process, ancestor: psutil.Process) -> bool:
    """RANK alone may only be inherited, from a rank or from a cluster's scheduler."""
    return _has_thread(process, _RANK_THREADS) or _rank(process) not in (None, _rank(ancestor) or "0")


def _has_thread(process: psutil.Process, prefixes: tuple[str, ...]) -> bool:
    with suppress(psutil.Error):
        for thread in process.threads():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text("latin-1").startswith(prefixes):
                    return True
    return False


def _is_idle(process: psutil.Process) -> bool:
    before = sum(process.cpu_times()[:2])
    time.sleep(_SECONDS_TO_SAMPLE)
    return sum(process.cpu_times()[:2]) == before and process.status() != psutil.STATUS_RUNNING
