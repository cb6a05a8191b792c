"""What IPython knows of the cells that a notebook has run."""

import sys
from types import CodeType
from typing import Any

# `%%time` compiles every cell's body under these names, and keeps no source for them.
_TIMED = ("<timed exec>", "<timed eval>")


def running_shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def name_of_cell(file: str) -> str | None:
    """A kernel's file names say nothing to the user, who knows a cell by the number beside it."""
    shell = running_shell()
    label = shell.compile.format_code_name(file) if hasattr(shell and shell.compile, "format_code_name") else None
    return f"<cell {label[1]}>" if label else None


def timed_cell(code: CodeType) -> tuple[str, list[str]] | None:
    """The name and lines of the latest `%%time` cell that this can have come from. Its body begins in line 2."""
    if code.co_filename not in _TIMED or not (shell := running_shell()):
        return None
    for number, source in reversed(list(enumerate(shell.history_manager.input_hist_raw))):
        lines = source.lstrip().splitlines(keepends=True)
        is_timed = bool(lines) and lines[0].split()[0] == "%%time"
        if code.co_name == "<module>":
            return (f"<cell In[{number}]>", lines) if is_timed else None
        # A decorator may come between a function's first line and its name.
        name = "" if code.co_name.startswith("<") else f"def {code.co_name}("
        if is_timed and any(name in line for line in lines[code.co_firstlineno : code.co_firstlineno + 3]):
            return f"<cell In[{number}]>", lines
    return None
