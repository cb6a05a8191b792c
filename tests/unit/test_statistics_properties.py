"""The statistics of any tensor, by each route on the CPU, against exact arithmetic on its float64 values."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_lsp.numerics.moments import combine, device_moments, to_stats
from probe_lsp.numerics.on_cpu import load_kernel
from probe_lsp.numerics.statistics import StatsBatch, measure

LAYOUTS = [lambda x: x, torch.t, lambda x: x[:, ::2], lambda x: x[1:], lambda x: x[:1].expand(3, -1)]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
    width = {torch.float16: 16, torch.float64: 64}.get(dtype, 32)
    numbers = st.floats(width=width, allow_nan=(is_wild := draw(st.booleans())), allow_infinity=is_wild)
    row = torch.tensor(draw(st.lists(numbers, min_size=1, max_size=12)), dtype=torch.float64)
    return draw(st.sampled_from(LAYOUTS))(row.to(dtype).repeat(draw(st.sampled_from([1, 2, 700])), 1))


def by_the_kernel(tensor):
    batch = StatsBatch(cpu_kernel=load_kernel())
    batch.add(tensor)
    return batch.read()[0]


def as_on_a_device(tensor):
    return to_stats(combine([chunk.tolist() for chunk in device_moments(tensor)]), tensor.numel())


@pytest.mark.parametrize("route", [measure, by_the_kernel, as_on_a_device])
@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(tensors().filter(torch.numel))
def test_counts_and_extremes_are_exact_and_mean_and_norm_close(route, tensor):
    stats, values = route(tensor), tensor.double().flatten().tolist()
    counts = [sum(map(math.isnan, values)), values.count(math.inf), values.count(-math.inf), values.count(0)]
    assert list(stats[4:]) == counts
    if not (finite := list(filter(math.isfinite, values))):
        assert all(map(math.isnan, stats[:4]))
        return
    assert (stats.min, stats.max) == (min(finite), max(finite))
    mean = sum(Fraction(each) * finite.count(each) for each in set(finite)) / len(finite)
    # A sum in float32 knows no finer step than its smallest number.
    step = 5e-324 if tensor.dtype is torch.float64 else 2.0**-149
    may_overflow = stats.peak * len(finite) == math.inf
    assert (may_overflow and math.isnan(stats.mean)) or stats.mean == pytest.approx(
        float(mean), abs=max(stats.peak * 1e-5, step)
    )
    assert stats.norm == pytest.approx(math.hypot(*finite), rel=1e-4, abs=step)
