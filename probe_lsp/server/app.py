"""The protocol's handlers. Each finds the document and asks the module for its feature."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from probe_lsp import __version__
from probe_lsp.errors import ProbeError
from probe_lsp.server import commands, views
from probe_lsp.server.actions import code_actions
from probe_lsp.server.documents import Documents
from probe_lsp.server.dumps import EditorSettings
from probe_lsp.server.follower import Follower
from probe_lsp.server.hints import inlay_hints
from probe_lsp.server.hover import hover
from probe_lsp.server.lenses import REVEAL, code_lenses
from probe_lsp.server.publisher import Publisher
from probe_lsp.server.shown import Shown
from probe_lsp.source.project import Text

_CELLS = types.NotebookDocumentFilterWithCells(cells=[types.NotebookCellLanguage("python")])
_EDITS = (
    types.TEXT_DOCUMENT_DID_CHANGE,
    types.TEXT_DOCUMENT_DID_CLOSE,
    types.NOTEBOOK_DOCUMENT_DID_OPEN,
    types.NOTEBOOK_DOCUMENT_DID_CHANGE,
    types.NOTEBOOK_DOCUMENT_DID_CLOSE,
)


class ProbeServer(LanguageServer):
    follower: Follower

    def __init__(self) -> None:
        super().__init__("probe", __version__, notebook_document_sync=types.NotebookDocumentSyncOptions([_CELLS]))
        self.publisher = Publisher(self)

    def roots(self) -> list[Path]:
        """With no folder open, those of the open files."""
        uris = [folder.uri for folder in self.workspace.folders.values()] or [self.workspace.root_uri]
        folders = [Path(path) for uri in uris if uri and (path := to_fs_path(uri))]
        return folders or sorted({Path(file).parent for file in self.follower.documents.files})

    def configure(self, settings: Any) -> None:
        try:
            self.follower.settings = msgspec.convert(settings or {}, EditorSettings)
        except msgspec.ValidationError as error:
            self.publisher.say(f"a setting is not valid: {error}", types.MessageType.Error)

    def catch_up(self, rescan: bool = False) -> None:
        follower = self.follower
        follower.documents.sync()
        if (roots := self.roots()) != follower.folders.roots:
            follower.folders.roots, rescan = roots, True
        follower.update(rescan, is_edit=True)

    def answer[T](self, document: types.TextDocumentIdentifier, feature: Callable[[Shown, Text], T]) -> T | None:
        shown, text = self.follower.shown, self.follower.documents.text(document.uri)
        return feature(shown, text) if shown and text else None

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        try:
            yield
        except (ProbeError, OSError) as error:
            self.publisher.say(str(error), types.MessageType.Error)


def build_server() -> ProbeServer:
    server = ProbeServer()
    for add in (_add_lifecycle, _add_features, _add_commands):
        add(server)
    return server


def _add_lifecycle(server: ProbeServer) -> None:
    @server.feature(types.INITIALIZE)
    def initialize(params: types.InitializeParams) -> None:
        server.follower = Follower(
            Documents(server.workspace),
            lambda: server.publisher.publish(server.follower),
            lambda: server.publisher.redraw_soon(server.follower),
        )
        server.configure(params.initialization_options)

    @server.feature(types.INITIALIZED)
    @server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
    def look_for_runs(params: Any) -> None:
        server.catch_up(rescan=True)

    @server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
    def reconfigure(params: types.DidChangeConfigurationParams) -> None:
        if isinstance(params.settings, dict) and "probe" in params.settings:
            server.configure(params.settings["probe"])
            server.catch_up(rescan=True)

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenTextDocumentParams) -> None:
        server.publisher.reopen(params.text_document.uri)
        server.catch_up()

    def edited(params: Any) -> None:
        server.catch_up()

    for method in _EDITS:
        server.feature(method)(edited)

    @server.feature(types.SHUTDOWN)
    def shutdown(params: Any) -> None:
        server.follower.close()


def _add_features(server: ProbeServer) -> None:
    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def on_hover(params: types.HoverParams) -> types.Hover | None:
        return server.answer(
            params.text_document, lambda shown, text: hover(shown, text, shown.documents.point(text, params.position))
        )

    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
    def on_hints(params: types.InlayHintParams) -> list[types.InlayHint] | None:
        if not server.follower.settings.inlay_hints:
            return []
        lines = params.range.start.line, params.range.end.line
        return server.answer(params.text_document, lambda shown, text: inlay_hints(shown, text, *lines)) or []

    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    def on_lenses(params: types.CodeLensParams) -> list[types.CodeLens]:
        return (server.follower.settings.code_lens and server.answer(params.text_document, code_lenses)) or []

    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([types.CodeActionKind.QuickFix]))
    def on_actions(params: types.CodeActionParams) -> list[types.CodeAction]:
        lines = params.range.start.line, params.range.end.line
        return server.answer(params.text_document, lambda shown, text: code_actions(shown, text, *lines)) or []

    @server.feature("probe/runs")
    def on_runs(params: Any) -> list[views.Json]:
        return views.runs(server.follower)

    @server.feature("probe/findings")
    def on_findings(params: Any) -> list[views.Json]:
        return views.findings(shown) if (shown := server.follower.shown) else []

    @server.feature("probe/modules")
    def on_modules(params: Any) -> list[views.Json]:
        return views.modules(shown, getattr(params, "parent", None)) if (shown := server.follower.shown) else []


def _add_commands(server: ProbeServer) -> None:
    @server.command("probe.pinRun")
    async def pin_run(*arguments: Any) -> None:
        with server.showing_errors():
            if arguments:
                commands.pin_run(server.follower, arguments[0])
            else:
                await commands.choose_run(server, server.follower)

    @server.command("probe.request")
    def request(*arguments: Any) -> None:
        with server.showing_errors():
            outcome = commands.request(server.follower, arguments[0] if arguments else "deep")
            server.publisher.say(outcome, types.MessageType.Info)

    @server.command(REVEAL)
    def reveal(place: types.Location) -> None:
        server.window_show_document(types.ShowDocumentParams(place.uri, take_focus=True, selection=place.range))
