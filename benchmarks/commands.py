"""What each command and editor request costs on a run, and on one that is ten times as large along one axis.

Times are CPU time. It fails if a limit is missed, or if a cost grows faster than the run.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from long_trace import Seed, real_run
from view import Terminal

from probe_lsp.analysis.run import Run
from probe_lsp.analysis.streams import find_run
from probe_lsp.trace import layout

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS / "server"))
from lsp_client import Editor, at  # noqa: E402

# The smaller size, and what it counts.
AXES = {
    "steps": (100_000, "steps"),
    "calls": (10, "calls of the model a step"),
    "parameters": (10, "times GPT-2's modules and parameters"),
    "ranks": (26, "ranks"),
    "findings": (100, "findings"),
    "runs": (100, "runs in the dump directory"),
    "lines": (1000, "traced lines in one file"),
    "msprobe": (100, "steps in a dump of msprobe's"),
}
# In milliseconds and megabytes, for a million steps.
LIMITS = {
    "--help": (100, None),
    **{f"report --format {each}": (1000, 150) for each in ("text", "json", "sarif")},
    "report, without an index": (10_000, None),
    "view, to its first paint": (1000, None),
}
# Of the time, with room for noise. Below some milliseconds there is nothing but noise.
MOST_GROWTH = 14
LEAST_MILLISECONDS = 20
# A command's peak memory counts that of the process that started it, which must therefore be a small one.
MEASURE = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(1000 * (usage.ru_utime + usage.ru_stime), usage.ru_maxrss / 1024)
sys.exit(status)
"""
LONG_SCRIPT = """import torch
weight = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(weight.parameters(), 0.01)
{}
for step in range(9):
    x = weight(torch.randn(2, 4))
    for function in [value for name, value in globals().items() if name.startswith("part")]:
        x = function(x)
    loss = torch.log(x.square().mean() - 1e9 * (step == 8))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


class Cost(NamedTuple):
    milliseconds: float
    megabytes: float | None = None


def build(project, seed_process, axis, size):
    dumps = project / ".probe"
    if axis == "msprobe":
        for step in range(size):
            shutil.copytree(TESTS / "msprobe-dumps/v26-mix-clean/dump/step1", dumps / f"step{step}")
        return
    if axis == "lines":
        parts = (f"def part{n}(x):\n    x = x * {1 + n / 1e9}\n    return x\n" for n in range(size))
        seed_process = real_run(project, LONG_SCRIPT.format("\n".join(parts)))
    seed, sizes = Seed(seed_process), {axis: size}
    seed.widen(sizes.get("calls", 1))
    seed.add_towers(sizes.get("parameters", 1))
    for _ in range(sizes.get("runs", 1)):
        run = layout.new_run_path(dumps)
        for rank in range(sizes.get("ranks", 1)):
            seed.finished(run, sizes.get("steps", 100), rank, sizes.get("findings", 0))


def command_cost(project, *arguments, status=0):
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "probe_lsp", *map(str, arguments)]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.returncode == status, (arguments, done.stderr)
    return Cost(*map(float, done.stdout.split()))


def milliseconds_of(process):
    """So far, in its main thread. The kernel's other accounts go by ticks of 10 ms."""
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e6


def commands(project, finding):
    run = find_run(project / ".probe")
    for line in ("--help", "explain dead-layer", "ps", *(f"report --format {f}" for f in ("text", "json", "sarif"))):
        yield line, min(command_cost(project, *line.split()) for _ in range(3))
    yield "request, refused", command_cost(project, "request", "deep", status=1)
    yield "watch", command_cost(project, "watch", "--fail-on", "error", status=2 * bool(finding))
    yield "compare", command_cost(project, "compare", run, run)
    terminal = Terminal(project)
    terminal.wait_for("help:" if finding else "result")
    yield "view, to its first paint", Cost(milliseconds_of(terminal.process), terminal.close()[0])
    if finding:
        yield "show", command_cost(project, "show")
        yield "repro", command_cost(project, "repro", finding.id)
        for process in layout.processes(run):
            (process / layout.INDEX).unlink()
        yield "report, without an index", command_cost(project, "report")
        yield "report, after that", command_cost(project, "report")


def requests(project, finding):
    client = Editor(project)

    def cost(action, times=5):
        before = milliseconds_of(client.process)
        for _ in range(times):
            action()
        return Cost((milliseconds_of(client.process) - before) / times)

    def is_idle():
        return cost(lambda: time.sleep(0.2), 1).milliseconds < 2

    client.until(lambda: client.status)
    yield "editor: start and read it all", Cost(client.until(is_idle, 600) and milliseconds_of(client.process))
    for name in ("runs", "findings", "modules"):
        yield f"editor: {name}", cost(lambda name=name: client.request(f"probe/{name}"))
    if finding:
        file, line = Path(finding.location.file), finding.location.line - 1
        whole_line = {"start": at(line, 0), "end": at(line + 1, 0)}
        yield "editor: open a file", cost(lambda: (client.open(file), client.settle()), 1)
        yield "editor: hover", cost(lambda: client.hover(file, line, finding.location.column))
        yield "editor: hints", cost(lambda: client.ask("inlayHint", file, range=whole_line))
        yield "editor: lenses", cost(lambda: client.ask("codeLens", file))
        context = {"diagnostics": []}
        yield "editor: actions", cost(lambda: client.ask("codeAction", file, range=whole_line, context=context))
        yield "editor: an edit", cost(lambda: client.edit(file, "\n", at(0, 0)))
    client.close()


def costs_of(project):
    finding = next(iter(Run(find_run(project / ".probe")).report().findings), None)
    return dict([*commands(project, finding), *requests(project, finding)])


def compare_sizes(axis, small, large):
    """Return whether all is within its limits."""
    size, unit = AXES[axis]
    print(f"{f'{size:,} and {10 * size:,} {unit}':52}{'ms':>8}{'MB':>6}{'ms':>9}{'MB':>6}  growth")
    is_met = True
    for name, cost in large.items():
        growth = cost.milliseconds / small[name].milliseconds
        limits = LIMITS.get(name, ()) if axis == "steps" else ()
        misses = [
            f"over {limit:,} {unit}"
            for value, limit, unit in zip(cost, limits, ("ms", "MB"), strict=False)
            if limit and value > limit
        ]
        misses += ["grows faster than the run"] * (growth > MOST_GROWTH and cost.milliseconds > LEAST_MILLISECONDS)
        cells = (f"{ms:8,.0f}{f'{mb:.0f}' if mb else '':>6}" for ms, mb in (small[name], cost))
        print(f"  {name:50}{' '.join(cells)}{growth:8.1f}  {', '.join(misses)}".rstrip(), flush=True)
        is_met &= not misses
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--axes", nargs="+", choices=AXES, default=["steps"])
    parser.add_argument("--keep", type=Path, help="a folder to keep the traces in, and to take them from next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, is_met = (args.keep or Path(scratch)).absolute(), True
        seed = real_run(folder / "seed") if not (folder / "seed").exists() else None
        seed = seed or layout.processes(find_run(folder / "seed" / ".probe"))[0]
        for axis in args.axes:
            costs = []
            for size in (AXES[axis][0], 10 * AXES[axis][0]):
                project = folder / f"{axis}-{size}"
                if not project.exists():
                    build(project, seed, axis, size)
                costs.append(costs_of(project))
            is_met &= compare_sizes(axis, *costs)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
