"""The outcome of one check."""

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    """With "limited", probe does its main job, but a feature is missing or slower."""

    state: Literal["ok", "limited", "broken"]
    subject: str
    what: str
    mend: str = ""


def last_line(output: str) -> str:
    """Of a failed process, which is its error."""
    return output.strip().rpartition("\n")[2].removeprefix("probe: ") or "it ended without a word"
