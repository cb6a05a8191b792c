"""Which runs a workspace has."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from probe_lsp.analysis.streams import runs_at, start_order
from probe_lsp.errors import OptionError
from probe_lsp.settings import DEFAULT_DUMP_DIRECTORY, load_settings
from probe_lsp.source.folders import Folders


class EditorSettings(msgspec.Struct, frozen=True, rename="camel"):
    dump_directories: list[str] = []
    path_mappings: dict[str, str] = {}
    inlay_hints: bool = True
    code_lens: bool = True


def in_workspace(path: str, folders: Folders) -> Path:
    """A path from the editor's settings, which may be relative to the first folder."""
    root = str(folders.roots[0]) if folders.roots else os.getcwd()
    return Path(root, os.path.expanduser(path.replace("${workspaceFolder}", root)))


def dump_directories(folders: Folders, settings: EditorSettings) -> list[Path]:
    """Those that hold runs, and those that are named or usual and may yet."""
    named = [in_workspace(each, folders) for each in settings.dump_directories]
    for root in folders.roots:
        named.append(root / DEFAULT_DUMP_DIRECTORY)
        # The error is shown once there is a run that the settings are for.
        with suppress(OptionError):
            named.append(root / load_settings(root).dir)
    return list(dict.fromkeys([*named, *(Path(folder.path) for folder in folders if folder.holds_runs)]))


def runs_in(directories: list[Path]) -> list[Path]:
    """Newest first."""
    runs: set[Path] = set()
    for directory in directories:
        # Another user's, perhaps.
        with suppress(OSError):
            runs.update(runs_at(directory))
    return sorted(runs, key=start_order, reverse=True)
