import gc
import os
import subprocess
import sys

import pytest
import torch

pytest.register_assert_rewrite("scripting")

from scripting import Scripts  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """`start` adopts every optimizer in the process, so those of earlier tests are hidden from it."""
    gc.freeze()
    try:
        return (yield)
    finally:
        gc.unfreeze()
        if nextitem is None or nextitem.path != item.path:
            gc.collect()


@pytest.fixture
def scripts(tmp_path):
    return Scripts(tmp_path, "cpu")


@pytest.fixture(params=["cpu", "cuda" if torch.cuda.is_available() else "late"])
def anywhere(request, tmp_path, monkeypatch):
    """As `scripts`, on each kind of device. For want of a GPU, the CPU's numbers come only when they are waited for."""
    if request.param == "late":
        monkeypatch.setattr("probe_lsp.numerics.norms.Norms.is_ready", lambda _: False)
        monkeypatch.setattr("probe_lsp.capture.guard._are_finite_on_cpu", lambda _: False)
        return Scripts(tmp_path, "cpu")
    return Scripts(tmp_path, request.param)


@pytest.fixture
def shell(tmp_path):
    """Runs `probe ...` or `python ...` in a process of its own."""

    def run(program, *arguments, env=None, **keywords):
        start = [sys.executable, "-m", "probe_lsp"] if program == "probe" else [sys.executable]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        command = [*start, *map(str, arguments)]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300, **keywords
        )

    return run
