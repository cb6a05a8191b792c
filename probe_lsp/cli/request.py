"""`probe request`: steer a live run."""

from argparse import ArgumentParser, Namespace

from probe_lsp.cli.arguments import add_run_path, chosen_run
from probe_lsp.cli.progress import open_run
from probe_lsp.daemon.requests import REQUESTS, ask
from probe_lsp.errors import OptionError
from probe_lsp.perturbation_plan import parse_modes

MOST_STEPS = 10_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("request", choices=REQUESTS)
    add_run_path(parser)
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="how many steps (default: 1)")
    parser.add_argument(
        "--modes", default="", help="for perturb: as in --perturb=MODES (default: the run's, or shadow)"
    )


def main(args: Namespace) -> int:
    if not 1 <= args.steps <= MOST_STEPS:
        raise OptionError(f"--steps must be from 1 to {MOST_STEPS}, not {args.steps}")
    if args.modes and (args.request != "perturb" or not parse_modes(args.modes)):
        raise OptionError("--modes goes with `probe request perturb`, and names at least one mode")
    print(ask(open_run(chosen_run(args.path)), args.request, args.steps, args.modes))
    return 0
