"""A perturbed step of the CPU transformer against a plain one, in each mode, and msprobe's in the same modes.

    pip install --no-deps --target /tmp/msprobe8 mindstudio-probe==8.3.3
    python benchmarks/perturbation.py [MODE ...] [--peer /tmp/msprobe8] [--steps N] [--cpu-time]

8.3.3 is the last msprobe with perturbation. It goes into a folder of its own, since it pins a NumPy that torch has
left behind; the `bench` extra brings what else it needs. Both tools perturb the forward pass, and msprobe is stopped
before the optimizer's step. Each perturbed step stands between two plain ones, so that the machine's drift cancels.
The exit status is 1 if probe misses a limit.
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
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy
import torch
import transformers.models.gpt2.modeling_gpt2  # noqa: F401 (once, before the processes fork)
from peer import precision_debugger
from torch.optim.optimizer import register_optimizer_step_pre_hook
from workloads import build

import probe_lsp
from probe_lsp.perturbation_plan import MODES

MOST_TIMES_THE_STEP = 4.0
MOST_OF_WHAT_THE_PEER_ADDS = 0.5
ONLY_IN_PROBE = ("shadow", "layout")


def seconds(step, clock):
    start = clock()
    step()
    return clock() - start


def ratio(plain_step, perturbed_step, count, clock):
    plain_step()
    perturbed_step()
    plain, ratios = [seconds(plain_step, clock)], []
    for _ in range(count):
        taken = seconds(perturbed_step, clock)
        plain.append(seconds(plain_step, clock))
        ratios.append(taken / statistics.mean(plain[-2:]))
    return statistics.median(ratios)


def under_probe(mode, count, clock, folder):
    """The plain steps are guarded ones here, which cost 1 or 2% more."""
    _, step = build("transformer")
    options = {"deep": "never", "perturb": mode, "perturb_steps": "1-/2"}
    with contextlib.redirect_stderr(io.StringIO()) as said, probe_lsp.watch(folder, **options):
        result = ratio(step, step, count, clock)
    if f"in {count + 1} steps ({mode})" not in said.getvalue() or "no findings" not in said.getvalue():
        sys.exit(f"probe did not perturb a healthy run quietly:\n{said.getvalue()}")
    return result


def under_msprobe(mode, count, clock, folder, peer):
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.path.insert(0, peer)
    numpy.unicode_ = numpy.str_
    # Without a process group it drops every result.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    task = {"scope": [], "list": [], "pert_mode": mode, "fuzz_device": "cpu" if mode == "to_cpu" else "npu"}
    config = Path(folder, "config.json")
    config.write_text(
        json.dumps({"task": "free_benchmark", "dump_path": folder, "level": "L1", "free_benchmark": task})
    )
    debugger = precision_debugger(config_path=str(config))
    _, plain_step = build("transformer")

    def step():
        debugger.start()
        with register_optimizer_step_pre_hook(lambda *_: debugger.stop()):
            plain_step()
        debugger.step()

    return ratio(plain_step, step, count, clock)


def in_new_process(function, *arguments):
    """msprobe patches torch for good, and takes one configuration in a process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modes", nargs="*", default=MODES, metavar="MODE", help=", ".join(MODES))
    parser.add_argument("--peer", metavar="FOLDER", help="where mindstudio-probe 8.3.3 is installed")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    within_limits = True
    for mode in args.modes:
        with tempfile.TemporaryDirectory() as folder:
            ours = in_new_process(under_probe, mode, args.steps, clock, folder)
            line = f"{mode:18} {ours:5.2f}x  (limit {MOST_TIMES_THE_STEP:g})"
            within_limits &= ours <= MOST_TIMES_THE_STEP
            if args.peer and mode not in ONLY_IN_PROBE:
                theirs = in_new_process(under_msprobe, mode, args.steps, clock, folder, args.peer)
                share = (ours - 1) / (theirs - 1)
                line += (
                    f"   msprobe {theirs:5.2f}x; probe adds {share:.2f} of that (limit {MOST_OF_WHAT_THE_PEER_ADDS})"
                )
                within_limits &= 0 <= share <= MOST_OF_WHAT_THE_PEER_ADDS
        print(line, flush=True)
    return int(not within_limits)


if __name__ == "__main__":
    sys.exit(main())
