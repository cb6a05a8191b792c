"""`probe check RUN`: each of a run's distinct calls against a float64 reference."""

import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from probe_lsp.analysis.drawing import draw_like
from probe_lsp.analysis.phrases import library_place, plural
from probe_lsp.analysis.recorded_calls import RecordedCall, distinct_calls
from probe_lsp.analysis.run import Run
from probe_lsp.analysis.text import printable
from probe_lsp.checking.bench import confirmed
from probe_lsp.checking.judge import Limits, Verdict, judge
from probe_lsp.checking.kernels import Progress, check_numbers, usable_device
from probe_lsp.checking.recorded import Program, Unrunnable, halved, typed
from probe_lsp.errors import TraceError
from probe_lsp.numerics.flat import is_inexact
from probe_lsp.trace import msprobe_layout, pure_functions
from probe_lsp.trace.calls import Call, Input, Made, Recipe
from probe_lsp.trace.records import Location
from probe_lsp.trace.tensor_files import saved_recipe

MOST_CALLS = 8192


class _Job(NamedTuple):
    calls: Sequence[Call]
    inputs: Sequence[Input]
    place: str
    # Where its data is from, in words.
    source: str
    judge: Callable[[_Job], Verdict]

    @property
    def name(self) -> str:
        return ", ".join(call.function.removeprefix("torch.ops.") for call in self.calls)


@dataclass
class RunReport:
    failures: list[tuple[_Job, Verdict]] = field(default_factory=list)
    passed: int = 0
    with_gradients: int = 0
    from_saved_tensors: int = 0
    made_smaller: int = 0
    # By reason, the functions' names.
    passed_over: dict[str, Counter[str]] = field(default_factory=dict)
    unrecorded: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    # Those that the run used, and that are not here.
    missing_devices: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for job, verdict in self.failures:
            yield f"{job.place}  {job.name}: {verdict.what}"
            yield from (f"  {each}" for each in verdict.details)
            yield f"  on {', '.join(f'{each.dtype}{list(each.shape)}' for each in job.inputs)}, {job.source}"
            yield ""
        checked = plural(self.passed + len(self.failures), "distinct call")
        outcome = f"{len(self.failures):,} of {checked} differ from" if self.failures else f"all {checked} agree with"
        yield f"{outcome} float64 on the CPU, run on {' and '.join(sorted(self.devices))}"
        yield f"  {self.with_gradients:,} with gradients, {self.from_saved_tensors:,} from saved tensors"
        if self.made_smaller:
            yield f"  {self.made_smaller:,} on smaller tensors than the run's"
        for device in sorted(self.missing_devices):
            yield f"  the run used {device}, which is not here, so its kernels for that device were not checked"
        for reason, names in self.passed_over.items():
            yield f"  {names.total():,} passed over ({', '.join(list(names)[:4])}): {reason}"
        if self.unrecorded:
            listed = ", ".join(sorted(self.unrecorded)[:12])
            yield f"  not recorded, as they are not among torch's pure functions: {listed}"


def check_run(
    run: Run, device: str | None, mse: float | None, rae: float | None, seed: int, progress: Progress
) -> RunReport:
    """By default each call runs on the kind of device that it ran on. Raises TraceError if none can be checked."""
    check_numbers(mse, rae, seed)
    return _RunCheck(run, device, Limits(mse, rae), seed).report(progress)


