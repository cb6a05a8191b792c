"""The command that opens a line in the user's editor."""

import os
import shlex
from pathlib import Path

from probe_lsp.errors import OptionError

_WITH_GOTO = {"code", "code-insiders", "code-server", "codium", "cursor"}
_WITH_COLONS = {"hx", "helix", "micro", "subl", "zed"}


def editor_command(file: Path, line: int, column: int) -> list[str]:
    """No shell reads it, and the path is absolute, so a file's name is never taken for a command or an option."""
    setting = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip() or "vi"
    try:
        editor = shlex.split(setting)
    except ValueError as error:
        raise OptionError(f"cannot read the editor's command {setting!r}: {error}") from None
    name, path = Path(editor[0]).stem, file.absolute()
    if name in _WITH_GOTO | _WITH_COLONS:
        return [*editor, *["--goto"] * (name in _WITH_GOTO), f"{path}:{line}:{column}"]
    return [*editor, f"+{line}", str(path)]
