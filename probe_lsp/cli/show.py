"""`probe show`: list the calls and values that a run recorded."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

from probe_lsp.analysis.phrases import describe, library_place, short_place
from probe_lsp.analysis.recordings import FILTERS, Entry, Value, entries
from probe_lsp.analysis.text import printable
from probe_lsp.cli.arguments import add_run_path, chosen_run
from probe_lsp.cli.progress import open_run
from probe_lsp.cli.report import strict
from probe_lsp.errors import TraceError
from probe_lsp.recording_plan import plan_from
from probe_lsp.selection import Names
from probe_lsp.trace import layout
from probe_lsp.trace.recorded import RECORDED, RecordedCall
from probe_lsp.trace.records import Operand

DEEPEST_INDENT = 16


def add_arguments(parser: ArgumentParser) -> None:
    add_run_path(parser)
    parser.add_argument("--name", default="*", metavar="PATTERNS", help="only these saved values, operators or modules")
    parser.add_argument("--steps", help="only these steps, like 0,4-6")
    parser.add_argument("--ranks", help="only these ranks")
    parser.add_argument("--tokens", help="only these tokens")
    parser.add_argument("--modules", metavar="PATTERNS", help="only what is in the modules with these paths")
    parser.add_argument("--format", choices=("text", "jsonl"), default="text")


def main(args: Namespace) -> int:
    filters = plan_from("", {name: getattr(args, name) for name in FILTERS}, FILTERS)
    run = chosen_run(args.path)
    found = entries(run, Names(args.name), filters, lambda gap: print(f"probe: {printable(gap)}", file=sys.stderr))
    if (first := next(found, None)) is None:
        if any((process / RECORDED).exists() for process in layout.processes(run)):
            raise TraceError(f"nothing that {run} recorded fits these choices")
        if not layout.processes(run):
            raise TraceError(f"{run} holds no trace of probe's: `probe view` shows the calls in a dump of msprobe's")
        raise TraceError(f"{run} recorded no calls: run with `probe run --record statistics`, or call probe_lsp.save")
    if args.format == "jsonl":
        for entry in chain([first], found):
            print(json.dumps(_as_json(entry)))
        return 0
    report = open_run(run).report()
    for line in _as_text(chain([first], found), report.processes > 1):
        print(printable(line))
    for gap in report.gaps:
        print(f"not watched: {printable(gap)}")
    return 0


def _as_text(found: Iterable[Entry], show_ranks: bool) -> Iterator[str]:
    for (step, rank, token), group in groupby(found, attrgetter("step", "rank", "call.token")):
        yield f"step {step}" + f", rank {rank}" * show_ranks + f", token {token}" * (token is not None)
        around: list[RecordedCall] = []
        for entry in group:
            around = [each for each in around if each.depth < entry.call.depth and _is_inside(entry.call, each)]
            around.append(entry.call)
            indent = "  " * min(len(around), DEEPEST_INDENT)
            yield f"{indent}{_title(entry)}"
            lines = [*_lines("in", entry.inputs), *_lines("" if entry.call.kind == "saved" else "out", entry.outputs)]
            width = max((len(label) for label, _ in lines), default=0)
            yield from (f"{indent}│ {label:{width}}  {text}" for label, text in lines)


def _is_inside(call: RecordedCall, earlier: RecordedCall) -> bool:
    """The calls that were not chosen are missing, so a deeper call need not be in the one before it."""
    is_root = earlier.module == earlier.name
    return earlier.kind == "module" and (is_root or f"{call.module}.".startswith(f"{earlier.module}."))


def _title(entry: Entry) -> str:
    call, site = entry.call, entry.site
    if call.kind == "module":
        title = call.name if call.module == call.name else f"{call.module} ({call.name})"
    else:
        title = f"saved {call.name}" if call.kind == "saved" else call.name
        title += f" in {call.module}" * bool(call.module)
    places = [library_place(site.library)] if site and site.library else []
    places += [short_place(site.user)] if site and site.user else []
    return f"{title}  {', from '.join(places)}".rstrip()


def _lines(side: str, values: list[Value]) -> Iterator[tuple[str, str]]:
    for value in values:
        label = f"{side} {value.name}".strip() or "value"
        yield label, _describe(value)
        yield from ((f"{label} grad", _describe(each)) for each in value.gradients)


def _describe(value: Value) -> str:
    if value.dtype is None:
        return str(value.plain)
    text = describe(Operand(value.dtype, value.shape, value.stats)) if value.stats else f"{value.dtype}{[*value.shape]}"
    if value.checksum is not None:
        text += f"  crc {value.checksum:08x}"
    return text + "  stored" * (value.file is not None) + "  NOT stored" * value.is_left_out


def _as_json(entry: Entry) -> dict[str, Any]:
    call, place = entry.call, entry.place
    return {
        "step": entry.step,
        "rank": entry.rank,
        "token": call.token,
        "kind": call.kind,
        "name": call.name,
        "module": call.module or None,
        "depth": call.depth,
        "file": place and place.file,
        "line": place and place.line,
        "column": place and place.column,
        "inputs": list(map(_value_as_json, entry.inputs)),
        "outputs": list(map(_value_as_json, entry.outputs)),
    }


def _value_as_json(value: Value) -> dict[str, Any]:
    if value.dtype is None:
        return {"name": value.name, "value": strict(value.plain) if isinstance(value.plain, float) else value.plain}
    return {
        "name": value.name,
        "dtype": value.dtype,
        "shape": value.shape,
        "stats": value.stats and {name: strict(each) for name, each in value.stats._asdict().items()},
        "checksum": None if value.checksum is None else f"{value.checksum:08x}",
        "tensor": value.file and {"file": str(value.file), "key": value.key},
        "left_out": value.is_left_out,
        "gradients": list(map(_value_as_json, value.gradients)),
    }
