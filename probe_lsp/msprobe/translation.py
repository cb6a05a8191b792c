"""From msprobe's tasks and keys to probe's options."""

import difflib
import glob
import re
from dataclasses import dataclass, field
from typing import Any

from probe_lsp.msprobe.config import Section

TASKS = (
    "statistics",
    "tensor",
    "structure",
    "overflow_check",
    "free_benchmark",
    "grad_probe",
    "acc_check",
    "run_ut",
    "diff_check",
    "nan_check",
)
_LEVELS = {"L1": ["operators"], "L0": ["modules"], "mix": [], "debug": [], "L2": []}
_DATA_MODES = {"forward": "forward", "backward": "backward", "input": "inputs", "output": "outputs"}
_PERTURBATIONS = ("improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu")
_CHECKS_ALL = "`probe check` tests every distinct call"
_WITHOUT_EFFECT = {
    "load": "saved inputs are not fed back into modules; probe_lsp.load reads them",
    "slice": "whole tensors are recorded",
    "request_id": "requests in a batch are not told apart",
    "overflow_nums": "every cause is reported once, with its tensors, and the run goes on",
    "bounds": "no histograms are made; the task `tensor` stores gradients whole",
    "if_preheat": "limits follow from each dtype, and need no warming up",
    "white_list": _CHECKS_ALL,
    "black_list": _CHECKS_ALL,
    "error_data_path": "`probe check` prints the calls that fail, and writes no data",
}
_KEYS = """task dump_path level rank step scope list data_mode summary_mode tensor_list bench_path diff_nums pert_mode
    handler_type fuzz_stage fuzz_device param_list grad_level"""
# What stands around an operator's own name in a full one.
_AROUND_AN_OPERATOR = re.compile(r"^(Functional|Torch|Tensor|Distributed|Aten|VF)\.|\..*")


@dataclass
class Translation:
    task: str
    dump_path: str
    # For `probe_lsp.start`.
    options: dict[str, Any] = field(default_factory=dict)
    # For the recording.
    detail: str = "saved"
    choices: dict[str, Any] = field(default_factory=dict)
    detail_of_saved: str = "statistics"
    listed: list[str] = field(default_factory=list)
    tensors_listed: list[str] = field(default_factory=list)
    # Whether the program leaves the steps to probe, and so calls neither `start` nor `step`.
    is_automatic: bool = False
    seed: tuple[int, bool] | None = None
    notes: list[str] = field(default_factory=list)


def translate(config: Section) -> Translation:
    return _Translator(config).result


