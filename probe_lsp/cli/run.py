"""`probe run`: become the program, with a start-up hook in the environment that its children inherit."""

import os
import select
import shutil
import signal
import socket
import sys
import time
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import probe_lsp
from probe_lsp.cli.recording_arguments import add_recording
from probe_lsp.errors import OptionError, TraceError
from probe_lsp.options import DEEP_CHOICES, ENVIRONMENT_VARIABLE, ON_FAULT_CHOICES, Options
from probe_lsp.settings import load_settings
from probe_lsp.trace import layout
from probe_lsp.trace.framing import storable
from probe_lsp.trace.marks import Launcher, write_mark
lazy from probe_lsp.cli.arguments import chosen_run

BOOT_DIRECTORY = Path(probe_lsp.__file__).parent / "capture" / "boot"
SECONDS_FOR_THE_DISK = 0.5
LONGEST_FIRST_LINE = 256


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "probe run [options] (SCRIPT ARGS... | -m MODULE ARGS... | -- COMMAND...)"
    parser.description = "Run a program, unchanged, and report each fault on the expression that made it."
    parser.add_argument("--dir", help="where traces go (default: .probe)")
    parser.add_argument(
        "--deep",
        choices=DEEP_CHOICES,
        help="when to take statistics of every call (default: auto, the first 16 steps, thinning to 1 in 256)",
    )
    parser.add_argument(
        "--on-fault",
        choices=ON_FAULT_CHOICES,
        help="only report (the default), drop the update, end the run, or open pdb at the culprit",
    )
    parser.add_argument(
        "--no-replay",
        dest="replay",
        action="store_false",
        default=None,
        help="never run the program's code again to locate a fault",
    )
    parser.add_argument("--max-size", metavar="SIZE", help="limit on each process's trace (default: 256MB)")
    parser.add_argument(
        "--against",
        metavar="RUN",
        help="compare with this run as training goes, and save the first tensors that differ",
    )
    add_recording(parser)
    _add_perturbation(parser)
    parser.add_argument("-m", dest="module", nargs=REMAINDER, help="run a module, as python -m does")
    parser.add_argument("program", nargs=REMAINDER, help=SUPPRESS)


def _add_perturbation(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("finding lost precision")
    group.add_argument(
        "--perturb",
        nargs="?",
        const="shadow",
        metavar="=MODES",
        help="run steps again on the side: shadow (the default), add_noise, bit_noise, change_value, "
        "improve_precision, no_change, to_cpu, layout, all or off",
    )
    group.add_argument(
        "--perturb-steps", metavar="STEPS", help="auto (the default), all, or a list like 0,10-20,100-/50"
    )
    group.add_argument("--perturb-modules", metavar="PATTERNS", help="only in these modules, by path or class")
    group.add_argument("--perturb-ops", metavar="PATTERNS", help="only these operators")
    group.add_argument("--perturb-backward", action="store_true", default=None, help="the backward pass too")
    group.add_argument("--perturb-memory", metavar="SIZE", help="limit on the copies that it makes (default: 2GB)")
    group.add_argument(
        "--fix",
        metavar="PATTERN",
        help="CHANGE the training: compute an operator, a module or FILE:LINES in float64, or with @cpu on the CPU",
    )
    parse = parser.parse_known_args

    def parse_with_bare_perturb(words: list[str], namespace: Namespace | None = None) -> tuple[Namespace, list[str]]:
        """argparse would take the script in `--perturb train.py` for the modes. The program's own words stay."""
        args, unknown = parse([f"{word}=shadow" if word == "--perturb" else word for word in words], namespace)
        start = len(words) - len(args.program)
        args.program = words[start:]
        if args.module:
            args.module = words[start - len(args.module) : start]
        return args, unknown

    parser.parse_known_args = parse_with_bare_perturb  # type: ignore[assignment, method-assign]


def main(args: Namespace) -> NoReturn:
    settings = load_settings(os.curdir)
    chosen = {name: value for name, value in vars(args).items() if name in Options._fields}
    if args.against is not None:
        chosen["against"] = os.path.abspath(chosen_run(args.against))
    options = settings.options(**chosen, project=os.getcwd())
    program = args.program if args.module is None else ["-m", *args.module, *args.program]
    run(program, settings.dir if args.dir is None else args.dir, options)


def run(program: list[str], dump_directory: str, options: Options) -> NoReturn:
    command = _command(program)
    run_path = layout.new_run_path(dump_directory)
    _create_run(run_path, options.share)
    os.environ[ENVIRONMENT_VARIABLE] = options._replace(run=str(run_path), leader_pid=os.getpid()).to_json()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOT_DIRECTORY), os.environ.get("PYTHONPATH")]))
    # Python ignores these two at start-up, and exec would pass that on to a program that does not expect it.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execvp(command[0], command)


def _create_run(run_path: Path, share: bool) -> None:
    """The program matters more than its trace; the hook says so when it cannot write either."""
    launcher = Launcher(os.getpid(), storable(socket.gethostname()), time.time())

    def create() -> None:
        with suppress(TraceError, OSError):
            layout.create_run(run_path, share)
            write_mark(run_path, launcher)

    if hasattr(os, "fork"):
        _in_another_process(create, SECONDS_FOR_THE_DISK)
    else:
        create()


def _in_another_process(action: Callable[[], None], seconds: float) -> None:
    """Not in a thread, since exec would wait for one that is stuck in a stalled file system."""
    finished, running = os.pipe()
    with suppress(OSError):
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            try:
                # A grandchild, and with no stream of the program's: if it is late, nobody waits for it.
                if not os.fork():
                    for stream in {0, 1, 2} - {running}:
                        os.closerange(stream, stream + 1)
                    action()
            finally:
                os._exit(0)
    os.close(running)
    select.select([finished], [], [], seconds)
    os.close(finished)


def _command(program: list[str]) -> list[str]:
    match program:
        case [] | ["--"] | ["-m"]:
            raise OptionError("nothing to run: give a script, -m MODULE, or -- COMMAND")
        case ["-m", *_]:
            return [sys.executable, *program]
        case ["--", command, *rest] if shutil.which(command):
            return [command, *rest]
        case ["--", script, *rest] if os.path.isfile(script):
            return [*_start_of(script), *rest]
        case ["--", command, *_]:
            raise OptionError(f"there is no command {command!r} on PATH")
        case [script, *rest] if os.path.isfile(script):
            return [*_start_of(script), *rest]
        case [word, *_] if shutil.which(word) and not os.path.exists(os.path.join(word, "__main__.py")):
            return program
        case [script, *_] if not os.path.exists(script):
            raise OptionError(f"there is no script {script!r}")
    return [sys.executable, *program]


def _start_of(script: str) -> list[str]:
    """The words that run this file: Python, unless its name or its first line says otherwise."""
    if script.endswith(".ipynb"):
        raise OptionError(f"{script} is a notebook: put `import probe_lsp; probe_lsp.start()` in its first cell")
    with open(script, "rb") as file:
        first_line = b"" if script.endswith(".py") else file.readline(LONGEST_FIRST_LINE)
    if first_line.startswith(b"#!") and b"python" not in first_line:
        return [*os.fsdecode(first_line[2:].strip()).split(maxsplit=1), script]
    if first_line.startswith(b"\x7fELF"):
        return [os.path.abspath(script)]
    return ["bash" if script.endswith(".sh") else sys.executable, script]
