"""How fast `probe view` is in a real terminal, on a trace of 100,000 steps and on one of 100,000 calls a step."""

import argparse
import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import psutil
from long_trace import Seed, real_run

from probe_lsp.trace import layout

COLUMNS, ROWS = 120, 40
UP, DOWN, RIGHT, LEFT, PAGE_DOWN, END, HOME = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D", "\x1b[6~", "\x1b[F", "\x1b[H"
KEYS = {
    "views": [*"1234567" * 3],
    "tree": ["3", "m", *[DOWN, DOWN, "\r", DOWN, PAGE_DOWN] * 4, END, UP, HOME, *"a" + "s" * 5],
    "deep steps": [*"[[[[]]]]" * 2],
    "plots": ["4", *[LEFT] * 6, *"++", RIGHT, RIGHT, *"--ll", *"s" * 7],
    "heat map": ["5", *[DOWN, DOWN, "\r", LEFT] * 3, *"+-", *"s" * 7],
}
WORDS_OF_VIEWS = {"1": "started", "2": "help:"}
# A screen is whole when nothing more has come for so long.
SECONDS_OF_QUIET = 0.12


class Terminal:
    def __init__(self, project, *arguments):
        self._screen, its_end = pty.openpty()
        fcntl.ioctl(its_end, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.began = time.perf_counter()
        environment = os.environ | {"TERM": "xterm-256color"}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "probe_lsp", "view", *arguments], cwd=project, env=environment, **ends
        )
        os.close(its_end)

    def wait_for(self, text):
        """Return the milliseconds since the start."""
        seen = b""
        while text.encode() not in seen:
            if not select.select([self._screen], [], [], 120)[0]:
                raise TimeoutError(f"{text!r} never showed")
            seen = seen[-100:] + os.read(self._screen, 1 << 20)
        return 1000 * (time.perf_counter() - self.began)

    def send(self, key):
        os.write(self._screen, key.encode())

    def press(self, key):
        """Return the milliseconds until the last byte of the answer, or None if the key changed nothing."""
        began, last = time.perf_counter(), None
        self.send(key)
        while select.select([self._screen], [], [], SECONDS_OF_QUIET if last else 1)[0]:
            os.read(self._screen, 1 << 20)
            last = time.perf_counter()
        return last and 1000 * (last - began)

    def switch(self, view):
        """As `press`, up to some words of the view: while there is work in the background, frames keep coming."""
        while select.select([self._screen], [], [], SECONDS_OF_QUIET)[0]:
            os.read(self._screen, 1 << 20)
        began = time.perf_counter()
        self.send(view)
        self.wait_for(WORDS_OF_VIEWS[view])
        return 1000 * (time.perf_counter() - began)

    def close(self):
        """Return the most memory that it took, in MB, and whether it imported torch."""
        has_torch = any("torch" in each.path for each in psutil.Process(self.process.pid).memory_maps())
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        self.process.terminate()
        self.process.wait()
        os.close(self._screen)
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024, has_torch


def make_traces(folder, steps, calls):
    """Each project has two runs that agree, for the Compare view."""
    seed = Seed(real_run(folder / "seed"))
    for name, count, times in (("long", steps, 1), ("wide", 16, -(-calls // len(seed.graph.nodes)))):
        seed.widen(times)
        for _ in range(2):
            seed.finished(layout.new_run_path(folder / name / ".probe"), count)


def show(name, times, limit=None):
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
    print(
        f"  {name:24} median {statistics.median(times):6.0f} ms   p95 {p95:6.0f} ms   {f'limit {limit}' * bool(limit)}"
    )


def measure(project):
    painted, early = [], []
    for _ in range(3):
        terminal = Terminal(project)
        painted.append(terminal.wait_for("help:"))
        early += map(terminal.switch, "121212")
        terminal.close()
    show("first paint", painted, 1000)
    show("keys while it reads", early, 50)
    terminal = Terminal(project)
    # The run's name takes the place of "reading…".
    reference, run = layout.runs(project / ".probe")
    print(f"  {'all read after':24} {terminal.wait_for(run.name):13.0f} ms")
    time.sleep(0.5)
    terminal.press("")
    every = []
    for name, keys in KEYS.items():
        times = list(filter(None, map(terminal.press, keys)))
        show(f"keys: {name}", times)
        every += times
    show(f"all {len(every)} keys", every, 50)
    memory, has_torch = terminal.close()
    print(f"  {'most memory':24} {memory:13.0f} MB   limit 200; torch {'imported' if has_torch else 'not imported'}")
    terminal = Terminal(project, reference, run)
    terminal.wait_for("Comparing")
    show("keys while it compares", list(map(terminal.switch, "121212")), 50)
    terminal.send("7")
    print(f"  {'compared after':24} {terminal.wait_for('The runs agree'):13.0f} ms")
    terminal.press("")
    show("keys: compare", list(filter(None, map(terminal.press, [*[DOWN, PAGE_DOWN] * 4, END, HOME, *"lla"]))), 50)
    print(f"  {'most memory, comparing':24} {terminal.close()[0]:13.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a folder to keep the traces in, and to take them from next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        if not (folder / "wide").exists():
            make_traces(folder, args.steps, args.calls)
        for name, title in (("long", f"{args.steps:,} steps"), ("wide", f"{args.calls:,} calls a step")):
            print(f"GPT-2, {title}, {COLUMNS}x{ROWS}")
            measure(folder / name)


if __name__ == "__main__":
    main()
