"""Merging ranks, and findings as text and JSON."""

import json
import math

from msgspec.structs import replace

from probe_lsp.analysis.report import merge
from probe_lsp.analysis.text import Printer
from probe_lsp.cli.report import as_json
from probe_lsp.trace.records import Finding, Location, Operand
from probe_lsp.trace.stats import Stats
from probe_lsp.trace.summary import Summary

PLACE = Location("/project/model.py", 23, 7, 23, 13, "\t数 = (x.log())")
FINDING = Finding("a", "nonfinite-forward", "error", 9, 9, 0, "forward", "log made NaN", "clamp it", PLACE)


def merged(*ranks):
    return merge([Summary(steps=12, ended=True, findings={each.id: each for each in rank}) for rank in ranks])


def test_findings_come_by_severity_then_step_then_cause_before_effect():
    elsewhere = replace(PLACE, line=1)
    findings = [
        replace(FINDING, id="warning", severity="warning", step=1, location=elsewhere),
        replace(FINDING, id="effect", phase="update"),
        replace(FINDING, id="cause"),
        replace(FINDING, id="early", step=2),
    ]
    assert [each.id for each in merged(findings).findings] == ["early", "cause", "effect", "warning"]


def test_one_cause_is_one_finding_over_ranks_and_severities():
    again = replace(FINDING, rank=1, step=10, last_step=11)
    received = replace(FINDING, id="b", rank=2, exact=False, phase="backward")
    foreshadowed = replace(FINDING, id="c", severity="warning", step=3)
    [only] = merged([FINDING, foreshadowed], [again], [received]).findings
    assert (only.id, only.rank, only.step, only.last_step) == ("a", 0, 9, 11)


def test_carets_line_up_after_tabs_and_wide_characters():
    assert Printer("/project", colour=False, show_ranks=False).finding(FINDING).splitlines() == [
        "error[nonfinite-forward] model.py:23:7  step 9",
        "   23 │     数 = (x.log())",
        "      │           ^^^^^^ log made NaN",
        "      help: clamp it",
    ]


def test_text_from_a_trace_cannot_steer_the_terminal():
    evil = "\x1b]0;owned\x07\r\u202e"
    place = replace(PLACE, file=evil, text=evil)
    finding = replace(
        FINDING, rule=evil, module=evil, what=evil, remedy=evil, notes=[evil], location=place, library=place
    )
    report = merge([Summary(findings={"a": finding}, gaps=[evil])])
    text = Printer("", colour=False, show_ranks=True).report(report)
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"\x1b]0;owned" in text


def test_json_is_strict():
    operand = Operand("float32", (1,), Stats(math.nan, math.nan, math.nan, math.inf, 1, 0, 0, 0))
    text = json.dumps(as_json(merged([replace(FINDING, inputs=[operand])])), allow_nan=False)
    assert json.loads(text)["findings"][0]["inputs"][0].items() >= {"min": "nan", "norm": "inf"}.items()


def test_no_findings_comes_with_what_was_watched():
    report = merge([Summary(steps=1200, deep_steps=24, gaps=["work inside a CUDA graph"], ended=True)])
    text = Printer("", colour=False, show_ranks=False).report(report)
    assert text == "no findings in 1,200 steps (24 deep)\n  not watched: work inside a CUDA graph"
