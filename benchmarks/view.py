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

COLUMNS, ROWS = 120, 40
UP, DOWN, RIGHT, LEFT, PAGE_DOWN, END, HOME = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D", "\x1b[6~", "\x1b[F", "\x1b[H"
KEYS = {
    "views": [*"1234567" * 3],
    "tree": ["3", "m", *[DOWN, DOWN, "\r", DOWN, PAGE_DOWN] * 4, END, UP, HOME, *"a" + "s" * 5],
    "deep steps": [*"[[[[]]]]" * 2],
    "plots": ["4", *[LEFT] * 6, *"++", RIGHT, RIGHT, *"--ll", *"s" * 7],
    "heat map": ["5", *[DOWN, DOWN, "\r", LEFT] * 3, *"+-", *"s" * 7],
}
# A screen is whole when nothing more has come for so long.
SECONDS_OF_QUIET = 0.12


class Terminal:
    def __init__(self, project):
        self._screen, its_end = pty.openpty()
        fcntl.ioctl(its_end, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.began = time.perf_counter()
        environment = os.environ | {"TERM": "xterm-256color"}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "probe_lsp", "view"], cwd=project, env=environment, **ends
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

    def press(self, key):
        """Return the milliseconds until the last byte of the answer, or None if the key changed nothing."""
        began, last = time.perf_counter(), None
        os.write(self._screen, key.encode())
        while select.select([self._screen], [], [], SECONDS_OF_QUIET if last else 1)[0]:
            os.read(self._screen, 1 << 20)
            last = time.perf_counter()
        return last and 1000 * (last - began)

    def close(self):
        """Return the most memory that it took, in MB, and whether it imported torch."""
        has_torch = any("torch" in each.path for each in psutil.Process(self.process.pid).memory_maps())
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        self.process.terminate()
        self.process.wait()
        os.close(self._screen)
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024, has_torch


def make_traces(folder, steps, calls):
    from long_trace import stretched_run
    from msgspec.structs import replace

    from probe_lsp.trace import layout
    from probe_lsp.trace.reader import read_records
    from probe_lsp.trace.records import Deep, End, Graph, Step
    from probe_lsp.trace.writer import TraceWriter

    (folder / "long").mkdir(parents=True)
    _, long, finding = stretched_run(folder / "long", steps)
    long.append([replace(finding, step=steps - 1, last_step=steps - 1), End(time.time())])
    long.close()

    def repeated(packed):
        return replace(packed, data=packed.data * times)

    def shifted(node, by):
        return replace(node, inputs=tuple(each + by if type(each) is int else each for each in node.inputs))

    # The same model, called over and over in each step.
    layout.create_run(run := layout.new_run_path(folder / "wide" / ".probe"))
    wide = TraceWriter(run / long.process.name, 1 << 40)
    for record in read_records(long.process):
        if isinstance(record, Graph):
            times, size = -(-calls // len(record.nodes)), len(record.nodes)
            record = replace(record, nodes=[shifted(node, n * size) for n in range(times) for node in record.nodes])
        elif isinstance(record, Deep):
            record = replace(record, values=repeated(record.values), gradients=repeated(record.gradients))
        wide.append([record])
        if isinstance(record, Step) and record.number == 15:
            break
    wide.append([finding, End(time.time())])
    wide.close()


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
        early += filter(None, map(terminal.press, "121212"))
        terminal.close()
    show("first paint", painted, 1000)
    show("keys while it reads", early)
    terminal = Terminal(project)
    # The run's name takes the place of "reading…".
    [run] = (project / ".probe").iterdir()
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
