"""How fast `probe lsp` is, over the protocol, with a long trace of GPT-2 and transformers' own source open."""

import argparse
import inspect
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from long_trace import Seed, real_run
from msgspec.structs import replace
from transformers import GPT2Model

from probe_lsp.trace import layout

sys.path.append(str(Path(__file__).parents[1] / "tests" / "server"))
from lsp_client import Editor, at


def timed(action):
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def show(name, times, limit=None):
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
    print(f"{name:42} median {statistics.median(times):6.1f} ms   p95 {p95:6.1f} ms   {f'limit {limit}' * bool(limit)}")


def start_up(project, library):
    ready, shown, hinted = [], [], []
    for _ in range(9):
        began = time.perf_counter()
        client = Editor(project)
        ready.append(1000 * (time.perf_counter() - began))
        client.open(library)
        client.until(lambda client=client: client.diagnostics)
        shown.append(1000 * (time.perf_counter() - began))
        client.until(lambda client=client: client.hints(library))
        hinted.append(1000 * (time.perf_counter() - began))
        client.close()
    show("start to ready", ready, 500)
    show("start to diagnostics", shown)
    show("start to first hints", hinted)


def requests(client, library):
    lines = library.read_text().split("\n")
    traced = list(client.hints(library))
    points = [
        (line, random.randrange(len(lines[line]) // 2, len(lines[line]))) for line in random.choices(traced, k=200)
    ]
    show("hover", [timed(lambda point=point: client.hover(library, *point)) for point in points], 20)
    show(f"hints ({len(traced)}, the whole file)", [timed(lambda: client.hints(library)) for _ in range(100)], 20)
    show("code lenses", [timed(lambda: client.ask("codeLens", library)) for _ in range(100)])

    def type_and_ask(line):
        client.edit(library, " ", at(line, 0))
        client.hints(library)

    show("an edit, then hints", [timed(lambda line=line: type_and_ask(line)) for line in random.choices(traced, k=100)])


def appends(client, script, writer, finding):
    def append(number):
        writer.append([replace(finding, id=f"{number:08x}")])
        client.until(lambda: len(client.squiggles(script)) > number)

    times = []
    for number in range(1, 41):
        time.sleep(random.uniform(0.02, 0.2))
        times.append(timed(lambda number=number: append(number)))
    show("a finding's append to its diagnostic", times, 100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    library = Path(inspect.getfile(GPT2Model))
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        seed = Seed(real_run(project))
        writer = seed.stretched(layout.new_run_path(project / ".probe"), steps)
        script, finding = project / "train.py", seed.finding
        writer.append([finding])
        print(f"{steps:,} steps, {sum(each.stat().st_size for each in writer.process.iterdir()) / 1e6:.0f} MB")
        start_up(project, library)
        client = Editor(project)
        client.open(library)
        line = min(client.until(lambda: client.hints(library)))
        last_deep_step = f"step {(steps - 1) // 256 * 256}"
        column = len(library.read_text().split("\n")[line]) - 1
        seconds = (
            timed(lambda: client.until(lambda: last_deep_step in (client.hover(library, line, column) or ""))) / 1000
        )
        print(f"{'reading the rest of the history':42} {seconds:.1f} s")
        requests(client, library)
        server, idle_seconds = psutil.Process(client.process.pid), 15
        time.sleep(1)
        before = sum(server.cpu_times()[:2])
        time.sleep(idle_seconds)
        idle = 100 * (sum(server.cpu_times()[:2]) - before) / idle_seconds
        print(f"{'idle':42} {idle:.2f}% of a core, {server.memory_info().rss / 1e6:.0f} MB")
        appends(client, script, writer, finding)
        client.close()


if __name__ == "__main__":
    main()
