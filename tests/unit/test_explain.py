"""`probe explain`, and the manual behind it."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import msgspec
import pytest

from probe_lsp.cli.main import main
from probe_lsp.rules import MANUAL, RULES
from probe_lsp.thresholds import Thresholds

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_is_explained(rule, capsys):
    assert main(["explain", rule]) == 0
    text = capsys.readouterr().out
    assert re.findall(r"^##.*", text, re.M) == [f"### {rule}"]
    assert ("```python" in text and "**Remedy.**" in text) or re.search(r"\(\w+\.md\S*\) has the", text)


def test_an_unknown_rule_is_refused_and_none_lists_them(capsys):
    assert main(["explain", "dead"]) == 1
    assert "there is no rule 'dead'" in capsys.readouterr().err
    assert main(["explain"]) == 0
    assert re.findall(r"^\S+", capsys.readouterr().out, re.M) == list(RULES)


def test_the_manual_gives_each_threshold_with_its_default():
    table = MANUAL.read_text().partition("## Thresholds")[2]
    listed = {key: float(value) for key, value in re.findall(r"^\| `([\w-]+)` \| ([\d.e]+) \|", table, re.M)}
    assert listed == msgspec.to_builtins(Thresholds())


@pytest.mark.slow
def test_it_works_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path)
    code = "from probe_lsp import rules; print(rules.MANUAL, rules.explanation('broadcast'))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.startswith(str(tmp_path))
    assert "(32, 1) against (32,)" in printed
