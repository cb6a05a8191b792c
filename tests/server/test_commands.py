import subprocess
import sys

from lsp_client import at

from probe_lsp.source.edits import Point, Span
from probe_lsp.source.syntax import Edit, applied


def test_a_pinned_run_stays_until_it_is_let_go(editor, train):
    faulty, client = train(), editor()
    train(bad=None)
    client.until(lambda: client.status and not client.status["errors"])
    client.choose = lambda actions: next(each for each in actions if "1 error" in each["title"])
    client.command("probe.pinRun")
    assert client.squiggles(faulty.path)
    train(bad=None)
    runs = client.until(lambda: len(runs := client.request("probe/runs")) == 3 and runs)
    assert [(each["errors"], each["shown"], each["pinned"]) for each in runs] == [(0, 0, 0), (0, 0, 0), (1, 1, 1)]

    client.command("probe.request", "deep")
    client.command("probe.pinRun", "/no/such/run")
    assert [each.split()[-1] for each in client.messages] == ["ended", "runs"]
    client.command("probe.pinRun", None)
    assert client.squiggles(faulty.path) == []


def test_a_live_run_is_followed_and_gives_a_deep_step_on_request(editor, scripts, tmp_path):
    path = scripts.write("""
        import os, time
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(layer.parameters(), 0)
        while True:
            y = layer(torch.ones(2)).abs() - 99 * os.path.exists("fail")
            y.log().sum().backward()
            optimizer.step()
            time.sleep(0.02)
    """)
    client = editor()
    client.open(path)
    command = [sys.executable, "-m", "probe_lsp", "run", "--deep", "never", path]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as training:
        try:
            client.until(lambda: client.status and client.status["state"] == "live" and client.status["step"])
            assert client.hints(path) == {}
            client.command("probe.request", "deep")
            assert client.until(lambda: client.hints(path))[6].startswith("float32[2] ")
            (tmp_path / "fail").touch()
            client.until(lambda: client.squiggles(path))
            assert training.poll() is None
        finally:
            training.kill()


def test_quick_fixes_edit_the_unsaved_text(editor, train, scripts):
    path, client = train().path, editor(encoding="utf-32")
    client.open(path)
    client.edit(path, text := "\n" + path.read_text())
    here = {"start": at(10, 30), "end": at(10, 30)}
    clamp, ignore = client.ask("codeAction", path, range=here, context={"diagnostics": []})
    assert (clamp["title"], clamp["isPreferred"], clamp["diagnostics"]) == ("Clamp the argument of log", True, client.squiggles(path))  # fmt: skip

    def after(action):
        edits = [Edit(Span(*(Point(p["line"], p["character"]) for p in (e["range"]["start"], e["range"]["end"]))), e["newText"]) for e in action["edit"]["changes"][path.as_uri()]]  # fmt: skip
        return "\n".join(applied(edits, text.split("\n")))

    client.edit(path, after(ignore))
    assert client.squiggles(path) == [] and "# culprit  # probe: ignore[nonfinite-forward]\n" in after(ignore)
    client.edit(path, after(clamp))
    assert client.squiggles(path)[0]["severity"] == 4
    assert client.ask("codeAction", path, range=here, context={"diagnostics": []}) == []
    path.write_text(after(clamp))
    assert "torch.log((hidden + offset).clamp_min(1e-8))" in path.read_text()
    scripts.watched(path).assert_quiet()
    client.until(lambda: not client.squiggles(path))
