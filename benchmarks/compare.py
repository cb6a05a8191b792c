"""How long `probe compare` and `msprobe compare` take for the same steps, start-up included.

    python benchmarks/compare.py [--steps N] [--rounds N]

A small Llama is trained in float32 and under bfloat16 autocast, so that every call has to be judged and nothing ends
the comparison early. Each tool compares what it recorded itself, and probe compares msprobe's dumps too. msprobe takes
one step a command. The exit status is 1 if probe is less than ten times faster.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peer import precision_debugger

LEAST_RATIO = 10
DTYPES = ("float32", "bfloat16")
TASK = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}


def train(folder, steps, debugger=None):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for tokens in torch.randint(256, (steps, 4, 32)):
        if debugger:
            debugger.start(model=model)
        with torch.autocast("cpu", torch.bfloat16, enabled=folder.name == "bfloat16"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        if debugger:
            debugger.stop()
            debugger.step()
        optimizer.step()
        optimizer.zero_grad()


def record(tool, folder, steps):
    if tool == "probe":
        import probe_lsp

        for dtype in DTYPES:
            with probe_lsp.watch(folder / dtype):
                train(folder / dtype, steps)
        return
    config = folder.with_suffix(".json")
    config.write_text(json.dumps({"task": "statistics", "dump_path": str(folder), "level": "mix", "statistics": TASK}))
    train(folder, steps, precision_debugger(config_path=str(config)))


def timed(*command):
    start = time.perf_counter()
    done = subprocess.run([str(each) for each in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[1:]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - start, done.stdout


def msprobe_seconds(folder, step):
    golden, target = (next(folder.glob(f"msprobe/{dtype}/step{step}/*/dump.json")) for dtype in DTYPES)
    output = Path(tempfile.mkdtemp(dir=folder))
    command = Path(sys.executable).with_name("msprobe")
    seconds, printed = timed(command, "compare", "-tp", target, "-gp", golden, "-o", output)
    if not any(output.iterdir()):
        sys.exit(f"msprobe wrote no result:\n{printed[-2000:]}")
    return seconds


def probe_seconds(folder, tool, part, rounds):
    paths = [folder / tool / dtype / part for dtype in DTYPES]
    results = [timed(sys.executable, "-m", "probe_lsp", "compare", *paths) for _ in range(rounds)]
    return statistics.median(seconds for seconds, _ in results), results[0][1].splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=4, help="at most 16, which are deep by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return record(args.record[0], Path(args.record[1]), args.steps)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "msprobe").mkdir()
        # msprobe patches torch for good, and has one debugger a process.
        for tool, path in (("probe", "probe"), *(("msprobe", f"msprobe/{dtype}") for dtype in DTYPES)):
            timed(sys.executable, __file__, "--steps", args.steps, "--record", tool, folder / path)
        theirs = [msprobe_seconds(folder, step) for step in range(args.steps)]
        print(f"msprobe compare: {sum(theirs):.2f} s for {args.steps} steps, {statistics.median(theirs):.2f} s for one")
        ratios = []
        for label, tool, part, peer in (
            ("its own traces", "probe", "", sum(theirs)),
            ("msprobe's dumps", "msprobe", "", sum(theirs)),
            ("one step of them", "msprobe", "step0", statistics.median(theirs)),
        ):
            seconds, verdict = probe_seconds(folder, tool, part, args.rounds)
            ratios.append(peer / seconds)
            print(f"probe compare, {label}: {seconds:.2f} s, {ratios[-1]:.1f}x faster ({verdict})")
    return int(min(ratios) < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
