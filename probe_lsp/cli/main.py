"""Parsing the command line."""

from __future__ import annotations

import argparse
import os
import sys

from probe_lsp import __version__
from probe_lsp.errors import ProbeError
from probe_lsp.options import DEEP_CHOICES, ON_FAULT_CHOICES, Options, parse_size

EXAMPLE = """example:
  probe run train.py --lr 3e-4    train as usual; a NaN is reported on the line that made it
  probe report                    show the findings again"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        # argparse's own status of 2 would read as a failed --fail-on.
        self.print_usage(sys.stderr)
        self.exit(1, f"{self.prog}: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="probe",
        description="A numerical debugger for PyTorch.",
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"probe {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    run = commands.add_parser(
        "run",
        help="run a program and watch its numbers",
        usage="probe run [options] (SCRIPT ARGS... | -m MODULE ARGS... | -- COMMAND...)",
        description="Run a program, unchanged, and report each NaN or Inf on the expression that made it.",
        allow_abbrev=False,
    )
    run.add_argument("--dir", default=".probe", help="where traces go (default: .probe)")
    run.add_argument(
        "--deep",
        choices=DEEP_CHOICES,
        default="auto",
        help="when to take statistics of every call (default: auto, the first 16 steps, thinning to 1 in 256)",
    )
    run.add_argument(
        "--on-fault",
        choices=ON_FAULT_CHOICES,
        default="continue",
        help="only report (the default), drop the update, end the run, or open pdb at the culprit",
    )
    run.add_argument("--no-replay", action="store_true", help="never run the program's code again to locate a fault")
    run.add_argument(
        "--max-size", default="256MB", metavar="SIZE", help="limit on each process's trace (default: 256MB)"
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    report = commands.add_parser("report", help="print a run's findings", description="Print a run's findings.")
    report.add_argument("path", nargs="?", default=".probe", help="a run, or a dump directory for its newest run")
    report.add_argument("--format", choices=("text", "json", "sarif"), default="text")
    report.add_argument("--fail-on", choices=("error", "warning"), help="exit with 2 on a finding this severe or worse")
    return parser


def main(arguments: list[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        if args.command == "run":
            from probe_lsp.cli.run import run

            options = Options("", args.deep, args.on_fault, not args.no_replay, parse_size(args.max_size))
            run(args.program if args.module is None else ["-m", *args.module, *args.program], args.dir, options)
        from probe_lsp.cli.report import report

        return report(args.path, args.format, args.fail_on)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ProbeError, OSError) as error:
        from probe_lsp.analysis.text import printable

        print(f"probe: {printable(str(error))}", file=sys.stderr)
        return 1
