import os
import shutil
from pathlib import Path

import pytest
from lsp_client import at

from probe_lsp.trace import layout
from probe_lsp.trace.framing import PREAMBLE, frame
from probe_lsp.trace.records import End

LINE = 9
ERROR, HINT = 1, 4
EXPRESSION = "torch.log(hidden + offset)"


def marked(text, diagnostic):
    """The text under a squiggle on one line, for an editor that counts in UTF-16."""
    start, end = diagnostic["range"]["start"], diagnostic["range"]["end"]
    line = text.split("\n")[start["line"]].encode("utf-16-le")
    return line[2 * start["character"] : 2 * end["character"]].decode("utf-16-le")


def test_a_run_that_starts_later_is_shown_and_a_clean_rerun_clears_it(editor, train, tmp_path):
    client = editor(python_options=["-X", "importtime"])
    client.settle()
    path = train().path
    [squiggle] = client.until(lambda: client.squiggles(path))
    assert (squiggle["code"], squiggle["source"], squiggle["severity"]) == ("nonfinite-forward", "probe", ERROR)
    assert marked(path.read_text(), squiggle) == EXPRESSION
    assert "log made 24 NaN of 24" in squiggle["message"] and "(step 4, Gate)" in squiggle["message"]
    assert [each["location"]["range"]["start"]["line"] for each in squiggle["relatedInformation"]] == [14]
    client.until(lambda: client.status and (client.status["state"], client.status["step"]) == ("ended", 5))

    train(bad=None)
    client.until(lambda: not client.squiggles(path))
    shutil.rmtree(tmp_path / "dumps")
    client.until(lambda: client.status is None)
    train()
    client.until(lambda: client.squiggles(path))
    assert not any(line.split("|")[-1].strip() == "torch" for line in client.log)


@pytest.mark.parametrize(("encoding", "column"), [("utf-8", 32), ("utf-16", 29), ("utf-32", 28)])
def test_columns_are_in_the_editors_units(encoding, column, editor, train):
    path, client = train().path, editor(encoding=encoding)
    [squiggle] = client.until(lambda: client.squiggles(path))
    assert squiggle["range"] == {"start": at(LINE, column), "end": at(LINE, column + len(EXPRESSION))}
    client.open(path)
    assert "`log`" in client.until(lambda: client.hover(path, LINE, column))
    assert client.hover(path, LINE, column - 1) is None


def test_a_finding_follows_unsaved_edits_fades_and_comes_back(editor, train):
    path, client = train().path, editor()
    text = path.read_text()
    client.open(path)
    client.edit(path, "# a form feed \f and \u2028 end no line\n", at(0, 0))
    client.edit(path, "        y = 1\n", at(LINE + 1, 0))
    [squiggle] = client.squiggles(path)
    assert (squiggle["range"]["start"], squiggle["severity"]) == (at(LINE + 2, 29), ERROR)

    client.edit(path, text.replace("hidden + offset", "hidden.abs() + offset"))
    [faded] = client.squiggles(path)
    assert (faded["severity"], faded["range"]["start"]["line"]) == (HINT, LINE)
    assert faded["message"].startswith("This expression has changed")
    assert client.request("probe/findings")[0]["stale"]

    client.edit(path, text.replace("# culprit", "# probe: ignore[nonfinite-forward]"))
    assert client.squiggles(path) == []
    client.notify("textDocument/didClose", textDocument={"uri": path.as_uri()})
    client.until(lambda: client.squiggles(path))
    path.write_text("\n" + text)
    client.until(lambda: client.squiggles(path)[0]["range"]["start"]["line"] == LINE + 1)


def test_project_settings_apply_as_they_are_saved(editor, train, tmp_path):
    path, client = train().path, editor()
    client.until(lambda: client.squiggles(path))
    settings = tmp_path / "pyproject.toml"
    settings.write_text('[tool.probe.severity]\nnonfinite-forward = "warning"')
    client.until(lambda: client.squiggles(path)[0]["severity"] == 2)
    settings.write_text('[tool.probe]\nignore = ["nonfinite-forwards"]')
    assert "there is no rule 'nonfinite-forwards'" in client.until(lambda: client.messages)[0]
    settings.write_text('[tool.probe]\nignore = ["nonfinite-forward"]')
    client.until(lambda: not client.squiggles(path))


