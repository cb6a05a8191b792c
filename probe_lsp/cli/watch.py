"""`probe watch`: follow the runs in a dump directory, on a terminal, in a log or in CI."""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

lazy from rich.live import Live
lazy from rich.text import Text

from probe_lsp.analysis.phrases import number
from probe_lsp.analysis.run import FINISHED
from probe_lsp.analysis.text import Printer, printable, wants_colour
from probe_lsp.cli.progress import open_run
from probe_lsp.cli.report import THRESHOLD_FAILED, add_fail_on, fails, finding_as_json, strict
from probe_lsp.daemon.following import Followed, follow
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.settings import load_settings
from probe_lsp.trace.records import Finding
lazy from probe_lsp.cli.run_table import run_table

SECONDS_BETWEEN_PROGRESS_LINES = 30.0
# `probe run train.py & probe watch --fail-on error` must not judge the run before.
SECONDS_FOR_A_RUN_TO_APPEAR = 2.0
LONGEST_COMMAND_SECONDS = 60

Show = Callable[[list[Followed], list[tuple[Followed, Finding]]], None]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dir", nargs="?", help="a dump directory, or one run (default: .probe)")
    parser.add_argument("--format", choices=("text", "jsonl"), default="text")
    add_fail_on(parser, "exit with 2 at a finding this severe or worse, and with 0 once the runs have finished")
    parser.add_argument(
        "--exec", metavar="CMD", help="run this in a shell for each new finding, given as JSON on stdin"
    )


def main(args: Namespace) -> int:
    directory = Path(args.dir or load_settings(os.curdir).dir).expanduser().absolute()
    if directory.exists() and not directory.is_dir():
        raise OptionError(f"{directory} is not a directory: give a dump directory or a run")
    if directory.exists():
        # Raises if it is another user's.
        os.listdir(directory)
    else:
        print(printable(f"probe: waiting for {directory}, which does not exist yet"), file=sys.stderr)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    began = time.monotonic()
    history: set[Path] | None = None
    with closing(follow(directory, open_run)) as looks, _display(args.format) as show, _commands(args.exec) as announce:
        for runs in looks:
            if history is None:
                history = {each.path for each in runs if each is not runs[-1] or each.state != "starting"}
            history -= {each.path for each in runs if each.state in ("live", "paused")}
            news = [(each, finding) for each in runs for finding in each.new_findings()]
            show(runs, news)
            for each, finding in news:
                if each.path not in history:
                    announce(_finding_event(each, finding))
            judged = [each for each in runs if each.path not in history]
            if not judged and time.monotonic() - began > SECONDS_FOR_A_RUN_TO_APPEAR:
                judged = runs[-1:]
            if args.fail_on and (status := _verdict(judged, args.fail_on)) is not None:
                return status
    return 0


def _verdict(runs: list[Followed], threshold: str) -> int | None:
    if any(each.report and fails(each.report.findings, threshold) for each in runs):
        return THRESHOLD_FAILED
    if problem := next((each.problem for each in runs if each.problem), None):
        raise TraceError(problem)
    return 0 if runs and all(each.state in FINISHED for each in runs) else None


@contextmanager
def _display(format: str) -> Iterator[Show]:
    if format == "jsonl" or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        yield _Lines(format == "jsonl").show
        return

    def show(runs: list[Followed], news: list[tuple[Followed, Finding]]) -> None:
        for each, finding in news:
            live.console.print(Text.from_ansi(_finding_text(each, finding, colour) + "\n"), soft_wrap=True)
        for problem in {each.problem for each in runs if each.problem} - problems:
            problems.add(problem)
            live.console.print(Text(printable(problem), "red"))
        live.update(run_table(runs, *live.console.size) if runs else Text("no runs yet", "dim"), refresh=True)

    colour = wants_colour(sys.stdout)
    problems: set[str] = set()
    with Live(auto_refresh=False) as live:
        yield show


class _Lines:
    """A line when a run changes its state, and now and then while it goes on."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._said: dict[Path, tuple[str, float]] = {}

    def show(self, runs: list[Followed], news: list[tuple[Followed, Finding]]) -> None:
        for each, finding in news:
            print(json.dumps(_finding_event(each, finding)) if self._as_json else _finding_text(each, finding, False))
        for each in runs:
            state, when = self._said.get(each.path, ("", 0.0))
            if each.state != state or (state == "live" and time.monotonic() - when > SECONDS_BETWEEN_PROGRESS_LINES):
                self._said[each.path] = (each.state, time.monotonic())
                print(json.dumps(_run_event(each)) if self._as_json else _run_line(each))


def _finding_event(each: Followed, finding: Finding) -> dict[str, Any]:
    return {"event": "finding", "run": str(each.path), **finding_as_json(finding)}


def _finding_text(each: Followed, finding: Finding, colour: bool) -> str:
    assert each.report
    printer = Printer(each.report.directory, colour, each.report.processes > 1)
    return f"{printable(each.path.name)}  {printer.finding(finding)}"


def _run_event(each: Followed) -> dict[str, Any]:
    last, rate = each.run and each.run.last_step, each.rate()
    return {
        "event": "run",
        "run": str(each.path),
        "state": each.state,
        "step": last.number if last else None,
        "rate": rate and strict(rate),
        "loss": last.loss and strict(last.loss) if last else None,
        "findings": len(each.report.findings) if each.report else 0,
        "problem": each.problem or None,
    }


def _run_line(each: Followed) -> str:
    last, rate = each.run and each.run.last_step, each.rate()
    facts: list[Any] = [
        last and f"step {last.number}",
        last and last.loss is not None and f"loss {number(last.loss)}",
        each.state == "live" and rate and f"{number(rate)} steps/s",
        each.problem,
    ]
    return printable(f"{each.path.name}  {', '.join(filter(None, [each.state, *facts]))}")


@contextmanager
def _commands(command: str | None) -> Iterator[Callable[[dict[str, Any]], object]]:
    """They run one at a time beside the watching, and are waited for unless that is interrupted."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield lambda event: command and pool.submit(_execute, command, json.dumps(event) + "\n")
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            raise


def _execute(command: str, text: str) -> None:
    try:
        # Its output goes to stderr, so that stdout stays JSON.
        subprocess.run(command, shell=True, input=text.encode(), stdout=2, timeout=LONGEST_COMMAND_SECONDS, check=True)
    except subprocess.CalledProcessError as error:
        print(f"probe: the --exec command ended with status {error.returncode}", file=sys.stderr)
    except subprocess.TimeoutExpired:
        print(f"probe: the --exec command was stopped after {LONGEST_COMMAND_SECONDS} seconds", file=sys.stderr)
