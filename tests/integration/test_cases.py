"""The acceptance cases, under every --deep."""

import json
import sys
from pathlib import Path

import pytest

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/expect.json"))
# Its NaN is absorbed before anything that the guard checks.
NEEDS_A_DEEP_STEP = "price-direction"
SILENT_RULES = {
    "adapter-finetune": "no-gradient",
    "crowd-counter": "dead-layer",
    "draft-model": "lost-update",
    "house-prices": "broadcast",
    "sequence-adder": "exploding-gradient",
    "stacked-regressor": "not-optimized",
    "world-model": "stale-gradient",
}


@pytest.mark.parametrize("deep", ["never", "auto", "always"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, deep, scripts, monkeypatch):
    expect = json.loads((case / "expect.json").read_text())
    monkeypatch.syspath_prepend(case)
    monkeypatch.delitem(sys.modules, "model", raising=False)

    run = scripts.watched(case / "train.py", deep)

    assert run.stdout == scripts.plain(case / "train.py").stdout
    if expect["healthy"] or (deep == "never" and case.name in (NEEDS_A_DEEP_STEP, *SILENT_RULES)):
        run.assert_quiet()
    else:
        [finding] = run.findings
        assert (Path(finding.location.file).name, finding.step) == (expect["file"], expect["step"])
        assert finding.location.line in expect["lines"]
        assert finding.rule == SILENT_RULES.get(case.name, expect["kind"])
        assert run.report.gaps == []
