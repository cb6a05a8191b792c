"""Where things lie in one of msprobe's dumps: DUMP/step<N>/<process>/dump.json.

A dump is one run. It has no folder for a process, so a process goes by the path DUMP/<process>, which does not exist.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_STEP = re.compile(r"step(\d{1,9})", re.IGNORECASE)
_PROCESS = re.compile(r"rank(\d{0,9})|proc\d+", re.IGNORECASE)
_CONTENTS = ("dump.json", "debug.json", "free_benchmark.csv")


class StepFiles(NamedTuple):
    number: int
    folder: Path
    # By their names in lower case.
    files: dict[str, Path]

    @property
    def main(self) -> Path:
        return next(self.files[name] for name in _CONTENTS if name in self.files)


def is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def is_dump(path: Path) -> bool:
    """A whole dump, or the folder of one step, or that of one process in a step."""
    return any(_step_files(*each) for folders in _folders(path).values() for each in folders)


def is_process(path: Path) -> bool:
    return bool(_PROCESS.fullmatch(path.name))


def rank_of(process: Path) -> int:
    match = _PROCESS.fullmatch(process.name)
    return int(match[1] or 0) if match else 0


def processes(dump: Path) -> list[Path]:
    """msprobe 26 names a lone process by its pid, so each rerun adds one. Only the last run's are meant."""
    folders = _folders(dump)
    lone = {name: [_written(folder) for _, folder in folders[name]] for name in folders if name.startswith("proc")}
    last_start = max(map(min, lone.values()), default=0.0)
    return [dump / name for name in sorted(folders) if name not in lone or max(lone[name]) >= last_start]


def steps(process: Path) -> list[StepFiles]:
    folders = _folders(process.parent, process.name).get(process.name, ())
    return list(filter(None, (_step_files(*each) for each in folders)))


def written(dump: Path) -> float:
    return max((_written(folders[-1][1]) for folders in _folders(dump).values()), default=0.0)


def time_stamp(dump: Path) -> str:
    """Of its last step, as the name of one of probe's runs begins."""
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(written(dump)))


def _folders(path: Path, only: str | None = None) -> dict[str, list[tuple[int, Path]]]:
    """For each process, or `only` for one, its steps' numbers and folders in order."""
    path = Path(os.path.abspath(path))
    if is_process(path) and (step := _STEP.fullmatch(path.parent.name)):
        return {path.name.lower(): [(int(step[1]), path)]}
    found: dict[str, list[tuple[int, Path]]] = {}
    named = [path] if is_step_name(path.name) else [path / name for name in _names(path) if is_step_name(name)]
    for number, folder in sorted((int(each.name[len("step") :]), each) for each in named):
        names = _names(folder)
        for name in filter(_PROCESS.fullmatch, [each for each in names if each.lower() == only] if only else names):
            found.setdefault(name.lower(), []).append((number, folder / name))
    return found


def _step_files(number: int, folder: Path) -> StepFiles | None:
    files = {name.lower(): folder / name for name in _names(folder)}
    return None if files.keys().isdisjoint(_CONTENTS) else StepFiles(number, folder, files)


def _written(folder: Path) -> float:
    with suppress(OSError):
        return folder.stat().st_mtime
    return 0.0


def _names(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
