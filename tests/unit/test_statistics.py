"""Every route to a tensor's statistics, against arithmetic in float64."""

import math
import os
import subprocess
import sys

import pytest
import torch

from probe_lsp.numerics.kernel_queue import KernelQueue, kernel_runs_on
from probe_lsp.numerics.moments import combine, device_moments, to_stats
from probe_lsp.numerics.norms import Norms
from probe_lsp.numerics.on_cpu import load_kernel
from probe_lsp.numerics.statistics import StatsBatch, measure
from probe_lsp.numerics.torch_internals import unobserved

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
INF, NAN = math.inf, math.nan


def reference(tensor):
    tensor = tensor.cpu()
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().flatten()
    finite = values[values.isfinite()]
    counts = [mask.sum().item() for mask in (values.isnan(), values == INF, values == -INF, values == 0)]
    if not len(finite):
        return [NAN] * 4 + counts
    peak = finite.abs().max().item() or 1.0
    return [
        finite.min().item(),
        finite.max().item(),
        finite.mean().item(),
        (finite / peak).norm().item() * peak,
        *counts,
    ]


def assert_right(stats, tensor):
    expected = reference(tensor)
    assert list(stats[4:]) == expected[4:]
    assert list(stats[:2]) == pytest.approx(expected[:2], rel=0, abs=0, nan_ok=True)
    scale = 0 if math.isnan(expected[0]) else max(abs(expected[0]), abs(expected[1]))
    assert stats.mean == pytest.approx(expected[2], abs=scale * 1e-5, nan_ok=True)
    assert stats.norm == pytest.approx(expected[3], rel=1e-4, abs=0, nan_ok=True)


def sample(size, dtype=torch.float32, device="cpu", special=()):
    values = torch.randn(size, generator=torch.Generator().manual_seed(size), dtype=torch.float64) * 5
    values[::7] = 0.0
    values[3::11] = -0.0
    for number, value in enumerate(special):
        values[(number * 5077 + 1) % size] = value
    return values.to(dtype).to(device)


FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2, torch.float8_e4m3fn]


@devices
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 5, 4096, 70_001, 2_200_003])
@pytest.mark.parametrize("special", [(), (NAN,), (INF, -INF, -INF, NAN)])
def test_floating_dtypes(device, dtype, size, special):
    tensor = sample(size, dtype, device, special)
    assert_right(measure(tensor), tensor)


@devices
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_dtypes(device, dtype):
    limit = 2 if dtype is torch.bool else min(torch.iinfo(dtype).max, 2**40)
    tensor = torch.randint(limit, (9001,), generator=torch.Generator().manual_seed(0)).to(device, dtype)
    assert_right(measure(tensor), tensor)


@devices
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float16, 2e3),
        (torch.float32, 1e36),
        (torch.float32, 1e-30),
        (torch.bfloat16, 1e36),
        (torch.float64, 1e300),
    ],
)
def test_the_norm_neither_overflows_nor_vanishes(device, dtype, scale):
    tensor = (sample(50_000, torch.float64) * scale).to(device, dtype)
    assert_right(measure(tensor), tensor)
    assert math.isfinite(Norms([tensor]).read()[0])


LAYOUTS = {
    "transposed": lambda x: x.t(),
    "sliced": lambda x: x[3:, 1::2],
    "misaligned": lambda x: x.flatten()[1:],
    "expanded": lambda x: x[:1].expand(7, 4, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 5, 2),
    "channels last": lambda x: x.view(4, 8, 8, -1).contiguous(memory_format=torch.channels_last),
    "scalar": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
    "empty and strided": lambda x: x[:0, ::2],
    "all NaN": lambda x: x * NAN,
    "all zero": lambda x: torch.zeros_like(x),
    "complex": lambda x: torch.complex(x, x.flip(0)),
    "conjugate": lambda x: torch.complex(x, x.flip(0)).conj(),
    "negative view": lambda x: torch.complex(x, x.flip(0)).conj().imag,
    "with a gradient": lambda x: x.requires_grad_() * 2,
}


@devices
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    tensor = LAYOUTS[layout](sample(128 * 96, device=device, special=(INF, NAN)).view(128, 96))
    assert_right(measure(tensor), tensor)


