"""The acceptance cases, under every --deep."""

import json
import sys
from pathlib import Path

import pytest

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/expect.json"))
# Its NaN is absorbed before anything that the guard checks.
NEEDS_A_DEEP_STEP = "price-direction"


@pytest.mark.parametrize("deep", ["never", "auto", "always"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, deep, scripts, monkeypatch):
    expect = json.loads((case / "expect.json").read_text())
    monkeypatch.syspath_prepend(case)
    monkeypatch.delitem(sys.modules, "model", raising=False)

    run = scripts.watched(case / "train.py", deep)

    assert run.stdout == scripts.plain(case / "train.py").stdout
    if expect["healthy"] or (deep == "never" and case.name == NEEDS_A_DEEP_STEP):
        run.assert_quiet()
    else:
        [finding] = run.findings
        assert (Path(finding.location.file).name, finding.step) == (expect["file"], expect["step"])
        assert finding.location.line in expect["lines"]
        assert finding.rule == expect["kind"]
        assert run.report.gaps == []
