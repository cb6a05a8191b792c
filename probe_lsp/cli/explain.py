"""`probe explain`: a rule's cause, an example and the remedy."""

from argparse import ArgumentParser, Namespace

from rich.console import Console
from rich.markdown import Markdown
from rich.table import Table

from probe_lsp.rules import RULES, explanation

WIDEST = 110


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="such as dead-layer; without one, all are listed")


def main(args: Namespace) -> int:
    console = Console(highlight=False)
    if args.rule is None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        for row in RULES.items():
            table.add_row(*row)
        console.print(table)
    elif console.is_terminal:
        text = Markdown(explanation(args.rule), hyperlinks=False)
        console.print(text, width=min(WIDEST, console.width))
    else:
        print(explanation(args.rule), end="")
    return 0
