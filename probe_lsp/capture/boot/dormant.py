"""Opens the letter that `probe attach` has left for this process, in a thread of its own.

`probe hook on` copies this file into an environment, where it waits for a signal; `sys.remote_exec` runs its text.
So it may meet any Python, and imports nothing before it is woken.
"""

import sys


def open_letter() -> None:
    try:
        import json
        import os

        folder = "/tmp/probe-" + str(os.geteuid())
        status = os.lstat(folder)
        # A link has every permission, so this refuses one too.
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            return
        path = os.path.join(folder, str(os.getpid()))
        with open(path + ".letter", "rb") as file:
            letter = json.load(file)
        try:
            with open(letter["script"], "rb") as file:
                code = compile(file.read(), letter["script"], "exec")
            exec(code, {"__name__": "_probe_arrival", "letter": letter})
        except Exception as error:
            cause = str(error) if isinstance(error, (ImportError, OSError)) else repr(error)
            with open(path + ".reply", "w") as reply:
                json.dump({"sent": letter["sent"], "state": "failed", "detail": cause}, reply)
    except Exception:
        return


def wake(*_: object) -> None:
    # The main thread may be anywhere, even inside `threading` or an import, so it does no more than this.
    try:
        __import__("_thread").start_new_thread(open_letter, ())
    except RuntimeError:
        return


def wait_for_signal() -> None:
    signal = __import__("_signal")
    # SIGURG does nothing to a process without this hook. The second handler only shows that the first is probe's.
    for number in (signal.SIGURG, signal.SIGRTMAX - 7) if sys.platform == "linux" else (signal.SIGURG,):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, wake)


if __name__ == "_probe_injected":
    open_letter()
elif __name__ == "_probe_dormant" and sys.platform != "win32":
    try:  # noqa: SIM105
        wait_for_signal()
    except ValueError:
        # Only the main interpreter may handle signals.
        pass
