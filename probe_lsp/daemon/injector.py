"""A short-lived program that makes one process open its letter: `python -m probe_lsp.daemon.injector PID SCRIPT`.

It runs in a session of its own and blocks all signals, since an injector that dies midway takes the process with it.
It prints the cause of a failure.
"""

from __future__ import annotations

import os
import signal
import sys

from probe_lsp.errors import ProbeError

FORBIDDEN = 3
ENDED = "it has ended"


def inject(pid: int, script: str) -> None:
    if remote_exec := getattr(sys, "remote_exec", None):
        try:
            remote_exec(pid, script)
        except RuntimeError:
            pass  # The other side is another Python.
        else:
            return
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        raise PermissionError
    from probe_lsp.daemon.ptrace import queue_code

    with open(script, "rb") as file:
        queue_code(pid, file.read())


def main() -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        inject(int(sys.argv[1]), sys.argv[2])
    except PermissionError:
        return FORBIDDEN
    except (ProcessLookupError, FileNotFoundError):
        print(ENDED)
    except (ProbeError, OSError) as error:
        print(error)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
