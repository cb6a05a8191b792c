"""`probe compare`: the first line where two runs part, or how two checkpoints differ."""

import dataclasses
import filecmp
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from probe_lsp.analysis.comparing.checkpoints import checkpoint_files, checkpoint_findings
from probe_lsp.analysis.comparing.forward import Exact
from probe_lsp.analysis.comparing.runs import Comparison, aligned_steps, compare_runs
from probe_lsp.analysis.comparing.stored import store_comparison
from probe_lsp.analysis.comparing.trails import Stored
from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.report import Report
from probe_lsp.analysis.run import Run
from probe_lsp.analysis.streams import find_run
from probe_lsp.analysis.text import Printer, printable, tally, wants_colour
from probe_lsp.cli import tables
from probe_lsp.cli.progress import Bar, open_run
from probe_lsp.cli.report import THRESHOLD_FAILED, add_fail_on, as_json, fails
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.trace import layout
lazy from probe_lsp.numerics.saved_pairs import checkpoint_entries, measure_saved


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", type=Path, help="the run that is right: ours or msprobe's, or a checkpoint")
    parser.add_argument("target", type=Path, help="the one in doubt")
    parser.add_argument("--format", choices=("text", "json", "csv"), default="text")
    parser.add_argument(
        "--table", action="store_true", help="every pair of calls or tensors with its error, not findings"
    )
    add_fail_on(parser, "exit with 2 on a finding this severe or worse")


def main(args: Namespace) -> int:
    reference, target = _opened(args.reference), _opened(args.target)
    if isinstance(reference, Run) and isinstance(target, Run):
        report, verdict, table = _of_runs(reference, target)
    elif isinstance(reference, list) and isinstance(target, list):
        report, verdict, table = _of_checkpoints(reference, target)
    else:
        raise OptionError("one of these is a run and the other a checkpoint: give two runs, or two checkpoints")
    if args.table:
        tables.write(table, args.format)
    elif args.format == "csv":
        tables.write(tables.of_findings(report), "csv")
    elif args.format == "json":
        print(json.dumps(as_json(report), indent=2, allow_nan=False))
    else:
        printer = Printer(report.directory, wants_colour(sys.stdout), report.processes > 1)
        totals = [verdict, *(f"  not compared: {gap}" for gap in report.gaps)]
        print(*map(printer.finding, report.findings), "\n".join(map(printable, totals)), sep="\n\n")
    return THRESHOLD_FAILED if args.fail_on and fails(report.findings, args.fail_on) else 0


def _opened(path: Path) -> Run | list[Path]:
    try:
        return open_run(find_run(path))
    except TraceError:
        if files := checkpoint_files(path):
            return files
        raise


def _of_runs(reference: Run, target: Run) -> tuple[Report, str, Iterable[tables.Row]]:
    if is_itself := reference.path.samefile(target.path):
        hint = "a dump directory stands for its newest run, so name the runs in it"
        print(printable(f"probe: both sides are {target.path}; {hint}"), file=sys.stderr)
    saved = _SavedTensors()
    with Bar() as bar:
        comparison = compare_runs(reference, target, saved.measure, partial(bar.show, "comparing"))
    # Another tool's dump is left as it is, and a read-only run is compared all the same.
    if layout.processes(target.path) and not is_itself:
        with suppress(OSError, TraceError):
            store_comparison(target.path, comparison.report.findings)
    report = target.shown(dataclasses.replace(comparison.report, gaps=comparison.report.gaps + saved.problems[:1]))
    return report, _verdict(comparison, report), tables.of_steps(aligned_steps(reference, target, None, saved.measure))


def _verdict(comparison: Comparison, report: Report) -> str:
    ignored = f"; {report.ignored:,} ignored" * bool(report.ignored)
    return f"{tally(report.findings) or 'no findings'} in {comparison.extent}{ignored}: {comparison.verdict}"


def _of_checkpoints(reference: list[Path], target: list[Path]) -> tuple[Report, str, Iterable[tables.Row]]:
    entries = list(checkpoint_entries(reference, target))
    findings = list(checkpoint_findings(entries))
    tensors = [each for each in entries if each.is_tensor]
    verdict = f"{tally(findings) or 'no findings'} in {plural(len(tensors), 'tensor')}"
    if not fails(findings, "warning"):
        worst = max(each.error for each in tensors)
        verdict += f": they agree to {worst:.1e}" if worst else ": they are equal"
    return Report(0, False, 0, 1, True, [], findings, ""), verdict, tables.of_checkpoints(entries)


class _SavedTensors:
    """torch is imported only for two files that are not the same."""

    def __init__(self) -> None:
        self.problems: list[str] = []

    def measure(self, theirs: Stored, ours: Stored) -> Exact | None:
        try:
            for file in (theirs.file, ours.file):
                if file.parent.is_symlink() or not layout.is_own_file(file):
                    raise TraceError(f"{file} is missing, or is a link")
            if theirs.key == ours.key and filecmp.cmp(theirs.file, ours.file, shallow=False):
                return Exact(0.0, "")
            return measure_saved(theirs, ours)
        except (TraceError, OSError) as error:
            self.problems.append(f"some saved tensors, for which statistics stood in ({error})")
            return None
