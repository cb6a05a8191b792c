"""`probe demo`: a small model that goes NaN, trained under probe in the working directory."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import probe_lsp
from probe_lsp.errors import ProbeError

# A link to examples/vae.py, which a wheel holds as a file.
SOURCE = Path(probe_lsp.__file__).with_name("demo.txt")
SCRIPT = Path("probe_demo.py")
NEXT = f"""
next:
  probe view                  browse this run
  probe report                print the finding again
  probe run {SCRIPT}     train again, after you have mended the line"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.description = f"Write {SCRIPT} here, a small model that goes NaN at a late step, and train it under probe."


def main(args: Namespace) -> int:
    _write_script()
    print(f"$ probe run {SCRIPT}", file=sys.stderr, flush=True)
    # The demo must not import a file of the user's that is named like a module of Python's or torch's.
    environment = os.environ | {"PYTHONSAFEPATH": "1"}
    if subprocess.call([sys.executable, "-m", "probe_lsp", "run", str(SCRIPT)], env=environment):
        raise ProbeError("the demo did not run to its end: `probe doctor` may say why")
    print(NEXT, file=sys.stderr)
    return 0


def _write_script() -> None:
    text = SOURCE.read_bytes()
    try:
        with SCRIPT.open("xb") as file:
            file.write(text)
    except FileExistsError:
        if not SCRIPT.is_file() or SCRIPT.read_bytes() != text:
            raise ProbeError(
                f"{SCRIPT} is here already, with other text: `probe run {SCRIPT}` trains it, or move it away"
            ) from None
    except OSError as error:
        raise ProbeError(f"cannot write {SCRIPT} here ({error.strerror}): go to a folder of your own") from error
