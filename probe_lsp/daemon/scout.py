"""Hooking a project's training processes as they appear."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from probe_lsp.daemon import attaching, processes
from probe_lsp.daemon.attaching import ENDED
from probe_lsp.daemon.status import dump_directory_of
from probe_lsp.options import Options
from probe_lsp.trace.mailbox import Letter, Reply

# A process is looked at ever more rarely as it ages, since most import torch early or never.
LOOKS_IN_A_LIFETIME = 16
LONGEST_PAUSE_SECONDS = 10.0
SECONDS_TO_OPEN_A_LETTER = 3.0


class Scout:
    def __init__(self, project: Path, complain: Callable[[str], None]) -> None:
        self._project, self._complain = project, complain
        self._prefix = os.path.join(project, "")
        self._next_look: dict[int, float] = {}
        self._seen: dict[int, psutil.Process] = {}
        self._asked: dict[psutil.Process, Letter] = {}
        self.hooked: set[int] = set()

    def look(self) -> None:
        now = time.monotonic()
        self._next_look = {pid: self._next_look.get(pid, 0.0) for pid in psutil.pids()}
        self._seen = {pid: process for pid, process in self._seen.items() if pid in self._next_look}
        self.hooked &= self._next_look.keys()
        due = [pid for pid, when in self._next_look.items() if when <= now]
        for worker in processes.training_processes(list(filter(None, map(self._candidate, due)))):
            with suppress(psutil.Error):
                if self._is_in_project(worker):
                    self._hook(worker)
        for worker, letter in list(self._asked.items()):
            reply = attaching.reply_to(worker, letter, deadline=0)
            if reply.state == "attached":
                self.hooked.add(worker.pid)
            elif reply.state == "failed" and reply.detail != ENDED:
                self._complain(f"cannot attach to {worker.pid}: {reply.detail}")
            if reply.state != "queued":
                del self._asked[worker]

    def _candidate(self, pid: int) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = self._seen[pid] = self._seen.get(pid) or psutil.Process(pid)
            pause = (time.time() - process.create_time()) / LOOKS_IN_A_LIFETIME
            # These wait however long that is: what may not be looked into, and what has torch but is no worker.
            self._next_look[pid] = time.monotonic() + pause
            if self._is_in_project(process):
                # Afresh, since psutil remembers the program that it ran before an exec.
                process = psutil.Process(pid)
                is_own_python = process.uids().effective == os.geteuid() and "python" in process.exe().lower()
                if is_own_python and processes.may_train(process):
                    return process
            self._next_look[pid] = time.monotonic() + min(pause, LONGEST_PAUSE_SECONDS)
        return None

    def _is_in_project(self, process: psutil.Process) -> bool:
        return os.path.join(process.cwd(), "").startswith(self._prefix)

    def _hook(self, worker: psutil.Process) -> None:
        """Once: a process that the user has detached stays so."""
        letter, reply = processes.mail_of(worker, Letter), processes.mail_of(worker, Reply)
        is_unopened = letter and letter.wish == "attach" and not reply and worker not in self._asked
        # Its sender may still be waking the process, or may have been killed before it could.
        if letter and is_unopened and time.time() < letter.sent / 1e9 + SECONDS_TO_OPEN_A_LETTER:
            return
        if (is_unopened or not letter) and not processes.is_watched(worker):
            attaching.clear_old_mail()
            try:
                options = attaching.options_for(worker, str(dump_directory_of(self._project)), self._project)
                options = Options.from_json(letter.options) if letter else options
                self._asked[worker] = attaching.ask_to_attach(worker, options)
            except attaching.Refusal as refusal:
                if str(refusal) != ENDED:
                    self._complain(f"cannot attach to {worker.pid}: {refusal}")
                return
        self._next_look[worker.pid] = math.inf