class _Translator:
    def __init__(self, config: Section) -> None:
        self._config = config
        objects = [] if "task" in config else [each for each in TASKS if each in config]
        if objects and "statistics" not in objects:
            config.refuse("task", f"is missing, though there is an object for {objects[0]}")
        task, self._level = config.choice("task", TASKS), config.choice("level", list(_LEVELS))
        if task == "nan_check":
            config.refuse("task", "nan_check reads a register of an NPU: use overflow_check, which works anywhere")
        if self._level == "L2":
            config.refuse("level", "L2 records the kernels of an NPU: use L1 for operators, or mix")
        self._section = section = config.section(task)
        self.result = Translation(task, config.path("dump_path"))
        self._steps, self._ranks = config.numbers("step"), config.numbers("rank")
        self.result.choices |= {"steps": self._steps, "ranks": self._ranks}
        {
            "overflow_check": self._check_overflow,
            "free_benchmark": self._perturb,
            "grad_probe": self._watch_gradients,
        }.get(task, self._record)()
        self._common()
        for each in (config, section):
            for key in each.left_over():
                self._pass_over(each, key, _WITHOUT_EFFECT.get(key) or _unknown(key))

    def _pass_over(self, section: Section, key: str, reason: str) -> None:
        self.result.notes.append(f"{section.name(key)} has no effect: {reason}")

    def _common(self) -> None:
        config, result = self._config, self.result
        # Other tasks' objects, and what always holds: writing in the background, exact statistics, custom operators.
        for key in (*TASKS, "async_dump", "precision", "custom_op_namespaces"):
            config.take(key)
        result.is_automatic |= config.plain("enable_dataloader", False)
        is_seeded, is_deterministic = "seed" in config, config.plain("is_deterministic", False)
        if is_seeded or is_deterministic:
            result.seed = config.plain("seed", 1234), is_deterministic
        if config.choice("risk_level", ("ALL", "FOCUS", "CORE")) != "ALL":
            self._pass_over(config, "risk_level", "operators of every kind are recorded; `list` narrows them")
        if not config.plain("extra_info", True):
            self._pass_over(config, "extra_info", "each call keeps its line and its module")
        if "dump_enable" in config:
            result.notes.append(f"{config.name('dump_enable')} is read only once, at the start")
            result.detail = result.detail if config.plain("dump_enable", True) else "saved"

    def _record(self) -> None:
        section, result = self._section, self.result
        summary = section.choice("summary_mode", ("statistics", "md5", "xor"))
        if summary == "xor":
            result.notes.append(f"{section.name('summary_mode')} xor gives the same checksums as md5: CRC-32")
        detail = {"tensor": "tensors", "structure": "structure"}.get(result.task)
        detail = detail or ("statistics" if summary == "statistics" else "checksums")
        if bench := section.path("bench_path"):
            result.options |= {"against": bench, "against_calls": section.plain("diff_nums", 1)}
            detail = "checksums"
        elif result.task == "diff_check":
            section.refuse("bench_path", "is missing: it names the run or the dump to compare with")
        result.detail, result.detail_of_saved = "saved" if self._level == "debug" else detail, detail
        result.listed, result.tensors_listed = section.names("list"), section.names("tensor_list")
        modes = section.choices("data_mode", ("all", *_DATA_MODES))
        only = [] if "all" in modes else [_DATA_MODES[each] for each in modes]
        result.choices |= {"only": [*_LEVELS[self._level], *only], "range": self._range()}

    def _range(self) -> str:
        section, scope = self._section, self._section.names("scope")
        if len(scope) > 2 or any(re.search(r"[,#]|\.\.|^\.|\.$", each) for each in scope):
            section.refuse("scope", "must be the full names of a first and a last call")
        ends, backward = [glob.escape(each) for each in scope], [".backward" in each for each in scope]
        if any(backward) and not all(backward):
            self.result.notes.append(
                f"{section.name('scope')} ends with the forward pass, whose gradients are included"
            )
            return f"{ends[backward.index(False)]}.."
        # A gradient is recorded with its forward call, and those come in the opposite order.
        ends = ends[::-1] if any(backward) else ends
        return f"{ends[0]}..{ends[-1]}" if ends else ""

    def _check_overflow(self) -> None:
        reason = "every call of every step and rank is guarded"
        narrowing = [key for key in ("scope", "list") if self._section.names(key)]
        if self._section.choices("data_mode", ("all", *_DATA_MODES)) not in ([], ["all"]):
            narrowing.append("data_mode")
        for key in narrowing:
            self._pass_over(self._section, key, reason)
        self._pass_over_selection(reason, "step", "rank")

    def _perturb(self) -> None:
        section, options = self._section, self.result.options
        mode = section.choice("pert_mode", _PERTURBATIONS)
        if section.choice("fuzz_device", ("npu", "cpu")) == "cpu" and mode != "to_cpu":
            section.refuse("fuzz_device", f"cpu goes with the pert_mode to_cpu, not {mode}")
        section.choice("fuzz_level", ("L1",))
        section.take("preheat_step")
        section.take("max_sample")
        is_backward = section.choice("fuzz_stage", ("forward", "backward")) == "backward"
        patterns = [f"*{glob.escape(_AROUND_AN_OPERATOR.sub('', each).strip('_'))}*" for each in section.names("list")]
        if section.names("scope"):
            self._pass_over(section, "scope", "calls to perturb are chosen by `list`")
        self._pass_over_selection("every rank is perturbed", "rank")
        if section.choice("handler_type", ("check", "fix")) == "check":
            options |= {"perturb": mode, "perturb_steps": self._steps or "all"}
            options |= {"perturb_ops": patterns, "perturb_backward": is_backward}
        elif is_backward or mode not in ("improve_precision", "to_cpu"):
            section.refuse("handler_type", "fix goes with the forward stage, and with improve_precision or to_cpu")
        else:
            options["fix"] = [each + "@cpu" * (mode == "to_cpu") for each in patterns or ["*"]]
            self._pass_over_selection("a fix holds in every step", "step")

    def _watch_gradients(self) -> None:
        section, result = self._section, self.result
        if section.choice("grad_level", ("L0", "L1", "L2")) != "L0":
            self._pass_over(section, "grad_level", "statistics and checksums are recorded, but no signs or histograms")
        result.detail, result.is_automatic = "checksums", True
        result.choices["only"] = ["modules", "backward", "outputs"]
        owners = (each.rpartition(".")[0] for each in section.names("param_list"))
        result.listed = [f".{each}." if each else "Module." for each in owners]

    def _pass_over_selection(self, reason: str, *keys: str) -> None:
        for key, value in (("step", self._steps), ("rank", self._ranks)):
            if value and key in keys:
                self._pass_over(self._config, key, reason)


def _unknown(key: str) -> str:
    if key in _KEYS.split():
        return "it does not belong here"
    near = difflib.get_close_matches(key, [*_KEYS.split(), *TASKS], 1, 0.7)
    return "it is not one of msprobe's keys" + (f"; is it {near[0]}?" if near else "")
