"""Writing a finding's standalone script and its tensors. It needs no torch, so any front end may call it."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save

from probe_lsp.analysis.drawing import draw_like
from probe_lsp.analysis.recorded_calls import RecordedCall, faulty_call
from probe_lsp.analysis.repro_offer import RULES_ABOUT_CALLS
from probe_lsp.analysis.repro_script import script_for
from probe_lsp.analysis.run import Run
from probe_lsp.analysis.text import Printer
from probe_lsp.errors import OptionError, ProbeError
from probe_lsp.trace.calls import Given, Input, Made, Recipe
from probe_lsp.trace.limits import extent_of
from probe_lsp.trace.records import Finding
from probe_lsp.trace.tensor_files import saved_recipe

MOST_DRAWN_ELEMENTS = 1 << 23
_HOW_IT_WAS_DRAWN = "The run kept only statistics of these inputs, so their values were drawn to match."
_HOW_IT_WAS_TURNED_BACK = "The weight and state are from after the step, with the nearest finite values put back."


class NoRepro(ProbeError):
    """The run does not hold what a script would need."""


def finding_by_id(run: Run, prefix: str) -> Finding:
    """Also among those that the project silences."""
    # The rank that the report shows is the one that has the tensors.
    findings = {each.id: each for tail in run.tails.values() for each in tail.summary.findings.values()}
    findings |= {each.id: each for each in run.report().findings}
    matches = [prefix] if prefix in findings else [each for each in findings if prefix and each.startswith(prefix)]
    if len(matches) == 1:
        return findings[matches[0]]
    listed = ", ".join(f"{each} ({findings[each].rule})" for each in list(matches or findings)[:10])
    if matches:
        raise OptionError(f"{prefix!r} begins the id of more than one finding: {listed}")
    raise OptionError(f"{run.path} has no finding {prefix!r}: it has {listed or 'none at all'}")


def write_repro(run: Run, finding: Finding, destination: Path = Path()) -> Path:
    """Return the script's path; its tensors lie beside it. No file is ever overwritten.

    `destination` is the script's own path, or a directory to make up a free name in. Raises ProbeError or OSError.
    """
    recipe, tensors, caveat = _ingredients(run, finding)
    printer = Printer(run.header.directory if run.header else "", colour=False, show_ranks=False)
    about = [line for line in printer.finding(finding).split("\n") if f"probe repro {finding.id}" not in line]
    about += [caveat] if caveat else []
    source = script_for(recipe, about, knows_results=caveat is not _HOW_IT_WAS_DRAWN).encode()
    script = _free_name(destination, finding) if destination.is_dir() else destination
    if script.suffix != ".py":
        raise OptionError(f"{script} is neither a directory nor a name that ends in .py")
    if taken := _taken(script):
        raise OptionError(f"{taken} exists, and probe overwrites nothing: move it, or choose another name")
    _create(script.with_suffix(".safetensors"), tensors, mode=0o600)
    try:
        _create(script, source, mode=0o666)
    except OSError:
        script.with_suffix(".safetensors").unlink()
        raise
    return script


def _ingredients(run: Run, finding: Finding) -> tuple[Recipe, bytes, str | None]:
    if saved := saved_recipe(run.path, finding):
        recipe, path = saved
        is_step = any(call.function.startswith("torch.optim.") for call in recipe.calls)
        return recipe, path.read_bytes(), _HOW_IT_WAS_TURNED_BACK if is_step else None
    if not finding.rule.startswith(RULES_ABOUT_CALLS):
        raise NoRepro(f"a {finding.rule} finding is about how training goes, which no single call can show")
    if not finding.exact:
        raise NoRepro(f"finding {finding.id} is not narrowed down to one call: run again with --deep always")
    processes = (process for process, tail in run.tails.items() if finding.id in tail.summary.findings)
    if finding.rule.startswith("nonfinite"):
        for call in filter(None, (faulty_call(process, finding) for process in processes)):
            return *_drawn(call, finding), _HOW_IT_WAS_DRAWN
    raise NoRepro(
        f"the call behind finding {finding.id} was not saved: it is not one of torch's own operators, "
        "its inputs were too large, or an older probe made the trace"
    )


def _drawn(call: RecordedCall, finding: Finding) -> tuple[Recipe, bytes]:
    is_backward = finding.phase == "backward"
    operands = [*call.operands, *[call.gradient] * is_backward]
    shapes = [each.shape for each in operands]
    if sum(map(extent_of, shapes)) > MOST_DRAWN_ELEMENTS:
        raise NoRepro(f"the inputs of finding {finding.id} were not saved, and are too large to draw")
    described = [*call.signature.inputs, *[Input(call.gradient.dtype, ())] * is_backward]
    inputs = tuple(
        replace(each, shape=shape, strides=None, key=f"call.{number}", exact_key=None)
        for number, (each, shape) in enumerate(zip(described, shapes, strict=True))
    )
    random = np.random.default_rng(0)
    drawn = {f"call.{n}": draw_like(each, each.shape, random, shuffle=False) for n, each in enumerate(operands)}
    watched = Given(0) if call.signature.op == "__setitem__" else Made(0)
    gradients = ((watched, Given(len(inputs) - 1)),) * is_backward
    return Recipe("nonfinite", inputs, (call.signature.call,), watched, gradients), save(drawn)


def _free_name(folder: Path, finding: Finding) -> Path:
    stem = "repro_" + re.sub(r"[^0-9A-Za-z]", "", finding.id)[:16]
    names = (folder / (f"{stem}_{number}.py" if number > 1 else f"{stem}.py") for number in itertools.count(1))
    return next(name for name in names if not _taken(name))


def _taken(script: Path) -> Path | None:
    return next(filter(os.path.lexists, (script, script.with_suffix(".safetensors"))), None)


def _create(path: Path, content: bytes, mode: int) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