def test_a_fault_in_a_library_shows_on_both_lines(editor, scripts, tmp_path, monkeypatch):
    library = tmp_path / "site-packages" / "squashing.py"
    library.parent.mkdir()
    library.write_text("def squash(x):\n    return x.sqrt()\n")
    monkeypatch.syspath_prepend(library.parent)
    run = scripts.watched("""
        from squashing import squash
        layer = nn.Linear(4, 4)
        squash(layer(torch.randn(9, 4))).sum().backward()
    """)
    client = editor()
    [mine], [theirs] = client.until(lambda: client.squiggles(run.path)), client.until(lambda: client.squiggles(library))
    assert marked(run.path.read_text(), mine) == "squash(layer(torch.randn(9, 4)))"
    assert marked(library.read_text(), theirs) == "x.sqrt()"
    assert mine["relatedInformation"][0]["location"] == {"uri": library.as_uri(), "range": theirs["range"]}
    assert theirs["relatedInformation"][0]["location"] == {"uri": run.path.as_uri(), "range": mine["range"]}


def test_a_trace_from_elsewhere_finds_its_file_by_content_or_by_a_mapping(editor, train, tmp_path, tmp_path_factory):
    run, workspace = train(), tmp_path_factory.mktemp("wörk space")
    text = run.path.read_text()
    run.path.unlink()
    (workspace / "train.py").write_text("print('another script of that name')\n")
    client = editor(workspace, settings={"dumpDirectories": [str(tmp_path / "dumps")]})
    assert "train.py, which is not here" in client.until(lambda: client.messages)[0]

    copy = workspace / "models" / "gate" / "train.py"
    copy.parent.mkdir(parents=True)
    copy.write_bytes(b"\xef\xbb\xbf" + f"# edited\n{text}".replace("\n", "\r\n").encode())
    assert client.until(lambda: client.squiggles(copy))[0]["range"]["start"] == at(LINE + 1, 29)

    (renamed := workspace / "main.py").write_text(text)
    settings = {"dumpDirectories": [str(tmp_path / "dumps")], "pathMappings": {str(run.path): "main.py"}}
    client.notify("workspace/didChangeConfiguration", settings={"probe": settings})
    client.until(lambda: client.squiggles(renamed) and not client.squiggles(copy))


def test_notebook_cells(editor, scripts, tmp_path):
    cell = "x = nn.Linear(4, 4)(torch.randn(9, 4))\nx.sqrt().sum().backward()\n"
    # As a kernel runs a cell: under a name that only linecache knows.
    scripts.watched(
        f"""
        import linecache
        name, cell = "/tmp/ipykernel_7/123.py", {cell!r}
        linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)
        exec(compile(cell, name, "exec"))
        """,
        deep="always",
    )
    client, notebook = editor(), (tmp_path / "n.ipynb").as_uri()
    cells = {
        f"vscode-notebook-cell:/n.ipynb#W{n}%3D": text for n, text in enumerate(["import torch", f"%time\n{cell}"])
    }
    client.notify(
        "notebookDocument/didOpen",
        notebookDocument={"uri": notebook, "notebookType": "jupyter-notebook", "version": 0, "cells": [{"kind": 2, "document": uri} for uri in cells]},
        cellTextDocuments=[{"uri": uri, "languageId": "python", "version": 0, "text": text} for uri, text in cells.items()],
    )  # fmt: skip
    uri = list(cells)[1]
    [squiggle] = client.until(lambda: client.diagnostics.get(uri))
    assert (marked(cells[uri], squiggle), client.messages) == ("x.sqrt()", [])
    client.until(lambda: client.request("textDocument/hover", textDocument={"uri": uri}, position=at(2, 3)))

    change = {"document": {"uri": uri, "version": 1}, "changes": [{"range": {"start": at(2, 2), "end": at(2, 6)}, "text": "exp"}]}  # fmt: skip
    document = {"uri": notebook, "version": 1}
    client.notify("notebookDocument/didChange", notebookDocument=document, change={"cells": {"textContent": [change]}})
    client.until(lambda: client.diagnostics[uri][0]["severity"] == HINT)


