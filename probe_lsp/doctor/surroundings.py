"""Checks on the project in the working directory, and on what the front ends need."""

import importlib
import os
import queue
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from probe_lsp.doctor.verdict import Verdict
from probe_lsp.errors import OptionError
from probe_lsp.settings import Settings, load_settings
lazy from probe_lsp.daemon.watcher import Watcher

_SECONDS_FOR_AN_EVENT = 5
_FRONT_ENDS = {"lsp": "probe_lsp.server.app", "view": "probe_tui.app"}


def check_project() -> Iterator[Verdict]:
    try:
        settings = load_settings(os.curdir)
    except OptionError as error:
        yield Verdict("broken", "settings", str(error), "correct that file: until then `probe run` refuses to start")
        settings = Settings()
    else:
        yield Verdict("ok", "settings", "the defaults" if settings == Settings() else "[tool.probe] is valid")
    yield _dump_directory(Path(settings.dir).absolute(), settings.options().max_size)


def _dump_directory(directory: Path, wanted: int) -> Verdict:
    nearest = next(each for each in (directory, *directory.parents) if os.path.lexists(each))
    elsewhere = "choose another folder with --dir, or with `dir` under [tool.probe]"
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return Verdict("broken", "traces", f"cannot write to {directory}: {error.strerror}", elsewhere)
    free = shutil.disk_usage(nearest).free
    if free < wanted:
        what = f"{directory} has {free / 1e6:,.0f} MB free, and a process may write {wanted / 1e6:,.0f} MB"
        return Verdict("limited", "traces", what, f"lower --max-size, or {elsewhere}")
    return Verdict("ok", "traces", f"{directory} can be written, with {free / 1e9:,.1f} GB free")


def check_front_ends() -> Iterator[Verdict]:
    for command, module in _FRONT_ENDS.items():
        try:
            importlib.import_module(module)
        except Exception as error:
            yield Verdict("broken", command, repr(error), "install probe again, which brings the versions it needs")
        else:
            yield Verdict("ok", command, "it loads")


def check_file_events() -> Iterator[Verdict]:
    heard: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="probe-doctor-") as name:
        watcher = Watcher(heard.put, _SECONDS_FOR_AN_EVENT)
        watcher.watch({Path(name): False})
        (Path(name) / "news").touch()
        is_heard = any(path and path.name == "news" for path in iter(heard.get, None))
        watcher.close()
    if is_heard:
        yield Verdict("ok", "file events", "findings reach editors at once")
    else:
        mend = "on Linux, raise fs.inotify.max_user_instances and max_user_watches with sysctl"
        yield Verdict("limited", "file events", "none come, so findings reach editors after some seconds", mend)


def check_path() -> Iterator[Verdict]:
    scripts = sysconfig.get_path("scripts")
    python, probe = shutil.which("python") or shutil.which("python3"), shutil.which("probe")
    if probe is None:
        mend = f"activate this environment, or give your editor the path {os.path.join(scripts, 'probe')}"
        yield Verdict("limited", "PATH", "probe is not on it, where Neovim and Helix look", mend)
    elif python and not _is_this_environment(python):
        what = f"`probe run train.py` uses {sys.executable}, and your shell uses {python}"
        yield Verdict("limited", "PATH", what, "install probe in the environment that you train in")
    else:
        yield Verdict("ok", "PATH", probe)


def _is_this_environment(python: str) -> bool:
    """It is asked, since it may be a version manager's stand-in."""
    prefix = subprocess.run([python, "-Ic", "import sys; print(sys.prefix)"], capture_output=True).stdout
    return os.path.realpath(os.fsdecode(prefix.strip())) == os.path.realpath(sys.prefix)
