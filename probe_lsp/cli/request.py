"""`probe request`: steer a live run."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from probe_lsp.analysis.run import Run
from probe_lsp.cli.arguments import add_run_path, chosen_run
from probe_lsp.daemon.requests import REQUESTS, ask
from probe_lsp.errors import OptionError

MOST_STEPS = 10_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("request", choices=REQUESTS)
    add_run_path(parser)
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="how many deep steps (default: 1)")


def main(args: Namespace) -> int:
    if not 1 <= args.steps <= MOST_STEPS:
        raise OptionError(f"--steps must be from 1 to {MOST_STEPS}, not {args.steps}")
    print(ask(Run(chosen_run(args.path)), args.request, args.steps))
    return 0
