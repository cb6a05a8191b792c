"""Choosing the command. Each has a module with `add_arguments` and `main`, which is imported only to run it."""

import argparse
import importlib
import io
import os
import sys
lazy from difflib import get_close_matches

from probe_lsp import __version__
from probe_lsp.errors import ProbeError
lazy from probe_lsp.analysis.text import printable

COMMANDS = {
    "run": "run a program and watch its numbers",
    "report": "print a run's findings",
    "show": "list the calls and values that a run recorded",
    "view": "browse a run in the terminal",
    "explain": "say what a rule means, and what to do about it",
    "repro": "write a standalone script that shows a finding",
    "check": "test a kernel, or a run's operators, against a reference",
    "compare": "find the first line where two runs part",
    "watch": "follow the runs in a dump directory",
    "request": "ask a live run for deep steps, or to pause or resume",
    "ps": "list your training processes",
    "attach": "watch a process that is already running",
    "detach": "stop watching a process",
    "hook": "switch the dormant start-up hook on or off for this Python",
    "daemon": "hook a project's training processes as they appear",
    "lsp": "serve findings to an editor",
    "demo": "see probe find a NaN in a small model",
    "doctor": "say what works on this machine, and how to mend the rest",
}
EXAMPLE = """example:
  probe demo                      see it work
  probe run train.py --lr 3e-4    train as usual; a NaN is reported on the line that made it
  probe report                    show the findings again"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        # argparse's own status of 2 would read as a failed --fail-on.
        self.print_usage(sys.stderr)
        self.exit(1, f"{self.prog}: {message}\n")


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="probe",
        description="A numerical debugger for PyTorch.",
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"probe {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=name != "run")
        if name == chosen:
            module = importlib.import_module(f"probe_lsp.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def _what_was_meant(word: str) -> str:
    if word.endswith(".py"):
        return "to run a script, write `probe run SCRIPT`"
    return next((f"did you mean {name}?" for name in get_close_matches(word, COMMANDS)), "`probe --help` lists them")


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    first = next(iter(arguments), "--help")
    parser = _parser(first)
    if first not in COMMANDS and not first.startswith("-"):
        parser.error(f"there is no command {first!r}: {_what_was_meant(first)}")
    args = parser.parse_args(arguments or [first])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.main(args))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (ProbeError, OSError) as error:
        print(f"probe: {printable(str(error))}", file=sys.stderr)
        return 1
