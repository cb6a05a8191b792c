"""Starting and stopping the one session that a process can have."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys

from probe_lsp.capture.hooks import Hooks
from probe_lsp.numerics.torch_internals import hide_from_compile
from probe_lsp.options import ENVIRONMENT_VARIABLE, Options
from probe_lsp.settings import load_settings
from probe_lsp.trace import layout

_hooks: Hooks | None = None
_inherited: list[Hooks] = []


def is_watching() -> bool:
    return _hooks is not None and _hooks.installed


def start_new_run(directory: str | os.PathLike[str] | None, **chosen: str | int | bool | None) -> str:
    settings = load_settings(os.curdir)
    run = layout.new_run_path(settings.dir if directory is None else directory)
    options = settings.options(run=str(run), project=os.getcwd(), **chosen)
    if _hooks and _hooks.installed:
        return _hooks.session.options.run
    layout.create_run(run)
    _start(options).session.models.adopt_existing_optimizers()
    return options.run


def start_from_environment() -> None:
    _start(Options.from_json(os.environ[ENVIRONMENT_VARIABLE]))


def stop() -> None:
    global _hooks
    hooks, _hooks = _hooks, None
    if hooks:
        hooks.close()


def _start(options: Options) -> Hooks:
    global _hooks
    stop()
    _hooks = Hooks(options)
    return _hooks


def _restart_in_forked_child() -> None:
    """The parent's trace and its writer thread stay with the parent."""
    global _hooks
    if _hooks and _hooks.installed:
        parent = _hooks
        parent.uninstall()
        # Never freed: it may hold CUDA memory, which a forked child must not touch.
        _inherited.append(parent)
        _hooks = Hooks(parent.session.options)
        _hooks.session.models.adopt_optimizers_of(parent.session.models)
    else:
        _hooks = None


def _stop_with_this_process(_: object) -> None:
    # multiprocessing's forked children leave through os._exit, which passes over atexit.
    multiprocessing.util.Finalize(None, stop, exitpriority=0)


for _name, _module in list(sys.modules.items()):
    if _name.startswith(("probe_lsp.capture.", "probe_lsp.numerics.")):
        hide_from_compile(_module)
atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_forked_child)
multiprocessing.util.register_after_fork(stop, _stop_with_this_process)
