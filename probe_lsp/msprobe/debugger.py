"""`PrecisionDebugger`, and the functions that go with it."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from torch.nn import Module

import probe_lsp
from probe_lsp.analysis.text import printable
from probe_lsp.capture import lifecycle
from probe_lsp.capture.gate import Function
from probe_lsp.capture.hooks import Hooks
from probe_lsp.capture.patches import Patches, intercept
from probe_lsp.capture.recorder import say
from probe_lsp.capture.recording import api
from probe_lsp.capture.recording.recording import recording_of
from probe_lsp.errors import OptionError
from probe_lsp.msprobe.config import read_config
from probe_lsp.msprobe.naming import CustomApi, MsprobeChooser
from probe_lsp.msprobe.seeding import seed_all
from probe_lsp.msprobe.translation import translate
from probe_lsp.selection import Steps

Models = Module | list[Module]


class _Driver:
    """Works one run's recording as the program's calls say."""

    def __init__(self, hooks: Hooks, chooser: MsprobeChooser) -> None:
        self.hooks, self.chooser = hooks, chooser
        self.recording = recording_of(hooks.session)
        self.custom_apis: dict[tuple[int, str], Patches] = {}
        self._said: set[str] = set()
        self.change(lambda: self.recording.choose(self.chooser))

    def change(self, action: Callable[[], object]) -> None:
        self.hooks.gate.safely(action)
        self.hooks.gate.safely(self.recording.reconsider)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(printable(f"probe: {text}"))

    def open(self, models: Models | None, tokens: Steps | None, rank: int | None) -> None:
        chooser, recording, running = self.chooser, self.recording, self.hooks.gate.enclosing
        if models is not None:
            chooser.name_modules(models)
        chooser.plan, chooser.rank = chooser.plan._replace(tokens=tokens), rank
        chooser.is_open = recording.has_begun = True
        chooser.starts_inside_modules |= running is not None
        recording.tokens.rewind()
        if running and not running.is_deep and recording.is_active():
            recording.complain("the calls after the first start() inside a module, up to that module's end")

    def close(self) -> None:
        self.chooser.is_open = self.chooser.is_automatic

    def advance(self) -> None:
        if not self.chooser.is_automatic:
            self.close()
            self.chooser.step += 1
            self.chooser.rewind()

    def resume_at(self, step: int) -> None:
        clock = self.hooks.session.clock
        self.chooser.step = step
        if not clock.has_trained:
            clock.step = clock.first_step = step

    def call_custom_api(self, prefix: str, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        gate, leave, result = self.hooks.gate, None, None
        if not gate.passing and gate.is_watchable():
            leave = gate.safely(self.recording.enter, CustomApi(prefix), name, "", args, kwargs, sys._getframe())
        try:
            result = function(*args, **kwargs)
            return result
        finally:
            if leave:
                gate.safely(leave, result)


class PrecisionDebugger:
    """Starts probe as a config.json says. There is one for each process, so its methods work on the class too."""

    _driver: ClassVar[_Driver | None] = None

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: Sequence[int | str] | None = None,
        model: Models | None = None,
        enable_dataloader: bool | None = None,
    ) -> None:
        if self._driver and _driver().hooks is lifecycle.current():
            return
        config = read_config(config_path)
        config.override(task=task, dump_path=dump_path, level=level, step=step, enable_dataloader=enable_dataloader)
        translation, models = translate(config), _checked_models(model)
        if translation.seed:
            seed_all(*translation.seed)
        was_watching = lifecycle.is_watching()
        run = lifecycle.live_run() or probe_lsp.start(translation.dump_path or None, **translation.options)
        hooks = lifecycle.current()
        assert hooks is not None
        driver = PrecisionDebugger._driver = _Driver(hooks, MsprobeChooser(translation))
        if models is not None:
            driver.chooser.name_modules(models)
        if was_watching and translation.dump_path:
            driver.say_once(f"{config.name('dump_path')} has no effect: the run that is already going on is in {run}")
        if was_watching and translation.options:
            flag = next(iter(translation.options))
            driver.say_once(f"{config.name('task')} has no effect in a run that is going on: give probe run --{flag}")
        for note in translation.notes:
            driver.say_once(note)
        if translation.task in ("acc_check", "run_ut"):
            driver.say_once(f"to test this run's operators once it has ended: probe check {shlex.quote(run)}")

    @classmethod
    def start(
        cls,
        model: Models | None = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: object = None,
    ) -> None:
        """Record from here on, if this step and rank are chosen."""
        driver = _driver()
        if scheduled_tokens:
            driver.say_once("scheduled_tokens has no effect: requests in a batch are not told apart")
        rank = None if rank_id is None else _checked_number(rank_id, "rank_id")
        driver.change(partial(driver.open, _checked_models(model), _checked_tokens(token_range), rank))

    @classmethod
    def stop(cls) -> None:
        _driver().change(_driver().close)

    forward_backward_dump_end = stop

    @classmethod
    def step(cls) -> None:
        """Advance the count that `step` in the config.json chooses from."""
        _driver().change(_driver().advance)

    @classmethod
    def set_init_step(cls, step: int) -> None:
        _driver().change(partial(_driver().resume_at, _checked_number(step, "the initial step")))

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        api.save(variable, name, save_backward)

    @classmethod
    def monitor(cls, model: Models) -> None:
        """For `grad_probe`, which records from the start: `param_list` is in this model's names."""
        _driver().chooser.name_modules(_checked_models(model) or [])

    @classmethod
    def register_custom_api(cls, module: object, api: str, api_prefix: str | None = None) -> None:
        """Record each call of `module.api` as an operator."""
        driver, patches = _driver(), Patches()
        if not callable(getattr(module, api, None)):
            raise OptionError(f"{getattr(module, '__name__', type(module).__name__)} has no function {api!r}")
        if driver.custom_apis.setdefault((id(module), api), patches) is patches:
            prefix = api_prefix or getattr(module, "__name__", "Custom")
            is_unbound = isinstance(vars(module).get(api), staticmethod | classmethod)
            stand_in = intercept(getattr(module, api), partial(driver.call_custom_api, prefix, api))
            patches.replace(module, api, staticmethod(stand_in) if is_unbound else stand_in)

    @classmethod
    def restore_custom_api(cls, module: object, api: str) -> None:
        _driver().custom_apis.pop((id(module), api), Patches()).close()


