"""Checks on real training: finding a planted fault on each device, and attaching."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

lazy import psutil

from probe_lsp.doctor.verdict import Verdict, last_line
from probe_lsp.options import ENVIRONMENT_VARIABLE
lazy from probe_lsp.daemon.waking import WAY_OUT, has_dormant_hook

PIP = f"{shlex.quote(sys.executable)} -m pip install"
LONGEST_SECONDS = 300
_PATIENT = "patient.py"
_ORIGIN = ("nonfinite-forward", "log", True)
_REINSTALL = "install probe again, with a torch that it accepts; if that does not help, report this output as a bug"


def check_training() -> Iterator[Verdict]:
    with tempfile.TemporaryDirectory(prefix="probe-doctor-") as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name(_PATIENT), folder)
        # The search for settings ends here.
        (folder / "pyproject.toml").write_text("[tool.probe]\n")
        on_cpu = pool.submit(_find_planted_fault, folder, "cpu")
        with (
            (folder / "errors").open("w") as errors,
            subprocess.Popen(
                [sys.executable, _PATIENT, "wait", "cpu"],
                cwd=folder,
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as patient,
        ):
            assert patient.stdout
            about = next((json.loads(line) for line in patient.stdout if line.startswith(b'{"torch"')), None)
            if about is None:
                cause = last_line(Path(errors.name).read_text(errors="replace"))
                yield Verdict("broken", "torch", cause, f"{PIP} --upgrade torch")
                return
            attach = _attach(folder, patient.pid)
        accelerator = about["accelerator"]
        yield Verdict("ok", "torch", f"{about['torch']}, with {accelerator or 'no accelerator'}")
        yield on_cpu.result()
        if accelerator:
            yield _find_planted_fault(folder, accelerator)
        yield _statistics(accelerator, about["kernel_fault"])
        yield attach


def _find_planted_fault(folder: Path, device: str) -> Verdict:
    subject = f"run on {device}"
    run = _probe(folder, "run", "--dir", device, _PATIENT, "fail", device)
    report = run if run.returncode else _probe(folder, "report", "--format", "json", device)
    if report.returncode:
        return Verdict("broken", subject, last_line(report.stderr), _REINSTALL)
    found = [(each["rule"], each["op"], each["exact"]) for each in json.loads(report.stdout)["findings"]]
    if _ORIGIN in found:
        return Verdict("ok", subject, "a planted NaN was traced to its expression")
    said = next((line for line in run.stderr.splitlines() if line.startswith("probe: ")), "")
    return Verdict("broken", subject, f"a planted NaN was missed: {last_line(said)}", _REINSTALL)


def _statistics(accelerator: str | None, kernel_fault: str | None) -> Verdict:
    if kernel_fault:
        mend = f"{PIP} triton, and have a C compiler and Python's headers"
        return Verdict("limited", "statistics", f"slower on the GPU without Triton: {kernel_fault}", mend)
    if accelerator == "cuda":
        return Verdict("ok", "statistics", "by the Triton kernel")
    if accelerator or importlib.util.find_spec("numba"):
        return Verdict("ok", "statistics", "by torch" + ", and by Numba under --deep always" * (not accelerator))
    return Verdict("ok", "statistics", "by torch; with Numba installed, --deep always would be faster")


def _attach(folder: Path, pid: int) -> Verdict:
    route = "through the start-up hook" if has_dormant_hook(psutil.Process(pid)) else "by sys.remote_exec"
    result = _probe(folder, "attach", "--wait", "30", str(pid))
    if result.stdout.startswith("attached"):
        return Verdict("ok", "attach", route)
    cause = last_line(result.stderr or result.stdout).removeprefix(f"cannot attach to {pid}: ")
    mend = "run `probe hook on`; processes that start after that can be attached"
    if WAY_OUT in cause:
        return Verdict("limited", "attach", cause.removesuffix(f"; {WAY_OUT}"), mend)
    return Verdict("limited", "attach", cause, "`probe run` does without attaching")


def _probe(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "probe_lsp", *arguments],
        cwd=folder,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=LONGEST_SECONDS,
    )


def _environment() -> dict[str, str]:
    """Inside a job, the patient must not take itself for one of its ranks."""
    unwanted = (ENVIRONMENT_VARIABLE, "RANK", "WORLD_SIZE")
    return {name: value for name, value in os.environ.items() if name not in unwanted}
