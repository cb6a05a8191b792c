"""`probe daemon`: one background process for a project."""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import msgspec

from probe_lsp.analysis.text import printable
from probe_lsp.daemon import lifetime
from probe_lsp.daemon.status import Status, read_status
from probe_lsp.errors import OptionError


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name in ("start", "stop", "status"):
        action = actions.add_parser(name)
        action.add_argument("project", nargs="?", default=os.curdir, help="the project's folder (default: this one)")
        if name == "status":
            action.add_argument("--format", choices=("text", "json"), default="text")


def main(args: Namespace) -> int:
    project = Path(os.path.realpath(os.path.expanduser(args.project)))
    if args.action == "start":
        if not project.is_dir():
            raise OptionError(f"{args.project} is not a folder: give the project's")
        pid, is_new = lifetime.start(project)
        lines = [f"{'started the daemon' if is_new else 'the daemon is already running'} for {project}: process {pid}"]
    elif args.action == "stop":
        lines = [f"{'stopped the daemon' if lifetime.stop(project) else 'no daemon is running'} for {project}"]
    else:
        daemon = lifetime.find(project)
        status = daemon and read_status(project, daemon.pid)
        if args.format == "json":
            about = {"running": bool(daemon), "project": str(project), "pid": daemon and daemon.pid}
            print(json.dumps(about | (msgspec.structs.asdict(status) if status else {}), indent=2))
            return 0
        lines = [f"the daemon is running for {project}: process {daemon.pid}"] if daemon else []
        lines = [*lines, *(_describe(status) if status else ())] or [f"no daemon is running for {project}"]
    print("\n".join(map(printable, lines)))
    return 0


def _describe(status: Status) -> list[str]:
    size = f"{status.size / 1e6:,.1f} of {status.limit / 1e6:,.1f} MB"
    if status.size > status.limit:
        size += "; findings and what live runs are writing are kept even so"
    return [
        f"  hooked: {', '.join(map(str, status.hooked)) or 'none'}",
        f"  runs:   {', '.join(f'{count} {state}' for state, count in status.runs.items()) or 'none'}",
        f"  size:   {size}",
        *(f"  problem: {problem}" for problem in status.problems),
    ]
