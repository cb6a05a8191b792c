"""A dump directory that came with a clone, opened in every front end."""

import ast
import csv
import io
import json
import os
import re
import runpy
import shutil
import zlib
from types import SimpleNamespace

import front_ends
import pytest
import samples
import torch
from front_ends import probe
from markdown_it import MarkdownIt

import probe_lsp
from probe_lsp.trace import layout

AWKWARD = (
    "\x1b]0;title\x07\x1b[2J\x9b1m\r\n\u202e\u2028 [/b][link=x]<img src=x> ` [a](command:x) {0} %s;=1+1,@a"
    " '''\"\"\"\nopen('planted', 'w')#\\ $(touch planted) /../../outside/secret"
)
SECRET = "the outside's own words"
# Without these, a record is of no kind, or is not decoded.
WORDS = {"error", "warning", "forward", "process", "model", "optimizer", "operator", "unwatched", "nonfinite"}
WORDS |= {"given", "made", "named", "items", "list", "tuple", "slice", "info", "backward", "update"}
KEYS = "1 2 down up enter 3 A down down 4 5 6 7 down x escape o escape"


def with_strings(value, change):
    if isinstance(value, list):
        return [with_strings(each, change) for each in value]
    if isinstance(value, dict):
        return {with_strings(key, change): with_strings(each, change) for key, each in value.items()}
    return change(value) if isinstance(value, str) and value not in WORDS else value


def fill(run, change):
    def filled(value):
        if isinstance(value, dict):
            return {field: with_strings(each, change) for field, each in value.items()}
        return [value[0], *with_strings(value[1:], change)]

    (layout.processes(run)[0] / layout.INDEX).unlink()
    for file in samples.files_of(run):
        samples.rewrite(file, lambda values: list(map(filled, values)))
    return run


def only_labels(text):
    """All but what finds a file or a function, so that hovers, scripts and checks are made."""
    is_needed = text.startswith(("torch.", "/tmp/project/", "float", "int", "cpu", "input.", "<", "rank0-"))
    return text if is_needed or text in ("dim", "keepdim") else f"={text}{AWKWARD}"


def state_of(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.read_bytes() if path.is_file() else None)
        for path in [folder, *folder.rglob("*")]
    }


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Beside it lie the user's own files, among them a run. None may change."""
    project, outside = tmp_path / "clone", tmp_path / "outside"
    sources = samples.write_sources(samples.EVERY_FILE, project)
    own = fill(samples.copy_run(samples.EVERY_FILE, outside), lambda text: text.replace("sqrt made", SECRET))
    # It looks live, so it would take a request.
    samples.rewrite(own / "rank0-815" / "000000.msgpack", lambda values: values[:-1])
    for name in ("secret", "secret.py"):
        (outside / name).write_text(f"# {SECRET}\n")
    before = state_of(outside)
    monkeypatch.chdir(project)
    yield SimpleNamespace(
        project=project,
        sources=sources,
        outside=outside,
        own=own,
        new_run=lambda: samples.copy_run(samples.EVERY_FILE, project / ".probe"),
    )
    assert state_of(outside) == before
    assert ({each.name for each in tmp_path.iterdir()}, list(tmp_path.rglob("planted"))) == ({"clone", "outside"}, [])
    assert not any(SECRET.encode() in each.read_bytes() for each in own_files(project))


def own_files(folder):
    paths = (folder / parent / name for parent, _, names in os.walk(folder) for name in names)
    return [each for each in paths if each.is_file() and not each.is_symlink()]


def shown_in(answer):
    """The strings in a server's answers, but for the ids that an editor only hands back."""
    if isinstance(answer, dict):
        answer = [each for key, each in answer.items() if key not in ("id", "data")]
    if isinstance(answer, list):
        return [text for each in answer for text in shown_in(each)]
    return [answer] if isinstance(answer, str) else []


def open_everywhere(clone, runs, browsed):
    """Return what each front end showed. The daemon comes last, since it prunes."""
    reference = clone.new_run()
    seen = SimpleNamespace(terminal=[], editor=[])
    client = front_ends.Editor(clone.project)
    try:
        for source in clone.sources:
            client.open(source)
        for run in runs:
            seen.terminal += [*front_ends.commands(run, reference, clone.project), *probe("check", run)[1:]]
            seen.editor += shown_in(front_ends.editor(client, run, clone.sources))
        seen.editor += client.diagnostics
    finally:
        assert client.close() == 0
    seen.terminal += [*front_ends.browser(browsed, reference, KEYS), *client.log]
    seen.terminal += probe("compare", reference, runs[0], "--table", "--format", "csv")[1:]
    with probe_lsp.watch(".probe") as newest:
        torch.nn.Linear(1, 1)(torch.ones(1)).backward()
    assert "no findings in 1 step" in probe("report")[1]
    front_ends.daemon(clone.project / ".probe")
    assert os.path.exists(newest) and not list(reference.rglob("*.safetensors"))
    for text in seen.terminal + seen.editor:
        assert text.replace("\n", "").isprintable() and SECRET not in text
    return seen


