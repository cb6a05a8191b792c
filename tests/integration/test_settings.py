"""`[tool.probe]` and ignore comments hold during the run and in every report of it."""

import json

import pytest

from probe_lsp.analysis.run import Run
from probe_lsp.cli.main import main
from probe_lsp.errors import OptionError
from probe_lsp.settings import Settings, load_settings

FAULTY = """
layer = nn.Linear(2, 2)
y = torch.log(
    layer(torch.ones(2)) - 9,  {comment}
)
y.sum().backward()
finished = True
"""


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("comment", "is_ignored"),
    [
        ("# probe: ignore[nonfinite-forward]", True),
        ("# noqa  #probe:ignore[nonfinite-input, nonfinite-forward] on purpose", True),
        ("# probe: ignore", True),
        ("# probe: ignore[nonfinite-backward]", False),
    ],
)
def test_a_comment_on_any_line_of_the_expression(comment, is_ignored, scripts):
    run = scripts.watched(FAULTY.format(comment=comment))
    assert (len(run.findings), run.report.ignored) == (not is_ignored, is_ignored)
    assert ("error[" not in run.stderr, "1 ignored" in run.stderr) == (is_ignored, is_ignored)
    run.path.unlink()
    assert Run(run.directory).report().ignored == is_ignored


def test_a_comment_added_or_removed_afterwards_counts(scripts, capsys):
    run = scripts.watched(FAULTY.format(comment=""))
    scripts.write("import os\n" + FAULTY.format(comment="# probe: ignore[nonfinite-forward]"))
    assert main(["report", str(run.directory), "--fail-on", "error"]) == 0
    assert "no findings in 1 step (0 deep); 1 ignored" in capsys.readouterr().out
    scripts.write(FAULTY.format(comment=""))
    assert main(["report", str(run.directory), "--fail-on", "error"]) == 2


@pytest.mark.parametrize("table", ['ignore = ["nonfinite-forward"]', 'severity.nonfinite-forward = "info"'])
def test_what_is_no_error_to_the_project_does_not_stop_its_run(table, scripts, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f'[tool.probe]\non-fault = "stop"\n{table}')
    run = scripts.watched(FAULTY.format(comment=""))
    assert run.scope["finished"] and not run.findings and "error[" not in run.stderr


def test_run_defaults_come_from_the_nearest_table_and_flags_win(scripts, shell, tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(
        b'\xef\xbb\xbf[tool.probe]\r\ndir = "out/traces"\r\ndeep = "never"\r\non-fault = "stop"\r\nmax-size = "1 MB"\r\n'
    )
    (inner := tmp_path / "package").mkdir()
    (inner / "pyproject.toml").write_text("[project]\nname = 'probe-user'\nthis is no TOML")
    assert load_settings(inner).dir == str(tmp_path / "out" / "traces")
    assert shell("probe", "run", "--on-fault", "continue", scripts.write(FAULTY.format(comment=""))).returncode == 0
    report = json.loads(shell("probe", "report", "--format", "json").stdout)
    assert (report["run"]["deep_steps"], len(report["findings"]), (tmp_path / ".probe").exists()) == (0, 1, False)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('deap = "never"', "unknown field `deap`"),
        ('deep = "sometimes"', "deep must be one of auto, always, never"),
        ('replay = "no"', "Expected `bool`, got `str` - at `tool.probe.replay`"),
        ('max-size = "lots"', "'lots' is not a size"),
        ('severity.nonfinite-input = "fatal"', "use error, warning or info"),
        ("ignore = [", "Invalid value"),
    ],
)
def test_a_mistake_is_named_with_its_file(table, complaint, tmp_path):
    assert load_settings(tmp_path) == Settings()
    (tmp_path / "pyproject.toml").write_text(f"[tool.probe]\n{table}")
    with pytest.raises(OptionError) as error:
        load_settings(tmp_path)
    assert str(error.value).startswith(f"{tmp_path}/pyproject.toml: ") and complaint in str(error.value)
