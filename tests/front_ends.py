"""Opening a run in every front end, as a user would. Each function returns all the text that the user would see."""

import contextlib
import io
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

from rich.console import Console

from probe_lsp.cli import watch
from probe_lsp.cli.main import main
from probe_lsp.cli.run_table import run_table
from probe_lsp.daemon.following import follow
from probe_lsp.daemon.keeper import Keeper

sys.path += [str(Path(__file__).with_name(folder)) for folder in ("server", "tui")]

from browsing import browse
from lsp_client import Editor, at, refuse_constant

__all__ = ["Editor", "browser", "commands", "daemon", "editor", "probe"]

KEYS = (
    "1 2 down enter 3 A down down right [ [ S a n m 4 left plus l 5 s s down 6 down enter 7 down a r x escape o escape"
)


def probe(*arguments):
    """The status, stdout and stderr of a command in this process. Only an unexpected error is raised."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", errors, "") for errors in ("strict", "backslashreplace")]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        status = main(list(map(str, arguments)))
    out, err = (stream.detach().getvalue().decode() for stream in streams)
    if "json" in arguments and out:
        json.loads(out, parse_constant=refuse_constant)
    for line in out.splitlines() if "jsonl" in arguments else ():
        json.loads(line, parse_constant=refuse_constant)
    assert status != 1 or err.startswith("probe: "), (arguments, err)
    return status, out, err


def commands(run, reference, scripts):
    """`scripts` is the folder for those of `probe repro`."""
    report = probe("report", run, "--format", "json")
    findings = json.loads(report[1])["findings"] if report[1] else []
    lines = [
        ("report", run),
        ("report", run, "--format", "sarif"),
        ("show", run),
        ("show", run, "--format", "jsonl", "--modules", "*"),
        ("compare", run, reference, "--format", "json"),
        ("compare", reference, run),
        ("compare", reference, run, "--table", "--format", "csv"),
        ("watch", run),
        ("watch", run, "--format", "jsonl"),
        ("request", "deep", run),
        *(("repro", "-o", scripts, "--", each["id"], run) for each in findings[:4]),
    ]
    with mock.patch.object(watch, "follow", _one_look):
        seen = [report, *itertools.starmap(probe, lines)]
    console = Console(file=io.StringIO(), width=140, color_system=None)
    for runs in _one_look(Path(run)):
        console.print(run_table(runs, *console.size))
    return [console.file.getvalue(), *(text for _, out, err in seen for text in (out, err))]


def _one_look(*arguments):
    with contextlib.closing(follow(*arguments)) as looks:
        yield next(looks)


def editor(client, run, sources):
    """Every answer of a running server about these open files, and all that it has said unasked."""
    client.command("probe.pinRun", str(run))
    answers = [client.request(f"probe/{name}") for name in ("runs", "findings", "runs")]
    whole = {"start": at(0, 0), "end": at(1000, 0)}
    for source in sources:
        answers += [client.ask("codeAction", source, range=whole, context={"diagnostics": []})]
        answers += [client.hints(source), client.ask("codeLens", source)]
        for number, line in enumerate(source.read_text().splitlines()):
            answers += [client.hover(source, number, len(line) * part // 3) for part in (1, 2) if line]
    parents = [None]
    while parents and len(answers) < 500:
        answers.append(client.request("probe/modules", parent=parents.pop()))
        parents += [each["id"] for each in answers[-1] if each["hasChildren"]]
    assert "Traceback" not in "".join(client.log), "".join(client.log)
    return [answers, client.diagnostics, client.messages, client.status]


def browser(run, reference, keys=KEYS):
    screens = []

    @browse(Path(run), reference, size=(130, 36))
    async def _(screen):
        for key in keys.split():
            await screen.pilot.press(key)
            while "Comparing the runs" in screen.text:
                await screen.pilot.pause(0.02)
            screens.append(screen.text)

    return screens


def daemon(dumps):
    """Its turns under a size limit that has it give up all that it may."""
    problems = []
    keeper = Keeper(Path(dumps), problems.append)
    for _ in range(3):
        keeper.tend(1)
    return problems
