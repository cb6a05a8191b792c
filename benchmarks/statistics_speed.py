"""How fast probe reads tensors for their statistics, beside the device's copy rate and plain torch calls.

python benchmarks/statistics_speed.py [cpu|cuda]
"""

import statistics
import sys
import time

import torch
from workloads import wait_for_device

from probe_lsp.numerics.norms import Norms
from probe_lsp.numerics.on_cpu import load_kernel
from probe_lsp.numerics.statistics import StatsBatch


def all_statistics(tensors, cpu_kernel=None):
    batch = StatsBatch(sys.maxsize, cpu_kernel)
    for tensor in tensors:
        batch.add(tensor)
    return batch.read()


def four_by_torch(tensors):
    return torch.stack([torch.stack([x.min(), x.max(), x.mean(), x.norm()]) for x in tensors]).tolist()


def copies(tensors):
    for tensor in tensors:
        tensor.clone()
    wait_for_device()


def gigabytes_per_second(route, tensors):
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        route(tensors)
        seconds.append(time.perf_counter() - start)
    return sum(tensor.nbytes for tensor in tensors) / statistics.median(seconds) / 1e9


def main(device="cpu"):
    routes = {
        "8 statistics": all_statistics,
        "norms": lambda tensors: Norms(tensors).read(),
        "4 by torch calls": four_by_torch,
        "copy (bytes read)": copies,
    }
    if device == "cpu" and load_kernel():
        routes["8 by Numba"] = lambda tensors: all_statistics(tensors, load_kernel())
    large = 1 << (26 if device == "cuda" else 21)
    print(f"{'GB/s':30}" + "".join(f"{name:>20}" for name in routes))
    for dtype in (torch.float32, torch.bfloat16):
        for count, size in ((32, large), (256, large >> 7)):
            tensors = [torch.randn(size, device=device).to(dtype) for _ in range(count)]
            rates = (gigabytes_per_second(route, tensors) for route in routes.values())
            print(f"{f'{count} x {size:,} {str(dtype)[6:]}':30}" + "".join(f"{rate:20.1f}" for rate in rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
