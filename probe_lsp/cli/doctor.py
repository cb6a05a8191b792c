"""`probe doctor`: what works on this machine, and how to mend what does not."""

import platform
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from probe_lsp import __version__
from probe_lsp.analysis.text import printable
from probe_lsp.doctor.surroundings import check_file_events, check_front_ends, check_path, check_project
from probe_lsp.doctor.training import check_training
from probe_lsp.doctor.verdict import Verdict

CHECKS = {
    "project": check_project,
    "PATH": check_path,
    "training": check_training,
    "front ends": check_front_ends,
    "file events": check_file_events,
}
_STYLES = {"ok": "green", "limited": "bold yellow", "broken": "bold red"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = "Try probe on a small training of its own, and say what works here. Exits with 1 if broken."


def main(args: Namespace) -> int:
    console = Console(soft_wrap=True)
    python = f"Python {platform.python_version()} at {sys.executable}"
    console.print(Text(printable(f"probe {__version__}, {python}, {platform.platform()}") + "\n"))
    is_broken = False
    for name, check in CHECKS.items():
        with console.status(f"trying {name}"):
            verdicts = list(_verdicts_of(name, check))
        for state, subject, what, mend in verdicts:
            console.print(Text.assemble((f"{state:8}", _STYLES[state]), (f"{subject:13}", "bold"), printable(what)))
            if mend:
                console.print(Text.assemble((f"{'help: ':>27}", "bold"), printable(mend)))
            is_broken |= state == "broken"
    return int(is_broken)


def _verdicts_of(name: str, check: Callable[[], Iterator[Verdict]]) -> Iterator[Verdict]:
    """Anything may be wrong on a machine that needs the doctor, and the other checks are still of use."""
    try:
        yield from check()
    except Exception as error:
        yield Verdict("broken", name, f"it could not be tried: {error!r}")
