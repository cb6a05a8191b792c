"""What a user can tell the server to do."""

import os
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcMethodNotFound
from pygls.lsp.server import LanguageServer

from probe_lsp.analysis.phrases import plural
from probe_lsp.daemon.requests import ask
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.server import views
from probe_lsp.server.dumps import in_workspace
from probe_lsp.server.follower import Follower
from probe_lsp.server.publisher import without_links

NEWEST = "Follow the newest run"
MOST_CHOICES = 9


async def choose_run(server: LanguageServer, follower: Follower) -> None:
    choices: dict[str, str | None] = {NEWEST: None}
    for run in views.runs(follower)[:MOST_CHOICES]:
        found = f"{plural(run['errors'], 'error')}, {plural(run['warnings'], 'warning')}"
        choices[without_links(f"{run['name']} {os.path.basename(run['program'])} ({run['state']}, {found})")] = run[
            "path"
        ]
    actions = [types.MessageActionItem(title) for title in choices]
    question = types.ShowMessageRequestParams(types.MessageType.Info, "probe: which run?", actions)
    try:
        answer = await server.window_show_message_request_async(question)
    except JsonRpcMethodNotFound:
        raise OptionError("this editor cannot offer a choice: give the run's name as the argument") from None
    if answer and answer.title in choices:
        pin_run(follower, choices[answer.title])


def pin_run(follower: Follower, path: Any) -> None:
    follower.update(rescan=True)
    named = (run for run in follower.runs if run.name == path or run == in_workspace(str(path), follower.folders))
    run = None if path is None else next(named, None)
    if path is not None and run is None:
        raise OptionError(f"{path} is not among this workspace's runs")
    follower.pinned = run
    follower.update(rescan=True)


def request(follower: Follower, kind: Any) -> str:
    follower.update()
    if not follower.shown:
        raise TraceError("there is no run to ask: start one with `probe run train.py`")
    return ask(follower.shown.run, kind)
