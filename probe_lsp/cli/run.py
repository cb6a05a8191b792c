"""`probe run`: become the program, with a start-up hook in the environment that its children inherit."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import probe_lsp
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.options import ENVIRONMENT_VARIABLE, Options
from probe_lsp.trace import layout

BOOT_DIRECTORY = Path(probe_lsp.__file__).parent / "capture" / "boot"


def run(program: list[str], dump_directory: str, options: Options) -> NoReturn:
    command = _command(program)
    run_path = layout.new_run_path(dump_directory)
    # The program matters more than its trace; the hook says so when it cannot write either.
    with suppress(TraceError):
        layout.create_run(run_path)
    os.environ[ENVIRONMENT_VARIABLE] = options._replace(run=str(run_path), leader_pid=os.getpid()).to_json()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOT_DIRECTORY), os.environ.get("PYTHONPATH")]))
    # Python ignores these two at start-up, and exec would pass that on to a program that does not expect it.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execvp(command[0], command)


def _command(program: list[str]) -> list[str]:
    match program:
        case [] | ["--"] | ["-m"]:
            raise OptionError("nothing to run: give a script, -m MODULE, or -- COMMAND")
        case ["-m", *_]:
            return [sys.executable, *program]
        case ["--", command, *rest] if shutil.which(command):
            return [command, *rest]
        case ["--", script, *rest] if script.endswith(".py") and os.path.exists(script):
            return [sys.executable, script, *rest]
        case ["--", command, *_]:
            raise OptionError(f"there is no command {command!r} on PATH")
        case [script, *_] if not os.path.exists(script):
            hint = f": to run it as a command, write `probe run -- {script} ...`" if shutil.which(script) else ""
            raise OptionError(f"there is no script {script!r}{hint}")
    return [sys.executable, *program]
