"""Hooking a project's training processes as they appear."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from probe_lsp.daemon import attaching, processes
from probe_lsp.daemon.injector import ENDED
from probe_lsp.daemon.status import dump_directory_of
from probe_lsp.trace.mailbox import Letter

# A process is looked at ever more rarely as it ages, since most import torch early or never.
LOOKS_IN_A_LIFETIME = 16
LONGEST_PAUSE_SECONDS = 10.0


class Scout:
    def __init__(self, project: Path, complain: Callable[[str], None]) -> None:
        self._project, self._complain = project, complain
        self._next_look: dict[int, float] = {}
        self._asked: dict[psutil.Process, Letter] = {}
        self.hooked: set[int] = set()

    def look(self) -> None:
        now = time.monotonic()
        self._next_look = {pid: self._next_look.get(pid, 0.0) for pid in psutil.pids()}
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
        self._next_look[pid] = math.inf
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().effective != os.geteuid():
                return None
            pause = (time.time() - process.create_time()) / LOOKS_IN_A_LIFETIME
            self._next_look[pid] = time.monotonic() + min(pause, LONGEST_PAUSE_SECONDS)
            if self._is_in_project(process) and "python" in process.exe().lower() and processes.may_train(process):
                # What has torch and turns out to be no worker is costly to tell, and rarely changes.
                self._next_look[pid] = time.monotonic() + pause
                return process
        return None

    def _is_in_project(self, process: psutil.Process) -> bool:
        return Path(process.cwd()).is_relative_to(self._project)

    def _hook(self, worker: psutil.Process) -> None:
        """Once: a process that the user has detached stays so."""
        if not processes.mail_of(worker, Letter) and not processes.is_watched(worker):
            attaching.clear_old_mail()
            try:
                options = attaching.options_for(worker, str(dump_directory_of(self._project)), self._project)
                self._asked[worker] = attaching.ask_to_attach(worker, options)
            except attaching.Refusal as refusal:
                if str(refusal) != ENDED:
                    self._complain(f"cannot attach to {worker.pid}: {refusal}")
                return
        self._next_look[worker.pid] = math.inf
