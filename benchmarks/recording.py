"""Step time and bytes with each kind of recording in every step, against the plain step.

    python benchmarks/recording.py [WORKLOAD ...]

A figure is the median over rounds of a block's mean step time over that of the plain blocks around it.
"""

import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path

from step_time import seconds_per_step
from workloads import build

import probe_lsp

ROUNDS = 3
SECONDS_IN_A_BLOCK = 0.3
CHOICES = {
    "nothing": {},
    "structure": {"record": "structure"},
    "statistics of the loss": {"record_ops": "cross_entropy"},
    "statistics of modules": {"record_only": "modules"},
    "statistics": {"record": "statistics"},
    "checksums": {"record": "checksums"},
    "tensors": {"record": "tensors"},
}


def recorded(step, count, options):
    """Seconds and bytes for a step."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
        with probe_lsp.watch(folder, deep="never", max_size="16GB", **options):
            seconds = seconds_per_step(step, count)
        size = sum(each.stat().st_size for each in Path(folder).rglob("recorded*"))
    if "not watched" in said.getvalue() or bool(size) != bool(options):
        sys.exit(f"the recording is not whole:\n{said.getvalue()}")
    return seconds, size / (count + 1)


def main():
    for name in sys.argv[1:] or ["mlp", "transformer"]:
        _, step = build(name)
        plain = seconds_per_step(step, 2, 2)
        count = max(2, round(SECONDS_IN_A_BLOCK / plain))
        print(f"{name}: {plain * 1000:.1f} ms a step")
        for label, options in CHOICES.items():
            ratios = []
            for _ in range(ROUNDS):
                before = plain
                seconds, size = recorded(step, count, options)
                plain = seconds_per_step(step, count, 0)
                ratios.append(2 * seconds / (before + plain))
            print(f"  {label:24} {statistics.median(ratios):5.2f}x {size / 1000:12,.1f} kB a step", flush=True)


if __name__ == "__main__":
    main()
