"""`probe watch` in a pipe, in CI and on a terminal."""

import json
import math
import os
import pty
import shutil
import signal

import pytest

from probe_lsp.analysis.digest import sparkline
from probe_lsp.cli import watch
from probe_lsp.daemon import following
from probe_lsp.trace.records import End, Finding

NASTY = "$(touch pwned) `touch pwned` [bold]\x1b[2J"


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(watch, "SECONDS_FOR_A_RUN_TO_APPEAR", 0)
    monkeypatch.setattr(following, "SECONDS_BETWEEN_LOOKS", 0.01)


def events_until(process, **wanted):
    events = []
    while not events or not events[-1].items() >= wanted.items():
        events.append(json.loads(process.stdout.readline()))
    return events


def test_it_copes_with_a_directory_that_is_missing_made_again_and_copied_into(tmp_path, spawn, write_run, eventually):
    process = spawn("-m", "probe_lsp", "watch", "dumps", "--format", "jsonl", "--exec", "cat >> heard; echo noise")
    assert "does not exist yet" in process.stderr.readline()
    first = write_run(tmp_path / "dumps", ending="live")
    assert events_until(process, state="live", step=9)[-1]["rate"] == pytest.approx(5)
    first.writers[0].append([Finding("ab", "nonfinite-forward", "error", 9, 9, 0, "forward", NASTY, "remedy"), End(0)])
    [finding] = [each for each in events_until(process, state="ended") if each["event"] == "finding"]
    assert (finding["run"], finding["message"].startswith(NASTY)) == (str(first.path), True)

    shutil.move(tmp_path / "dumps", tmp_path / "away")
    second = write_run(tmp_path / "remote", 300, 299, host="elsewhere")
    # As rsync does it: under a hidden name first, and here with the index before the segments.
    for file in sorted(second.path.glob("*/*"), reverse=True):
        copy = tmp_path / "dumps" / file.relative_to(tmp_path / "remote")
        copy.parent.mkdir(parents=True, exist_ok=True)
        os.rename(shutil.copy2(file, copy.with_name(f".{copy.name}.Xy12")), copy)
    events = events_until(process, state="ended", step=299)
    shutil.move(tmp_path / "away" / first.path.name, tmp_path / "dumps")
    write_run(tmp_path / "dumps", 77)
    events += events_until(process, step=76)

    assert [each["id"] for each in events if each["event"] == "finding"] == ["1f3a"]
    heard = lambda: [json.loads(line) for line in (tmp_path / "heard").read_text().splitlines()]  # noqa: E731
    eventually(lambda: len(heard()) == 2)
    assert (heard()[0], (tmp_path / "pwned").exists()) == (finding, False)


@pytest.mark.parametrize(
    ("severity", "threshold", "status"), [("error", "error", 2), ("warning", "warning", 2), ("warning", "error", 0)]
)
def test_fail_on_judges_the_newest_run(severity, threshold, status, tmp_path, write_run, probe):
    write_run(tmp_path, ranks=0)
    write_run(tmp_path, fault_at=1)
    run = write_run(tmp_path, fault_at=3, severity=severity, what=NASTY)
    for path in (tmp_path, run.path):
        result = probe("watch", path, "--fail-on", threshold, "--exec", f"touch '{tmp_path}/called'")
        assert (result.status, "\x1b" in result.out) == (status, False)
        assert f"{run.path.name}  {severity}[nonfinite-forward]  step 3\n" in result.out
        assert f"{run.path.name}  ended, step 9, loss 0.1\n" in result.out
    assert not (tmp_path / "called").exists()


def test_fail_on_does_not_wait_for_a_live_run_but_for_the_command(tmp_path, write_run, probe):
    write_run(tmp_path, fault_at=3, ending="live")
    result = probe("watch", tmp_path, "--fail-on", "error", "--exec", "sleep 0.2; exit 5")
    assert (result.status, result.err) == (2, "probe: the --exec command ended with status 5\n")


def test_what_cannot_be_read_is_no_pass(tmp_path, write_run, probe):
    index = write_run(tmp_path).writers[0].process / "index.msgpack"
    index.write_bytes(b"PROBE\n\x09\x00\x09\x00")
    assert [probe("watch", path, "--fail-on", "error").status for path in (tmp_path, index)] == [1, 1]


def test_a_terminal_gets_a_table_and_its_cursor_back(tmp_path, spawn, write_run):
    write_run(tmp_path, 100, 50, "live", what=NASTY)
    ours, theirs = pty.openpty()
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    environment = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1", "PYTHONUTF8": "1"}
    process = spawn("-m", "probe_lsp", "watch", ".", stdout=theirs, env=environment, preexec_fn=restore)
    screen = b""
    while b"1 error" not in screen:
        screen += os.read(ours, 9999)
    process.send_signal(signal.SIGINT)
    while b"\x1b[?25h" not in screen:
        screen += os.read(ours, 9999)
    os.close(ours), os.close(theirs)
    assert (process.wait(), process.stderr.read()) == (130, "")
    assert all(each in screen.decode() for each in ("live", " 99 ", " 0.01 ", "█▃", "[bold]\\x1b[2J"))


def test_a_sparkline_takes_any_numbers():
    assert [sparkline(each) for each in ([], [3.0], [0, 7, math.nan, math.inf], [-1.7e308, 1.7e308])] == [
        "",
        "▁",
        "▁█!!",
        "▁█",
    ]
