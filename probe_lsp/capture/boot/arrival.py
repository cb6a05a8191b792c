"""Brings probe into a running process, whose environment may lack it. An ImportError says what is missing.

It may meet any Python 3, and runs in a background thread with the `letter` of `probe attach` as a global.
"""

import atexit
import importlib.util
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    letter: "Any" = None

OLDEST_PYTHON = (3, 15)
OLDEST_TORCH = (2, 15)
LONGEST_IMPORT_SECONDS = 10
ENTRY = "probe_lsp.capture.lifecycle"


def check_versions() -> None:
    if sys.version_info < OLDEST_PYTHON:
        raise ImportError(f"it runs Python {sys.version.split()[0]}, and probe needs 3.15 or later")
    if "torch" not in sys.modules:
        raise ImportError("it has not imported torch")
    # This waits if another thread is still importing it.
    version = str(__import__("torch").__version__)
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        raise ImportError(f"it runs torch {version}, and probe needs 2.15 or later")


def borrow(name: str) -> None:
    """Import the sender's copy of one package. `sys.path` stays as it is, so the program finds nothing else new."""
    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(letter["packages"][name], "__init__.py"))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception:
        for each in [each for each in list(sys.modules) if each.partition(".")[0] == name]:
            del sys.modules[each]
        raise


def import_probe() -> None:
    lacking = [name for name in ("numpy", *letter["packages"]) if not importlib.util.find_spec(name)]
    # Compiled code fits one Python, and a borrowed NumPy would change how the program's torch behaves.
    borrowable = letter["packages"] if sys.implementation.cache_tag == letter["python"] else ["probe_lsp"]
    missing = " ".join(name for name in lacking if name not in borrowable)
    if missing:
        raise ImportError(f"its environment lacks {missing}: run `{sys.executable} -m pip install {missing}`")
    for name in lacking:
        borrow(name)
    version = __import__("probe_lsp").__version__
    if version != letter["probe"]:
        raise ImportError(f"its environment has probe {version}, and this is {letter['probe']}: attach with that one")
    __import__(ENTRY)


def import_undisturbed() -> None:
    """A fork in mid-import would leave the child waiting for ever on a module's lock, and an exit might abort."""
    done = threading.Event()

    def wait() -> None:
        done.wait(LONGEST_IMPORT_SECONDS)

    os.register_at_fork(before=wait)
    atexit.register(wait)
    try:
        import_probe()
    finally:
        done.set()


if __name__ == "_probe_arrival":
    check_versions()
    if ENTRY not in sys.modules:
        import_undisturbed()
    importlib.import_module(ENTRY).letters.answer(letter["sent"])
