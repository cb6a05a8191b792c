"""The arguments of `probe run` that choose what to record."""

from argparse import ArgumentParser

from probe_lsp.recording_plan import DETAILS


def add_recording(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("recording calls, for probe show and probe compare").add_argument
    add("--record", choices=(*DETAILS, "off"), help="how much of each call (the options below imply statistics)")
    add("--record-steps", metavar="STEPS", help="only in these steps, like 0,4-6,100-/50")
    add("--record-ranks", metavar="RANKS", help="only on these ranks")
    add("--record-tokens", metavar="TOKENS", help="only these calls of the model in each generation; 0 is the prompt")
    add("--record-modules", metavar="PATTERNS", help="only these modules, by path or class, and what is inside them")
    add("--record-ops", metavar="PATTERNS", help="only these operators")
    add("--record-range", metavar="FIRST..LAST", help="only from one module or operator to another")
    add("--record-only", metavar="WORDS", help="modules or operators, forward or backward, inputs or outputs")
