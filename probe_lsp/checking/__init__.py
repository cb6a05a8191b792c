"""Checking a kernel, or a run's operators, against a reference."""

from probe_lsp.checking.kernel_report import KernelReport
from probe_lsp.checking.kernels import KernelMismatch, check_kernel

__all__ = ["KernelMismatch", "KernelReport", "check_kernel"]
