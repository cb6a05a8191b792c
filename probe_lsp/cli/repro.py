"""`probe repro`: a standalone script that shows a finding."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from probe_lsp.analysis.repro import finding_by_id, write_repro
from probe_lsp.analysis.text import printable
from probe_lsp.cli.arguments import add_run_path, chosen_run
from probe_lsp.cli.progress import open_run


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("finding", help="a finding's id, or enough of its beginning to tell it from the others")
    add_run_path(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="PATH", help="the script, or its directory (default: .)"
    )


def main(args: Namespace) -> int:
    run = open_run(chosen_run(args.path))
    script = write_repro(run, finding_by_id(run, args.finding), args.output)
    print(printable(f"wrote {script} and {script.with_suffix('.safetensors')}, which holds some of the run's data"))
    print(printable(f"run it with: python {shlex.quote(str(script))}"))
    return 0
