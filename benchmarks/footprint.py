"""Peak memory with and without probe, its growth over a long run, and what `probe run` adds to start-up and exit.

    python benchmarks/footprint.py [WORKLOAD | training | evaluation | evaluation-with-gradients | start-up ...]

Each figure comes from processes of its own. Memory is the peak resident set, or torch's peak allocation on a GPU.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

MOST_GROWTH = 1.02
LONG_RUNS = ("training", "evaluation", "evaluation-with-gradients")
STEPS = {"mlp": 300}


def peak_megabytes():
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def child(name):
    import torch
    import workloads

    if name in workloads.WORKLOADS:
        _, step = workloads.build(name)
        for _ in range(STEPS.get(name, 20)):
            step()
        return print(peak_megabytes())
    model = torch.nn.Linear(512, 4)
    _, train = workloads.classifier(model, torch.randn(64, 512), torch.randint(4, (64,)), batch=32)
    train()

    def evaluate():
        with torch.set_grad_enabled(name == "evaluation-with-gradients"):
            (model(torch.randn(32, 512)).argmax(1) == 0).sum().item()

    step, count = {"start-up": (train, 0), "training": (train, 100_000)}.get(name, (evaluate, 25_000))
    for part in (count // 5, count - count // 5):
        for _ in range(part):
            step()
        print(peak_megabytes())
    return None


def run(name, watched):
    # glibc's moving threshold makes a model's peak vary by several percent from run to run.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "probe_lsp", "run", "--dir", folder] if watched else []
        command = [sys.executable, *launcher, __file__, "--child", name]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    if watched and ("no findings" not in result.stderr or "not watched" in result.stderr):
        sys.exit(result.stderr)
    return [float(line) for line in result.stdout.split()]


def seconds(watched):
    start = time.perf_counter()
    run("start-up", watched)
    return time.perf_counter() - start


def main(names):
    ratios = []
    for name in names or ["mlp", "convnet", "transformer", *LONG_RUNS, "start-up"]:
        if name == "start-up":
            added = statistics.median(seconds(True) - seconds(False) for _ in range(7))
            print(f"probe run adds {added * 1e3:.0f} ms to a run of one step")
        elif name in LONG_RUNS:
            early, late = run(name, True)
            ratios.append(late / early)
            print(f"{name}: {early:,.1f} MB after a fifth of the run, {late:,.1f} MB at its end", flush=True)
        else:
            [plain], [watched] = run(name, False), run(name, True)
            ratios.append(watched / plain)
            print(f"{name}: peak {plain:,.0f} MB plain, {watched:,.0f} MB under probe, {ratios[-1]:.3f}x", flush=True)
    return int(max(ratios, default=0) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(child(sys.argv[2]) if sys.argv[1:2] == ["--child"] else main(sys.argv[1:]))
