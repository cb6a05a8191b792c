"""Arguments that several commands take."""

import os
from argparse import ArgumentParser
from pathlib import Path

from probe_lsp.analysis.streams import find_run
from probe_lsp.settings import load_settings


def add_run_path(parser: ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="a run, or a dump directory for its newest run (default: .probe)")


def chosen_run(path: str | None) -> Path:
    return find_run(Path(path or load_settings(os.curdir).dir))
