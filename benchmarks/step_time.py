"""Step time under probe, detect_anomaly and msprobe, against the plain step, and the bytes that each writes.

    python benchmarks/step_time.py [WORKLOAD ...] [--rounds N] [--seconds S] [--no-peers]

The tools take turns in short blocks, each between two plain blocks, so that the machine's drift cancels; a figure is
the median over rounds of a block's mean step time over its neighbours'. msprobe patches torch for good, so it takes its
turns in a process of its own. The exit status is 1 if probe misses a limit.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from peer import precision_debugger
from workloads import ON_CPU, WORKLOADS, build, wait_for_device

import probe_lsp
from probe_lsp.capture.clock import FIRST_DEEP_STEPS, STEPS_BETWEEN_DEEP_STEPS
from probe_lsp.trace import layout
from probe_lsp.trace.framing import frame
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Deep, Graph, Step

# By default, and with --deep always.
LIMITS = {
    "mlp": (1.08, 1.5),
    "convnet": (1.02, 1.15),
    "transformer": (1.02, 1.15),
    "gpt2-16x1024": (1.02, 1.25),
    "gpt2-16x1024-compiled": (1.04, 1.25),
    "gpt2-4x128": (1.03, 2.2),
}
# probe learns a model's habits in its first three calls.
WARM_UP_STEPS = 3


def seconds_per_step(step, count, warm_up=1):
    for _ in range(warm_up):
        step()
    wait_for_device()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait_for_device()
    return (time.perf_counter() - start) / count


def under_probe(step, count, deep, folder, warm_up=WARM_UP_STEPS):
    with contextlib.redirect_stderr(io.StringIO()) as said, probe_lsp.watch(folder, deep=deep):
        seconds = seconds_per_step(step, count, warm_up)
    if "no findings" not in said.getvalue() or "not watched" in said.getvalue():
        sys.exit(f"probe did not watch a healthy run quietly:\n{said.getvalue()}")
    return seconds


def under_detect_anomaly(step, count):
    with torch.autograd.set_detect_anomaly(True):
        return seconds_per_step(step, count)


def serve_msprobe(name, folder, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    config = Path(folder, "config.json")
    task = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}
    config.write_text(json.dumps({"task": "statistics", "dump_path": folder, "level": "mix", "statistics": task}))
    debugger = precision_debugger(config_path=str(config))
    model, plain_step = build(name)

    def step():
        debugger.start(model=model)
        plain_step()
        debugger.stop()
        debugger.step()

    while count := pipe.recv():
        pipe.send(seconds_per_step(step, count))


@contextlib.contextmanager
def msprobe_process(name, folder):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve_msprobe, args=(name, str(folder), theirs))
    process.start()
    theirs.close()

    def run(count):
        ours.send(count)
        return ours.recv()

    try:
        yield run
    finally:
        process.terminate()
        process.join()


def mean_record_bytes(dump_directory, kind):
    [process] = layout.processes(layout.find_run(dump_directory))
    return statistics.mean(len(frame(record)) for record in read_records(process) if isinstance(record, kind))


def measure(name, rounds, seconds, with_peers, folder):
    _, step = build(name)
    count = max(3, round(seconds / seconds_per_step(step, 3, warm_up=5)))
    tools = {
        "guard": lambda: under_probe(step, count, "never", folder / "guard"),
        # A run's first steps are deep, with all that a scheduled deep step takes.
        "scheduled": lambda: under_probe(step, min(count, 12), "auto", folder / "scheduled"),
        # After those, one step in as many looks at the weights.
        "always": lambda: under_probe(
            step, max(count, FIRST_DEEP_STEPS), "always", folder / "always", FIRST_DEEP_STEPS
        ),
    }
    with contextlib.ExitStack() as stack:
        peers = {}
        if with_peers and "compiled" not in name:
            (folder / "msprobe").mkdir()
            run_msprobe = stack.enter_context(msprobe_process(name, folder / "msprobe"))
            peers["detect_anomaly"] = lambda: under_detect_anomaly(step, max(2, count // 3))
            peers["msprobe"] = lambda: run_msprobe(max(1, count // 10))
        ratios = {tool: [] for tool in tools | peers}
        plain = [seconds_per_step(step, count)]
        for turn in range(rounds):
            for tool, run in (tools | (peers if turn % 4 == 0 else {})).items():
                taken = run()
                plain.append(seconds_per_step(step, count))
                ratios[tool].append(taken / statistics.mean(plain[-2:]))
    return statistics.median(plain), ratios


def report(name, plain, ratios, folder):
    median = {tool: statistics.median(values) for tool, values in ratios.items()}
    default = median["guard"] + (median["scheduled"] - median["guard"]) / STEPS_BETWEEN_DEEP_STEPS
    low, _, high = statistics.quantiles(ratios["guard"], n=4)
    limits = LIMITS[name]
    print(f"{name}: plain {plain * 1e3:.1f} ms")
    print(f"  probe, default     {default:6.3f}x  (limit {limits[0]}; quartiles {low:.3f} to {high:.3f})")
    print(f"  probe, deep always {median['always']:6.3f}x  (limit {limits[1]})")
    print(f"  a scheduled deep step {median['scheduled']:.2f}x")
    for peer in ("detect_anomaly", "msprobe"):
        if peer in median:
            print(f"  {peer:18} {median[peer]:6.2f}x")
    step, deep, graph = (mean_record_bytes(folder / "scheduled", kind) for kind in (Step, Deep, Graph))
    sizes = f"  bytes: {step:,.0f} a guarded step, {deep:,.0f} a deep step and {graph:,.0f} more when its graph is new"
    if "msprobe" in median:
        sizes += f"; msprobe {sum(file.stat().st_size for file in folder.glob('msprobe/step1/*/*.json')):,}"
    print(sizes, flush=True)
    return default <= limits[0] and median["always"] <= limits[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=ON_CPU, metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=0.7, help="the length of a block")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    within_limits = True
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            within_limits &= report(name, *measure(name, args.rounds, args.seconds, not args.no_peers, folder), folder)
    return int(not within_limits)


if __name__ == "__main__":
    sys.exit(main())
