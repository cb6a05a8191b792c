"""`probe view`: browse a run in the terminal."""

import gc
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from probe_lsp.analysis.streams import find_run
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.settings import load_settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "reference", nargs="?", metavar="REFERENCE", help="a run to show beside the other, as in `probe compare`"
    )
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="a run, or a dump directory for its newest run (default: .probe)"
    )
    parser.usage = "probe view [[REFERENCE] PATH]"


def main(args: Namespace) -> int:
    *reference, path = [each for each in (args.reference, args.path) if each is not None] or [None]
    place = Path(path or load_settings(os.curdir).dir)
    # An empty directory is waited on, and so is the default one before the first run has made it.
    if path and not place.is_dir():
        find_run(place)
    other = find_run(Path(reference[0])) if reference and reference[0] else None
    if other and other.samefile(find_run(place)):
        raise OptionError(f"both mean {other}: a dump directory stands for its newest run, so name the runs in it")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise TraceError("view needs a terminal: `probe report` and `probe watch` write to a pipe or a file")
    # Textual draws on the next tick of this clock, which stands still when there is nothing to draw.
    os.environ.setdefault("TEXTUAL_FPS", "250")
    # A key press waits so long for a comparison in the background, each time that it has touched the terminal.
    sys.setswitchinterval(0.0005)
    gc.disable()
    from probe_tui.app import Browser

    # A full collection that walked the imported modules would hold up a key press.
    gc.freeze()
    # So would the many that a large graph's objects set off.
    gc.set_threshold(20_000, 5, 50)
    gc.enable()
    browser = Browser(place, other)
    browser.run()
    return browser.return_code or 0
