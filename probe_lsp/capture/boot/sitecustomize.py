"""Put on PYTHONPATH by `probe run`: starts probe in each Python process of the run, once that imports torch.

It may meet any Python, so it uses only old syntax and modules that are already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SECONDS_FOR_THE_DISK = 0.5


def _start() -> None:
    import gc

    # Otherwise probe's imports bring the next full collection forward, which takes longer than they do.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from probe_lsp.capture import lifecycle

        lifecycle.start_from_environment()
    except Exception as error:
        sys.stderr.write("probe: not watching {}: {!r}\n".format(sys.executable, error))  # noqa: UP032
    finally:
        if was_collecting:
            gc.enable()


class _TorchImportWatcher:
    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch" or self.searching:
            return None
        from importlib.util import find_spec

        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader

        def execute_and_start(module: "Any") -> None:
            del loader.exec_module
            loader.exec_module(module)
            # A new list, since the import system may be walking the old one in another thread.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            _start()

        loader.exec_module = execute_and_start
        return spec


def _say_if_nothing_was_watched() -> None:
    if '"leader_pid": {}}}'.format(os.getpid()) not in os.environ.get("PROBE_RUN", ""):  # noqa: UP032
        return
    import json
    import shutil
    import threading

    run = json.loads(os.environ["PROBE_RUN"])["run"]
    verdicts = []

    def look() -> None:
        try:
            has_no_trace = not any(name.startswith("rank") for name in os.listdir(run))
            # A disk that is full or read-only would have none either way.
            verdicts.append(has_no_trace and os.access(run, os.W_OK) and shutil.disk_usage(run).free)
        except OSError:
            return

    # In a thread, since the file system may have stalled.
    thread = threading.Thread(target=look, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return
    thread.join(_SECONDS_FOR_THE_DISK)
    if any(verdicts):
        sys.stderr.write("probe: nothing was watched: no process ran a training step or a module's inference\n")


def _run_the_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if "PROBE_RUN" in os.environ:
        import atexit

        atexit.register(_say_if_nothing_was_watched)
        sys.meta_path.insert(0, _TorchImportWatcher())
    _run_the_hidden_sitecustomize()
