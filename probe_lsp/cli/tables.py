"""A comparison as rows: in CSV that a spreadsheet takes as text, in JSON, or in columns."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence

from probe_lsp.analysis.comparing.checkpoints import Entry
from probe_lsp.analysis.comparing.outline import place_of
from probe_lsp.analysis.comparing.runs import AlignedStep, Call
from probe_lsp.analysis.phrases import short_place
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.text import printable
from probe_lsp.cli.report import as_json

Cell = str | int | float | None
# A table's first row is its heading.
Row = Sequence[Cell]
_FINDING_COLUMNS = (
    "id rule severity message file line column end_line end_column step last_step count rank module op phase"
)
_STARTS_A_FORMULA = ("=", "+", "-", "@")


def of_findings(report: Report) -> Iterator[Row]:
    yield (columns := _FINDING_COLUMNS.split())
    for finding in as_json(report)["findings"]:
        finding["message"] = finding["message"].replace("\n", " | ")
        yield [finding[column] for column in columns]


def of_steps(steps: Iterable[AlignedStep]) -> Iterator[Row]:
    yield (
        "step",
        "rank",
        "place",
        "module",
        "op",
        "reference",
        "target",
        "error",
        "allowed",
        "gradient_error",
        "verdict",
    )
    for step in steps:
        for index, pair in enumerate(step.pairs):
            call = pair.target or pair.reference
            assert call
            verdict = "first" if index == step.first_divergence else "differs" if pair.differs else "agrees"
            verdict = verdict if pair.reference and pair.target else "unpaired"
            place = place_of(call.site)
            where = step.step, step.rank, short_place(place) if place else None, call.node.module, call.node.op
            errors = map(_known, (pair.error, pair.allowed if pair.error else math.nan, pair.gradient_error))
            yield *where, _kind(pair.reference), _kind(pair.target), *errors, verdict


def of_checkpoints(entries: Iterable[Entry]) -> Iterator[Row]:
    yield "name", "reference", "target", "error", "largest_error", "cosine"
    for each in entries:
        if each.is_tensor or each.reference != each.target:
            yield each.name, each.reference, each.target, *map(_known, (each.error, each.largest, each.cosine))


def write(table: Iterable[Row], format: str) -> None:
    if format == "csv":
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_csv_cell, row) for row in table)
    elif format == "json":
        heading, *rows = table
        print(json.dumps([dict(zip(heading, row, strict=True)) for row in rows], indent=2, allow_nan=False))
    else:
        lines = [[_text_cell(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print("\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines))


def _kind(call: Call | None) -> str | None:
    return call and f"{call.node.dtype}{list(call.node.shape)}"


def _known(number: float) -> Cell:
    return None if math.isnan(number) else "inf" if math.isinf(number) else number


def _csv_cell(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    # Where the separator is a semicolon, a spreadsheet starts a cell after each one.
    parts = printable(cell).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_STARTS_A_FORMULA) else part for part in parts)


def _text_cell(cell: Cell) -> str:
    return "" if cell is None else f"{cell:.3g}" if isinstance(cell, float) else printable(str(cell))
