"""`probe lsp`: the language server, on standard input and output."""

import gc
import logging
from argparse import SUPPRESS, ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    # Many clients pass it unasked.
    parser.add_argument("--stdio", action="store_true", help=SUPPRESS)


def main(args: Namespace) -> int:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("probe_lsp").setLevel(logging.INFO)
    # The protocol's types are some hundred thousand objects, none of which is ever garbage.
    gc.disable()
    from probe_lsp.server.app import build_server

    server = build_server()
    gc.freeze()
    gc.enable()
    server.start_io()
    return 0
