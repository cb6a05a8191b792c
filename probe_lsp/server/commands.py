"""What a user can tell the server to do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from probe_lsp.analysis.phrases import plural
from probe_lsp.daemon.requests import ask
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.server import views
from probe_lsp.server.follower import Follower
from probe_lsp.server.publisher import without_links

NEWEST = "Follow the newest run"
MOST_CHOICES = 9


async def choose_run(server: LanguageServer, follower: Follower) -> None:
    choices: dict[str, str | None] = {NEWEST: None}
    for run in views.runs(follower)[:MOST_CHOICES]:
        found = f"{plural(run['errors'], 'error')}, {plural(run['warnings'], 'warning')}"
        choices[without_links(f"{run['name']} {run['program']} ({run['state']}, {found})")] = run["path"]
    actions = [types.MessageActionItem(title) for title in choices]
    question = types.ShowMessageRequestParams(types.MessageType.Info, "probe: which run?", actions)
    if (answer := await server.window_show_message_request_async(question)) and answer.title in choices:
        pin_run(follower, choices[answer.title])


def pin_run(follower: Follower, path: Any) -> None:
    follower.update(rescan=True)
    if path is not None and Path(str(path)) not in follower.runs:
        raise OptionError(f"{path} is not among this workspace's runs")
    follower.pinned = path and Path(path)
    follower.update(rescan=True)


def request(follower: Follower, kind: Any) -> str:
    follower.update()
    if not follower.shown:
        raise TraceError("there is no run to ask: start one with `probe run train.py`")
    return ask(follower.shown.run, kind)
