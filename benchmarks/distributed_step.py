"""What probe adds to a step of a two-rank gloo job, in CPU time of the training thread."""

import contextlib
import io
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import probe_lsp

RANKS, ROUNDS, STEPS = 2, 4, 12


def build(style):
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    model = nn.Sequential(*blocks)
    if style == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def seconds_a_step(style):
    model = build(style)
    optimizer = torch.optim.AdamW(model.parameters())
    times = []
    for _ in range(STEPS):
        began = time.thread_time()
        optimizer.zero_grad()
        model(torch.randn(8, 64, 128)).square().mean().backward()
        optimizer.step()
        times.append(time.thread_time() - began)
    return statistics.median(times)


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for style in ("DDP", "FSDP2"):
        plain, watched = [], []
        for _ in range(ROUNDS):
            plain.append(seconds_a_step(style))
            with contextlib.redirect_stderr(io.StringIO()), probe_lsp.watch(folder, deep="never"):
                watched.append(seconds_a_step(style))
        if rank == 0:
            base = statistics.median(plain)
            print(f"{style}: {base * 1000:.1f} ms plain, {statistics.median(watched) / base:.3f} times that watched")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (folder,), RANKS)