def test_every_string_stays_text(clone):
    labelled, wholly = fill(clone.new_run(), only_labels), fill(clone.new_run(), lambda text: text + AWKWARD)
    commented = zlib.compress("\n".join(f"{n}  # {AWKWARD.splitlines()[0]}" for n in range(30)).encode())
    samples.rewrite(
        wholly / "rank0-815" / "000000.msgpack",
        lambda values: [[*each[:2], commented] if each[0] == "source" else each for each in values],
    )
    for run in (labelled, wholly):
        assert "damaged" not in probe("report", run)[1]
    for arguments in ([], ["--table"]):
        table = probe("compare", clone.new_run(), labelled, "--format", "csv", *arguments)[1]
        cells = [cell for row in csv.reader(io.StringIO(table)) for each in row for cell in each.split(";")]
        assert any("1+1" in cell for cell in cells) and not any(cell.startswith(("=", "+", "@")) for cell in cells)

    seen = open_everywhere(clone, [labelled, wholly], browsed=wholly)

    assert sum(r"\x1b]0;title" in text for text in seen.terminal) > 20
    hovers = [text for text in seen.editor if text.startswith("**probe**") and "command:x" in text]
    blocks = [block for hover in hovers for block in MarkdownIt().parse(hover)]
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    assert hovers and not kinds & {"link_open", "image", "html_inline", "html_block"}
    assert not any("](" in text for text in seen.editor if text.startswith("probe: "))


def test_a_repro_script_quotes_the_trace_and_still_shows_the_fault(clone, capsys):
    run = fill(clone.new_run(), lambda text: text if text.startswith("nonfinite") else only_labels(text))
    assert probe("repro", "=b6d2", run)[0] == 0
    [script] = clone.project.glob("repro_*.py")
    assert "open" not in {node.id for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Name)}
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(script))
    printed = capsys.readouterr().out
    assert not ending.value.code and "planted" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["os.mkdir", "torch.os.mkdir", "torch.save", "torch.ops.aten.from_file.default"])
def test_an_operators_name_calls_nothing_else(name, clone):
    def planted(value):
        if not isinstance(value, list):
            return value
        is_call = len(value) == 4 and str(value[0]).startswith("torch.")
        return [name, ["planted"], [], None] if is_call else list(map(planted, value))

    run = clone.new_run()
    for file in samples.files_of(run):
        samples.rewrite(file, planted)
    for arguments in (["check"], ["repro", "b6d2"]):
        status, _, error = probe(*arguments, run)
        assert status == 1 and "pure functions" in error


def test_a_findings_lost_tensors_cost_only_their_own_check(clone):
    run = clone.new_run()
    (run / "rank0-815" / "b6d2324c.safetensors").unlink()
    status, text, _ = probe("check", run)
    assert (status, "all 10 distinct calls agree" in text, "b6d2324c.safetensors is missing" in text) == (0, True, True)


def test_no_link_is_followed_no_pipe_is_waited_on_and_no_named_file_is_shown(clone):
    names = {
        "/tmp/project/train.py": str(clone.outside / "secret"),
        "/tmp/project/site-packages/squashing.py": f"{clone.project}/../outside/secret.py",
        "rank0-815/b6d2324c.safetensors": f"../../../outside/{clone.own.name}/rank0-815/b6d2324c.safetensors",
    }
    naming = fill(clone.new_run(), lambda text: names.get(text, text))
    links, pipes, linked_process = clone.new_run(), clone.new_run(), clone.new_run()
    for file in samples.files_of(links):
        file.unlink()
        file.symlink_to(clone.own / file.relative_to(links))
    for file in samples.files_of(pipes):
        file.unlink()
        os.mkfifo(file)
    (linked_process / "rank1-9").symlink_to(clone.own / "rank0-815")
    (linked_process / "job-00000000").symlink_to(clone.outside)
    os.mkfifo(linked_process / "job-11111111")
    (odd := naming / os.fsdecode(b"rank\xff\x1b[2J")).mkdir()
    (odd / "000000.msgpack").write_bytes(bytes(99))
    (linked_run := layout.new_run_path(".probe")).symlink_to(clone.own)

    assert "rank1-9/000000.msgpack were passed over" in probe("report")[1]
    assert all("were passed over" in probe("report", run)[1] for run in (links, pipes))
    assert "is a link" in probe("request", "pause", linked_run)[2]
    assert probe("compare", naming, linked_run)[0] == 0
    seen = open_everywhere(clone, [naming, links, pipes, linked_process], browsed=clone.project / ".probe")

    assert not any(text.startswith("file:") and "outside" in text for text in seen.editor)
    assert [each.name for each in clone.project.glob("repro_*.py")] == ["repro_b6d2324c.py"]


def test_a_dump_of_msprobes_is_read_through_no_link(clone):
    dump = shutil.copytree(samples.DUMPS / "v26-mix-nan" / "dump", clone.project / "dump")
    [first], [second] = dump.glob("step0/*/dump.json"), dump.glob("step1/*")
    first.unlink()
    os.mkfifo(first)
    shutil.rmtree(second)
    second.symlink_to(samples.DUMPS / "v26-mix-nan" / "dump" / second.relative_to(dump))
    report = json.loads(probe("report", dump, "--format", "json")[1])
    assert (report["findings"], ["link" in gap for gap in report["run"]["gaps"]]) == ([], [True, True])


def test_a_dump_with_the_largest_numbers_keeps_its_steps_and_its_finding(clone):
    dump = shutil.copytree(samples.DUMPS / "v26-mix-nan" / "dump", clone.project / "dump")
    [file] = dump.glob("step0/*/dump.json")
    file.write_text(re.sub(r'"(Max|Norm)": [^,]+', r'"\1": 1.7e308', file.read_text()))
    assert "1 error in 2 steps" in probe("report", dump)[1]


def test_opening_writes_nothing_through_a_dump_directory_that_is_a_link(clone):
    (clone.project / ".probe").symlink_to(clone.outside)
    other = samples.copy_run(samples.EVERY_FILE, clone.project / "other")
    assert probe("report")[0] == probe("compare", other, ".probe")[0] == 0
    assert ".probe is a link" in probe("daemon", "start")[2]


def test_a_run_that_is_dated_in_the_future_does_not_hide_later_ones(tmp_path):
    (tmp_path / "29990101-000000-000000-0000").mkdir()
    layout.create_run(run := layout.new_run_path(tmp_path))
    assert layout.find_run(tmp_path) == run
