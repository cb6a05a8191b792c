"""CPU time of loops of small calls without a gradient under probe, against the plain loop.

    python benchmarks/rollouts.py

probe sees every torch call that is made outside a module, so the smaller those are, the more it shows. A function mode
that does nothing gives the least that any such tool can cost. The exit status is 1 if probe misses a limit.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import probe_lsp

ROUNDS = 5


class Idle(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def network(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


def rollout():
    """A policy acts on one observation at a time."""
    policy, state, scores = network(3, 64, 3), torch.ones(1, 3), torch.zeros(1000)

    def run():
        for turn in range(len(scores)):
            choices = torch.distributions.Normal(policy(state), 0.1)
            scores[turn] = choices.log_prob(choices.sample()).sum()

    return run


def sampling():
    """A diffusion model's reverse process."""
    model, betas = network(16, 256, 16), torch.linspace(1e-4, 0.02, 500)
    kept = torch.cumprod(1 - betas, 0)

    def run():
        x = torch.randn(128, 16)
        for t in reversed(range(len(betas))):
            mean = (x - betas[t] / (1 - kept[t]).sqrt() * model(x)) / (1 - betas[t]).sqrt()
            x = mean + betas[t].sqrt() * torch.randn_like(x)

    return run


def generation():
    """Sampling from a GPT-2 of 4 layers."""
    config = transformers.GPT2Config(vocab_size=8192, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.ones(1, 8, dtype=torch.long)
    return lambda: model.generate(prompt, do_sample=True, min_new_tokens=100, max_new_tokens=100, pad_token_id=0)


def seconds(run):
    started = time.process_time()
    with torch.no_grad():
        run()
    return time.process_time() - started


def main():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    missed = False
    print(f"{'':12}{'plain':>8}{'idle mode':>11}{'probe':>8}{'limit':>8}")
    for build, limit in ((rollout, 4.0), (sampling, 2.0), (generation, 1.4)):
        run, rounds = build(), []
        seconds(run)
        for _ in range(ROUNDS):
            plain = seconds(run)
            with Idle():
                idle = seconds(run)
            quiet = contextlib.redirect_stderr(io.StringIO())
            with tempfile.TemporaryDirectory() as folder, quiet, probe_lsp.watch(folder, deep="never"):
                rounds.append((plain, idle / plain, seconds(run) / plain))
        plain, idle, watched = map(statistics.median, zip(*rounds, strict=True))
        print(f"{build.__name__:12}{plain:7.2f}s{idle:11.2f}{watched:8.2f}{limit:8.1f}", flush=True)
        missed |= watched > limit
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
