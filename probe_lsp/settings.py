"""`[tool.probe]` in pyproject.toml, which holds for every front end."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from probe_lsp.errors import OptionError
from probe_lsp.options import Options, parse_size
from probe_lsp.rules import RULES
from probe_lsp.thresholds import Thresholds
lazy from probe_lsp import perturbation_plan, recording_plan

PROJECT_FILE = "pyproject.toml"
LONGEST_PROJECT_FILE = 1 << 20
DEFAULT_DUMP_DIRECTORY = ".probe"
_DEFAULTS = Options()


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """Once loaded, `dir` and the values of `paths` are absolute, unless `dir` is the default."""

    dir: str = DEFAULT_DUMP_DIRECTORY
    deep: str = _DEFAULTS.deep
    on_fault: str = _DEFAULTS.on_fault
    replay: bool = _DEFAULTS.replay
    max_size: int | str = _DEFAULTS.max_size
    max_total_size: int | str = "2GB"
    share: bool = _DEFAULTS.share
    ignore: list[str] = []
    severity: dict[str, Literal["error", "warning", "info"]] = {}
    thresholds: Thresholds = Thresholds()
    # From the start of a recorded path to where that folder is on this machine.
    paths: dict[str, str] = {}
    perturb: bool | str | list[str] = _DEFAULTS.perturb
    perturb_steps: int | str | list[int | str] = _DEFAULTS.perturb_steps
    perturb_modules: str | list[str] = _DEFAULTS.perturb_modules
    perturb_ops: str | list[str] = _DEFAULTS.perturb_ops
    perturb_backward: bool = _DEFAULTS.perturb_backward
    perturb_memory: int | str = _DEFAULTS.perturb_memory
    fix: str | list[str] = _DEFAULTS.fix
    record: str = _DEFAULTS.record
    record_steps: int | str | list[int | str] = _DEFAULTS.record_steps
    record_ranks: int | str | list[int | str] = _DEFAULTS.record_ranks
    record_tokens: int | str | list[int | str] = _DEFAULTS.record_tokens
    record_modules: str | list[str] = _DEFAULTS.record_modules
    record_ops: str | list[str] = _DEFAULTS.record_ops
    record_range: str = _DEFAULTS.record_range
    record_only: str | list[str] = _DEFAULTS.record_only

    def options(self, **chosen: Any) -> Options:
        """A run's options: those that are chosen and not None, else the project's."""
        values = {name: getattr(self, name) for name in Options._fields if name in self.__struct_fields__}
        values |= {name: value for name, value in chosen.items() if value is not None}
        values["max_size"] = parse_size(values["max_size"])
        if _chooses(values, "perturb", "fix"):
            values |= perturbation_plan.as_options(values)
        if _chooses(values, "record"):
            values |= recording_plan.as_options(values)
        return Options(**values).checked()


def _chooses(values: dict[str, Any], *prefixes: str) -> bool:
    return any(value != getattr(_DEFAULTS, name) for name, value in values.items() if name.startswith(prefixes))


def load_settings(*folders: str | os.PathLike[str]) -> Settings:
    """The nearest `[tool.probe]` at or above the first of these folders that has one."""
    for folder in map(Path, map(os.path.abspath, folders)):
        for file in (each / PROJECT_FILE for each in (folder, *folder.parents)):
            if os.path.isfile(file) and os.access(file, os.R_OK) and (settings := _read(file)):
                return settings
    return Settings()


def _read(file: Path) -> Settings | None:
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        text = opened.read(LONGEST_PROJECT_FILE + 1)
    # Another tool's mistake in a file that says nothing to probe must not stop a run.
    if "probe" not in text:
        return None
    if len(text) > LONGEST_PROJECT_FILE:
        raise OptionError(f"{file} has more than {LONGEST_PROJECT_FILE:,} characters")
    try:
        table = msgspec.toml.decode(text, type=_Project).tool.probe
        return table and _checked(table, file.parent)
    except (msgspec.DecodeError, OptionError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError | OptionError) or "tool.probe" in text:
            choices = ": use error, warning or info" if "Invalid enum value" in str(error) else ""
            raise OptionError(f"{file}: {str(error).replace('$.', '')}{choices}") from error
        return None


def _checked(settings: Settings, folder: Path) -> Settings:
    settings.options()
    parse_size(settings.max_total_size)
    for rule in (*settings.ignore, *settings.severity):
        if rule not in RULES:
            raise OptionError(f"there is no rule {rule!r}: the rules are {', '.join(RULES)}")
    paths = {recorded: str(folder / os.path.expanduser(local)) for recorded, local in settings.paths.items()}
    is_default = settings.dir == DEFAULT_DUMP_DIRECTORY
    directory = settings.dir if is_default else str(folder / os.path.expanduser(settings.dir))
    return msgspec.structs.replace(settings, dir=directory, paths=paths)


class _Tools(msgspec.Struct, frozen=True):
    probe: Settings | None = None


class _Project(msgspec.Struct):
    tool: _Tools = _Tools()