def module_dump(module: Module, dump_name: str) -> None:
    """Record this module's calls under that name, and no operators until `module_dump_end`."""
    if not isinstance(module, Module) or not isinstance(dump_name, str):
        raise OptionError("module_dump takes a torch.nn.Module and a name")
    chooser = _driver().chooser
    chooser.units[module], chooser.suspends_operators = dump_name, True


def module_dump_end() -> None:
    chooser = _driver().chooser
    chooser.units.clear()
    chooser.suspends_operators = False


def _driver() -> _Driver:
    driver, hooks = PrecisionDebugger._driver, lifecycle.current()
    if driver is None:
        raise OptionError("make a PrecisionDebugger first")
    # A forked child goes on with the run, under hooks of its own.
    if hooks and hooks is not driver.hooks and hooks.session.options == driver.hooks.session.options:
        driver = PrecisionDebugger._driver = _Driver(hooks, driver.chooser)
    return driver


def _checked_models(model: Any) -> Models | None:
    if isinstance(model, Module | None):
        return model
    if isinstance(model, list | tuple) and all(isinstance(each, Module) for each in model):
        return list(model)
    raise OptionError(f"model must be a torch.nn.Module or a list of them, not a {type(model).__name__}")


def _checked_number(value: object, noun: str) -> int:
    if type(value) is not int or value < 0:
        raise OptionError(f"{noun} must be a whole number from 0, not {value!r}")
    return value


def _checked_tokens(token_range: Any) -> Steps | None:
    match token_range:
        case None:
            return None
        case [int(first), int(last)] if 0 <= first <= last:
            return Steps(f"{first:d}-{last:d}")
    raise OptionError(f"token_range must be a first and a last token, like [0, 3], not {token_range!r}")
