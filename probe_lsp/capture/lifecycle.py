"""Starting and stopping the one session that a process can have."""

import atexit
import multiprocessing.util
import os
import sys
from pathlib import Path

from torch.optim import Optimizer

from probe_lsp.capture.boundary import existing_optimizers, steps_taken_by
from probe_lsp.capture.hooks import Hooks
from probe_lsp.capture.job import SECONDS_OF_GRACE
from probe_lsp.capture.letters import Letters
from probe_lsp.capture.waiting import within
from probe_lsp.errors import TraceError
from probe_lsp.numerics.torch_internals import hide_from_compile
from probe_lsp.options import ENVIRONMENT_VARIABLE, Options
from probe_lsp.settings import load_settings
from probe_lsp.trace import layout
lazy from probe_lsp.capture.recording.recording import record_as_the_options_say

_hooks: Hooks | None = None
# What `start` was given, if it began the run.
_choices: dict[str, object] | None = None
_inherited: list[Hooks] = []


def is_watching() -> bool:
    """Not if probe was only attached: a program that starts probe itself gets the run that it asks for."""
    return _hooks is not None and _hooks.installed and not _hooks.session.options.attached


def live_run() -> str | None:
    return _hooks.session.options.run if _hooks and is_watching() else None


def current() -> Hooks | None:
    return _hooks if _hooks and _hooks.installed else None


def start_new_run(directory: str | os.PathLike[str] | None, **chosen: str | int | bool | None) -> str:
    """A run that the program began goes on too, unless it now makes other choices."""
    global _choices
    settings = load_settings(os.curdir)
    run = layout.new_run_path(settings.dir if directory is None else directory)
    options = settings.options(run=str(run), project=os.getcwd(), **chosen)
    given = {**chosen, "dir": directory and os.fspath(directory)}
    choices: dict[str, object] = {name: each for name, each in given.items() if each is not None}
    if _hooks and is_watching() and (_choices is None or choices.items() <= _choices.items()):
        return _hooks.session.options.run
    if mistake := within(SECONDS_OF_GRACE, lambda: _create_run(run, options.share)):
        raise mistake
    _adopt_optimizers(_start(options), None)
    _choices = choices
    return options.run


def _create_run(run: Path, share: bool) -> TraceError | None:
    """Return the error of a path that will never do. A disk in trouble is the recorder's to report."""
    try:
        layout.create_run(run, share)
    except TraceError as error:
        return error if isinstance(error.__cause__, NotADirectoryError | FileExistsError) else None
    return None


def _attach(options: Options, stepped: Optimizer | None) -> None:
    """At a step boundary, which is inside the step of `stepped` if there is such an optimizer."""
    if _hooks is None:
        hooks = _start(options, in_optimizer_step=stepped is not None)
        _adopt_optimizers(hooks, stepped)
        hooks.session.recorder.start()


def start_from_environment() -> None:
    _start(Options.from_json(os.environ[ENVIRONMENT_VARIABLE]))


def stop(stepped: Optimizer | None = None, goes_on: bool = False) -> None:
    global _hooks, _choices
    hooks, _hooks, _choices = _hooks, None, None
    if hooks:
        hooks.close(stepped, goes_on)


def _start(options: Options, in_optimizer_step: bool = False) -> Hooks:
    global _hooks
    stop()
    _hooks = Hooks(options, in_optimizer_step)
    if os.name == "posix":
        _hooks.session.recorder.polls.append(letters.look)
    if options.record:
        record_as_the_options_say(_hooks.session)
    return _hooks


def _adopt_optimizers(hooks: Hooks, stepped: Optimizer | None) -> None:
    models, clock = hooks.session.models, hooks.session.clock
    count = stepped and steps_taken_by(stepped)
    for optimizer in existing_optimizers():
        models.note_optimizer(optimizer)
        clock.older_optimizers.add(optimizer)
        # Those that keep in step share the loop's iterations.
        if optimizer is stepped or (count and steps_taken_by(optimizer) == count):
            models.engage(optimizer)
    if stepped:
        clock.begin_training()


def _restart_in_forked_child() -> None:
    """The parent's trace and its writer thread stay with the parent."""
    global _hooks
    letters.start_afresh()
    if _hooks and _hooks.installed:
        parent, _hooks = _hooks, None
        parent.uninstall()
        # Never freed: it may hold CUDA memory, which a forked child must not touch.
        _inherited.append(parent)
        _start(parent.session.options).session.models.adopt_optimizers_of(parent.session.models)
    else:
        _hooks = None


def _stop_with_this_process(_: object) -> None:
    # multiprocessing's forked children leave through os._exit, which passes over atexit.
    multiprocessing.util.Finalize(None, stop, exitpriority=0)


letters = Letters(lambda: _hooks, _attach, lambda stepped: stop(stepped, goes_on=True))
for _name, _module in list(sys.modules.items()):
    if _name.startswith(("probe_lsp.capture.", "probe_lsp.numerics.")):
        hide_from_compile(_module)
atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_in_forked_child)
multiprocessing.util.register_after_fork(stop, _stop_with_this_process)
