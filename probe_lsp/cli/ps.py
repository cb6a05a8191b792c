"""`probe ps`: this user's training processes."""

import json
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

import psutil

from probe_lsp.analysis.text import printable
from probe_lsp.daemon import processes
from probe_lsp.trace.framing import storable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=("text", "json"), default="text")


def main(args: Namespace) -> int:
    rows = list(filter(None, map(_describe, processes.training_processes(processes.own_processes()))))
    if args.format == "json":
        print(json.dumps(rows, indent=2))
    elif rows:
        _print_table(rows)
    else:
        print("none of your processes has imported torch")
    return 0


def _describe(worker: psutil.Process) -> dict[str, Any] | None:
    with suppress(psutil.Error):
        launcher, run = processes.launcher_of(worker), processes.run_of(worker)
        return {
            "pid": worker.pid,
            "command": storable(shlex.join(worker.cmdline())),
            "directory": storable(worker.cwd()),
            "watched": processes.is_watched(worker),
            "run": run and storable(str(run)),
            "launcher": None if launcher == worker else launcher.pid,
        }
    return None


def _print_table(rows: list[dict[str, Any]]) -> None:
    lines = [("PID", "LAUNCHER", "WATCHED", "DIRECTORY", "COMMAND")]
    for row in rows:
        texts = (printable(row["directory"]), printable(row["command"]))
        lines.append((str(row["pid"]), str(row["launcher"] or "-"), "yes" if row["watched"] else "no", *texts))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=False))[:room].rstrip())