@devices
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_sparse_tensors_count_their_implicit_zeros(device, convert):
    dense = sample(600, device=device, special=(NAN,)).abs().view(20, 30)
    assert_right(measure(getattr(dense, convert)()), dense)


def test_repeated_sparse_entries_are_summed_and_left_as_they_are():
    tensor = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, -4.0], (5,), check_invariants=True)
    assert_right(measure(tensor), tensor.to_dense())
    assert not tensor.is_coalesced()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    parts = [sample(12).view(4, 3), sample(6, special=(NAN,)).view(2, 3)]
    assert_right(measure(torch.nested.nested_tensor(parts, layout=layout)), torch.cat(parts))


def test_tensors_without_data_are_unmeasured_and_no_fault():
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    for tensor in (torch.empty(3, device="meta"), freed, torch.nn.UninitializedParameter()):
        assert math.isnan(measure(tensor).nan)
        assert Norms([tensor]).read() == [0.0]


def test_a_dtensor_is_measured_by_its_local_shard(tmp_path, monkeypatch):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        local = sample(64, special=(NAN,))
        sharded = distribute_tensor(local, init_device_mesh("cpu", (1,)), [Shard(0)])
        assert_right(measure(sharded), local)
        assert math.isnan(Norms([sharded]).read()[0])
    finally:
        torch.distributed.destroy_process_group()


@devices
def test_norms_are_finite_exactly_when_the_tensor_is(device):
    tensors = [sample(999, dtype, device, special) for special in ((), (INF,), (NAN,)) for dtype in FLOATS[:4]]
    norms = Norms([None, torch.tensor(-2.5, device=device), *tensors]).read()
    assert norms[:2] == [0.0, -2.5]
    assert norms[2:6] == pytest.approx([reference(each)[3] for each in tensors[:4]], rel=1e-2)
    assert norms[6:10] == [INF] * 4
    assert all(map(math.isnan, norms[10:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2, 13, 8193, 1_300_000])
@pytest.mark.parametrize("scale", [1, 0, 1e-30, 1e30])
@pytest.mark.parametrize("special", [(), (NAN,), (-INF,)])
def test_the_cpu_kernel(dtype, size, scale, special):
    tensor = sample(size, dtype, special=special) * scale
    assert load_kernel()
    batch = StatsBatch(cpu_kernel=load_kernel())
    batch.add(tensor)
    assert_right(batch.read()[0], tensor)


@pytest.mark.parametrize("special", [(), (NAN, INF, -INF)])
def test_the_route_for_other_devices(special):
    tensor = sample(5_000_000, torch.bfloat16, special=special)
    assert_right(to_stats(combine([chunk.tolist() for chunk in device_moments(tensor)]), tensor.numel()), tensor)


def check_the_kernel(device):
    tensors = [
        sample(size, dtype, device, special)
        for size in (3, 4096, 40_000)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
        for special in ((), (NAN, INF, -INF))
    ]
    tensors += [tensors[-6][1:], tensors[-6] * 1e36, tensors[-6] * 1e-30, tensors[-6] * 0, tensors[0][:0]]
    queue = KernelQueue(torch.device(device))
    with unobserved():
        for number, tensor in enumerate(tensors):
            queue.add(tensor)
            if number == 4:
                queue.launch()
        rows = queue.read().tolist()
    for moments, tensor in zip(rows, tensors, strict=True):
        assert_right(to_stats(moments, tensor.numel()), tensor)


def test_the_kernel_in_tritons_interpreter():
    pytest.importorskip("triton")
    result = subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@needs_cuda
def test_the_kernel_on_cuda():
    assert kernel_runs_on(torch.device("cuda", 0))
    check_the_kernel("cuda:0")


@needs_cuda
def test_adding_to_a_batch_never_waits_for_the_device():
    tensors = [sample(3000, dtype, "cuda") for dtype in (*FLOATS, torch.int64)] * 200
    measure(tensors[0])
    batch = StatsBatch(most_waiting_bytes=100_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = [batch.add(tensor) for tensor in tensors]
        batch.send()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for row in rows[:7] + rows[-7:]:
        assert_right(batch.read()[row], tensors[row])


if __name__ == "__main__":
    check_the_kernel("cpu")