class _RunCheck:
    def __init__(self, run: Run, device: str | None, limits: Limits, seed: int) -> None:
        self._run, self._limits, self._seed = run, limits, seed
        self._device = usable_device(device) if device else None
        self._report = RunReport()

    def report(self, progress: Progress) -> RunReport:
        report = self._report
        jobs = [*self._saved_jobs(), *self._drawn_jobs()]
        if len(jobs) > MOST_CALLS:
            raise TraceError(
                f"{self._run.path} has {len(jobs):,} distinct calls, and at most {MOST_CALLS:,} are checked"
            )
        for done, job in enumerate(jobs):
            progress(printable(job.name), done / len(jobs), done)
            try:
                with warnings.catch_warnings(action="ignore"):
                    verdict = job.judge(job)
            except Unrunnable as reason:
                verdict = Verdict("invalid", str(reason))
            if verdict.is_failure:
                report.failures.append((job, verdict))
            elif verdict.outcome == "passed":
                report.passed += 1
                report.with_gradients += verdict.has_gradients
            else:
                report.passed_over.setdefault(verdict.what, Counter())[job.name.rpartition(".")[2]] += 1
        if not report.passed and not report.failures:
            why = next(iter(report.passed_over), "only deep steps record them, so run again without --deep never")
            if any(map(msprobe_layout.is_process, self._run.tails)):
                why = "a dump of msprobe's lacks their exact form, so run the program under `probe run`"
            raise TraceError(f"{self._run.path} has no call that can be checked: {why}")
        return report

    def _saved_jobs(self) -> Iterator[_Job]:
        for finding in self._run.report().findings:
            try:
                saved = saved_recipe(self._run.path, finding)
            except TraceError as error:
                self._report.passed_over.setdefault(str(error), Counter())[f"finding {finding.id}"] += 1
                continue
            if saved and saved[0].calls and not pure_functions.is_optimizer(saved[0].calls[0].function):
                place = self._place(finding.location, finding.library, finding.module or "")
                source = f"as saved with finding {finding.id}"
                yield _Job(saved[0].calls, saved[0].inputs, place, source, functools.partial(self._on_saved, *saved))

    def _drawn_jobs(self) -> Iterator[_Job]:
        """Calls that differ only in their place are one, unless their values differ by an order of magnitude."""
        seen = set()
        for process in self._run.tails:
            calls, unrecorded = distinct_calls(process)
            self._report.unrecorded |= unrecorded
            for each in calls:
                call, inputs = each.signature.call, each.signature.inputs
                key = (call, inputs, tuple(f"{one.stats.peak:.0e}".partition("e")[2] for one in each.operands))
                # A call without floats has no rounding to check.
                if key not in seen and any("float" in one.dtype or "complex" in one.dtype for one in inputs):
                    seen.add(key)
                    place = self._place(each.site.user, each.site.library, each.module) if each.site else each.module
                    source = "drawn to match the run's statistics"
                    yield _Job([call], inputs, place, source, functools.partial(self._on_drawn, each))

    def _on_saved(self, recipe: Recipe, path: Path, job: _Job) -> Verdict:
        program = Program(job.calls, Made(len(job.calls) - 1))
        if not program.fits(job.inputs):
            raise Unrunnable("it is too large")
        saved = load_file(path)
        data = [typed(saved[each.key or ""], each) for each in job.inputs]
        verdict = judge(program.trial(job.inputs, data, self._device_for(job), self._seed), self._limits)
        self._report.from_saved_tensors += verdict.outcome != "invalid"
        return verdict

    def _on_drawn(self, recorded: RecordedCall, job: _Job) -> Verdict:
        program, inputs = Program(job.calls, Made(0)), job.inputs
        # A size that is also an argument, such as a normalised shape, must stay.
        kept = {value for value in job.calls[0].values() if type(value) is int}
        while not program.fits(inputs):
            inputs = halved(inputs, kept)

        def attempt(redraw: int) -> Verdict:
            seed = self._seed + redraw
            data = _drawn(recorded, inputs, np.random.default_rng(seed))
            return judge(program.trial(inputs, data, self._device_for(job), seed), self._limits)

        verdict = confirmed(attempt)
        self._report.made_smaller += inputs is not job.inputs and verdict.outcome != "invalid"
        return verdict

    def _device_for(self, job: _Job) -> torch.device:
        device = self._device or torch.device("cpu")
        for wanted in {each.device for each in job.inputs} - {"cpu"} if self._device is None else ():
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            if accelerator and accelerator.type == wanted:
                device = accelerator
            else:
                self._report.missing_devices.add(wanted)
        self._report.devices.add(device.type)
        return device

    def _place(self, user: Location | None, library: Location | None, module: str) -> str:
        directory = self._run.header.directory if self._run.header else ""
        parts = [f"{user.file.removeprefix(directory + os.sep)}:{user.line}:{user.column}"] if user else []
        parts += [f"in {library_place(library)}"] if library else []
        return ", ".join(filter(None, [*parts, module]))


def _drawn(recorded: RecordedCall, inputs: Sequence[Input], random: np.random.Generator) -> list[Tensor]:
    data: list[Tensor] = []
    pairs = [
        pair
        for was, now in zip(recorded.operands, inputs, strict=True)
        for pair in zip(was.shape, now.shape, strict=False)
    ]
    for operand, each in zip(recorded.operands, inputs, strict=True):
        values = torch.from_numpy(draw_like(operand, each.shape, random, shuffle=True))
        # An index must stay within the nearest dimension that it may have been one into.
        ends = [(was, now) for was, now in pairs if was > operand.stats.max and now < was]
        if ends and "int" in each.dtype:
            values = values.clamp_max(min(now for _, now in ends) - 1)
        # The one negative target that a loss takes is the one that it ignores.
        if "int" in each.dtype and recorded.signature.op in ("cross_entropy", "nll_loss"):
            values = values.where(values >= 0, values.min())
        # Any integers after the indices are the bags' offsets, which rise from 0.
        if "int" in each.dtype and recorded.signature.op == "embedding_bag" and not all(map(is_inexact, data)):
            values = values.sort().values
        data.append(typed(values, each))
    return data
