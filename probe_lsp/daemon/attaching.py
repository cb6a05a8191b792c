"""Asking running processes to take probe in or to let it go, and waiting for their word."""

import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from probe_lsp import __version__
from probe_lsp.daemon import processes
from probe_lsp.daemon.processes import as_owner_of, mail_of
from probe_lsp.daemon.waking import BOOT, WAY_OUT, wake
from probe_lsp.errors import ProbeError
from probe_lsp.options import Options
from probe_lsp.settings import load_settings
from probe_lsp.trace import layout, mailbox
from probe_lsp.trace.mailbox import Letter, Reply

BORROWED = ("msgspec", "safetensors", "probe_lsp")
SECONDS_BETWEEN_LOOKS = 0.01
ENDED = "it has ended"


class Refusal(ProbeError):
    """Its text is a clause about one process, such as "it has ended"."""


def workers_at(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        if os.geteuid() not in (0, process.uids().effective):
            raise ProbeError(f"process {pid} belongs to {process.username()}: run probe as that user")
        process.cwd()
    except psutil.NoSuchProcess, ValueError, OverflowError:
        raise ProbeError(f"there is no process {pid}: `probe ps` lists those that train") from None
    except psutil.AccessDenied:
        raise ProbeError(f"the system forbids looking into process {pid}") from None
    if workers := processes.workers_of(process):
        return workers
    if processes.has_torch(process):
        raise ProbeError(
            f"process {pid} only serves training, as a data loader does: `probe ps` lists those that train"
        )
    raise ProbeError(f"neither process {pid} nor a child of it has imported torch: `probe ps` lists those that train")


def options_for(worker: psutil.Process, directory: str | None, project: Path | None = None) -> Options:
    """The project's options, and the run that other workers of the job have, or else a new one."""
    with _about_a_process():
        project = project or Path(worker.cwd())
        settings = load_settings(project)
        dumps = project / settings.dir if directory is None else Path(directory).expanduser().absolute()
        if layout.is_run_name(dumps.name):
            run = dumps
        else:
            others = processes.workers_of(processes.launcher_of(worker))
            runs = (_run_of(each) for each in others if each != worker and _are_one_job(each, worker))
            run = next((each for each in runs if each and each.parent == dumps), layout.new_run_path(dumps))
        return settings.options(run=str(run), project=str(project), attached=True)


def ask_to_attach(worker: psutil.Process, options: Options) -> Letter:
    with _about_a_process():
        _check_reachable(worker)
        specs = filter(None, map(importlib.util.find_spec, BORROWED))
        packages = {spec.name: os.path.dirname(spec.origin or "") for spec in specs}
        script, python = str(BOOT / "arrival.py"), sys.implementation.cache_tag
        letter = Letter(time.time_ns(), "attach", options.to_json(), script, __version__, python, packages)
        _send(worker, letter)
        try:
            wake(worker)
        except ProbeError as error:
            _send(worker, Reply(letter.sent, "failed", str(error)))
            raise
        return letter


def ask_to_detach(worker: psutil.Process) -> Letter:
    """No waking is needed: a process that has probe, or is about to, looks for letters by itself."""
    with _about_a_process():
        letter, reply = Letter(time.time_ns(), "detach"), mail_of(worker, Reply)
        is_listening = processes.is_watched(worker) or (reply and reply.state == "queued")
        _send(worker, letter)
        if not is_listening:
            _send(worker, Reply(letter.sent, "detached"))
        return letter


def is_asked_to_attach(worker: psutil.Process) -> bool:
    letter, reply = mail_of(worker, Letter), mail_of(worker, Reply)
    if letter is None or letter.wish != "attach":
        return False
    return reply is None or reply.sent != letter.sent or reply.state in ("queued", "attached")


def reply_to(worker: psutil.Process, letter: Letter, deadline: float) -> Reply:
    """The last word, or "queued" once `time.monotonic` has passed the deadline."""
    while True:
        is_running = _is_running(worker)
        reply = mail_of(worker, Reply)
        has_heard = reply is not None and reply.sent >= letter.sent
        if reply and has_heard and reply.state != "queued":
            return reply
        if not is_running:
            return Reply(letter.sent, "failed", ENDED)
        if time.monotonic() >= deadline:
            return Reply(letter.sent, "queued", "at its next step" if has_heard else _when_it_will_hear(letter))
        time.sleep(SECONDS_BETWEEN_LOOKS)


def clear_old_mail() -> None:
    with suppress(OSError):
        for path in [] if mailbox.folder().is_symlink() else mailbox.folder().iterdir():
            pid, _, kind = path.name.partition(".")
            if pid.isdecimal() and kind in ("letter", "reply", "py") and not psutil.pid_exists(int(pid)):
                path.unlink(missing_ok=True)


def _when_it_will_hear(letter: Letter) -> str:
    if letter.wish == "detach":
        return "at its next step"
    when = "once its main thread is back from the call that it is in"
    return f"{when} (if that never comes, {WAY_OUT})"


def _run_of(worker: psutil.Process) -> Path | None:
    letter = mail_of(worker, Letter) if is_asked_to_attach(worker) else None
    return processes.run_of(worker) or (Path(Options.from_json(letter.options).run) if letter else None)


def _are_one_job(first: psutil.Process, second: psutil.Process) -> bool:
    with suppress(psutil.Error):
        ports = {each.environ().get("MASTER_PORT") for each in (first, second)} - {None}
        return len(ports) < 2 and processes.launcher_of(first) == processes.launcher_of(second)
    return False


def _check_reachable(worker: psutil.Process) -> None:
    if worker.status() == psutil.STATUS_STOPPED:
        raise Refusal("it is stopped: let it go on first, with `fg` or `kill -CONT`")
    if sys.platform == "linux":
        is_same_world = os.path.samefile(f"/proc/{worker.pid}/ns/pid", "/proc/self/ns/pid") and all(
            os.path.exists(inside := f"/proc/{worker.pid}/root{path}") and os.path.samefile(inside, path)
            for path in ("/tmp", BOOT)
        )
        if not is_same_world:
            raise Refusal("it runs in another container: run probe in there")


def _send(worker: psutil.Process, mail: Letter | Reply) -> None:
    with as_owner_of(worker):
        mailbox.send(worker.pid, mail)


def _is_running(worker: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def _about_a_process() -> Iterator[None]:
    try:
        yield
    except psutil.NoSuchProcess:
        raise Refusal(ENDED) from None
    except (psutil.Error, ProbeError, OSError) as error:
        raise Refusal(str(error)) from error
