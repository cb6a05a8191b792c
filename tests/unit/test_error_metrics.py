import math

import pytest
import torch

from probe_lsp.numerics.error_metrics import ErrorMetrics, bits_lost, error_metrics, relative_error, significant_bits

NAN, INF = math.nan, math.inf


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_each_metric_of_a_small_example():
    found = error_metrics(torch.tensor([3.0, 4.5]), doubles(3, 4))

    cosine = 27 / (5 * math.hypot(3, 4.5))
    assert found == pytest.approx(ErrorMetrics(0.1, 0.125, 0.5, 2**20, cosine, 24 + math.log2(0.1), 0.125, 0, 0.5 / 7))


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (torch.float32, 24),
        (torch.float16, 11),
        (torch.bfloat16, 8),
        (torch.float8_e4m3fn, 4),
        (torch.float8_e5m2, 3),
        (torch.float8_e5m2fnuz, 3),
        (torch.complex64, 24),
    ],
)
def test_one_rounding_is_half_an_ulp_and_loses_no_bits(dtype, bits):
    exact = torch.randn(200_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    found = error_metrics(exact.to(dtype), exact)

    assert significant_bits(dtype) == bits
    assert found.ulps == pytest.approx(0.5, abs=0.01)
    assert found.bits_lost == 0
    assert relative_error(exact.to(dtype), exact) == pytest.approx(found.relative)


def test_equal_nonfinite_values_are_left_out():
    actual, reference = torch.tensor([NAN, -INF, 2.5]), doubles(NAN, -INF, 2)

    assert relative_error(actual, reference) == 0.25
    assert error_metrics(actual, reference).mse == 0.25


@pytest.mark.parametrize(("ours", "theirs"), [(NAN, 1), (1, NAN), (INF, -INF), (INF, NAN), (INF, 1e300)])
def test_any_other_nonfinite_value_is_an_infinite_error(ours, theirs):
    actual, reference = torch.tensor([ours, 1.0]), doubles(theirs, 1)

    assert error_metrics(actual, reference) == ErrorMetrics(INF, INF, INF, INF, 1.0, 24, INF, 1, INF)
    assert relative_error(actual, reference) == INF


@pytest.mark.parametrize("tensor", [torch.zeros(3), torch.zeros(0, 2), torch.tensor(NAN), torch.tensor([True])])
def test_a_tensor_agrees_with_itself(tensor):
    assert error_metrics(tensor, tensor) == ErrorMetrics()
    assert relative_error(tensor, tensor) == 0


def test_against_zeros():
    found = error_metrics(torch.ones(2), torch.zeros(2))

    assert (found.relative, found.largest_absolute, found.cosine) == (INF, 1, 0)
    assert relative_error(torch.zeros(2), torch.ones(2)) == 1


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float64, 1e308), (torch.float64, 1e-300), (torch.float32, 1e30), (torch.float32, 1e-30)]
)
def test_squares_may_leave_the_range(dtype, scale):
    reference = torch.full((100,), scale, dtype=dtype)

    assert relative_error(reference / 2, reference) == pytest.approx(0.5)
    assert error_metrics(reference / 2, reference).cosine == pytest.approx(1)


def test_integers_are_compared_exactly():
    assert error_metrics(torch.tensor([2**62 + 1]), torch.tensor([2**62])).ulps == 1
    assert error_metrics(torch.tensor([0], dtype=torch.uint8), torch.tensor([255], dtype=torch.uint8)).ulps == 255


def test_a_complex_error_is_a_distance():
    found = error_metrics(torch.tensor([1j]), torch.tensor([1 + 0j]))

    assert (found.relative, found.cosine) == pytest.approx((math.sqrt(2), 0))


def test_layout_does_not_matter_and_shape_does():
    matrix = torch.arange(6.0).view(2, 3)

    assert relative_error(matrix.t().contiguous().t(), matrix.to_sparse()) == 0
    with pytest.raises(ValueError, match=r"shape is \[3, 2\]"):
        relative_error(matrix.t(), matrix)


def test_no_more_bits_are_lost_than_there_are():
    assert [bits_lost(each, torch.bfloat16) for each in (0, 2**-8, 2**-3, 7, INF)] == [0, 0, 5, 8, 8]