def test_a_damaged_or_newer_trace_gives_one_message_and_the_server_goes_on(editor, train):
    run = train()
    [process] = layout.processes(run.directory)
    segment = layout.segment_path(process, 0)
    content = segment.read_bytes()
    segment.write_bytes(content[:-900] + bytes(40) + content[-860:])
    client = editor()
    client.until(lambda: client.squiggles(run.path) and client.messages)

    newer = layout.new_run_path(run.directory.parent) / process.name
    newer.mkdir(parents=True)
    layout.segment_path(newer, 0).write_bytes(b"PROBE\n\x07\0\x07\0" + content[10:])
    client.until(lambda: len(client.messages) > 1 and not client.squiggles(run.path))
    assert client.request("probe/runs")[0]["program"] == "(unreadable)"
    client.command("probe.pinRun", str(run.directory))
    client.until(lambda: client.squiggles(run.path))
    damaged, too_new = client.messages
    assert "damaged records" in damaged and "trace format 7" in too_new and "upgrade probe" in too_new


def test_a_run_that_is_copied_in_back_to_front_is_read_whole(editor, train):
    run = train()
    [process] = layout.processes(run.directory)
    first, second = (layout.segment_path(process, number) for number in (0, 1))
    held = first.rename(process / "held")
    second.write_bytes(PREAMBLE + frame(End(0.0)))
    client = editor()
    client.open(run.path)
    client.until(lambda: client.status)
    held.rename(first)
    client.until(lambda: client.hints(run.path) and client.squiggles(run.path))


def test_a_file_opened_without_a_folder_finds_the_runs_beside_it(editor, train):
    path, client = train().path, editor(root=None)
    client.open(path)
    client.until(lambda: client.squiggles(path))


def test_a_dump_of_msprobes_is_shown_too(editor, tmp_path):
    dumps = Path(__file__).parents[1] / "msprobe-dumps"
    shutil.copytree(dumps / "v8-mix-nan" / "dump", tmp_path / "out" / "dump")
    (path := tmp_path / "train.py").write_text("\n" + (dumps / "train.py").read_text())
    client = editor()
    client.open(path)
    [squiggle] = client.until(lambda: client.squiggles(path))
    assert (marked(path.read_text(), squiggle), squiggle["severity"]) == ("gate = torch.log(shifted)", ERROR)
    assert client.until(lambda: client.hints(path))[22].startswith("float32[5, 6] 1.")

    shutil.rmtree(tmp_path / "out" / "dump" / "step0")
    client.until(lambda: "NaN" in client.hints(path).get(23, ""))


def test_the_right_copy_of_a_file_is_marked(editor, train, tmp_path, tmp_path_factory):
    path, links = train().path, tmp_path_factory.mktemp("links")
    for name in ("step1", "step2"):
        (tmp_path / name).mkdir()
        shutil.copy(path, tmp_path / name)
    path.write_text(path.read_text() + "# edited\n")
    (root := links / "project").symlink_to(tmp_path)
    client = editor(root)
    client.until(lambda: client.squiggles(root / "train.py"))

    path.unlink()
    (tmp_path / "dumps").rename(tmp_path / "step2" / ".probe")
    client.until(lambda: client.squiggles(root / "step2" / "train.py"))


def test_a_step_of_a_dump_that_stays_unreadable_gives_one_message(editor, tmp_path):
    (step := tmp_path / "dump" / "step0" / "rank").mkdir(parents=True)
    os.mkfifo(step / "dump.json")
    client = editor()
    [message] = client.until(lambda: client.messages)
    assert "step0/rank/dump.json is a link, or no ordinary file" in message
