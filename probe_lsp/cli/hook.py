"""`probe hook`: the dormant start-up hook, which lets `probe attach` in where ptrace is forbidden."""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from probe_lsp.analysis.text import printable
from probe_lsp.daemon.waking import BOOT
from probe_lsp.errors import ProbeError
from probe_lsp.trace import layout

MODULE = "_probe_dormant"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("on", "off", "status"))
    parser.add_argument("--python", default=sys.executable, metavar="PATH", help="another environment's Python")


def main(args: Namespace) -> int:
    folder = Path(_ask(args.python, "import sysconfig; print(sysconfig.get_path('purelib'))"))
    module, switch = folder / f"{MODULE}.py", folder / f"{MODULE}.pth"
    try:
        if args.action == "on":
            layout.replace_file(module, (BOOT / "dormant.py").read_bytes())
            # Compiled now, since those who start Python there may have no right to store the result.
            _ask(args.python, "import py_compile, sys; py_compile.compile(sys.argv[1])", str(module))
            layout.replace_file(switch, f"import {MODULE}\n".encode())
        elif args.action == "off":
            for path in (switch, module, *folder.glob(f"__pycache__/{MODULE}.*")):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise ProbeError(f"cannot write to {folder} ({error.strerror}): use an environment of your own") from error
    state = "on for processes that start from now on" if args.action == "on" else "on" if switch.exists() else "off"
    print(printable(f"the start-up hook is {state}: {folder}"))
    return 0


def _ask(python: str, code: str, *arguments: str) -> str:
    try:
        result = subprocess.run([python, "-I", "-c", code, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ProbeError(f"{python} is not a Python 3 that can be run") from error
    return result.stdout.rstrip("\n")
