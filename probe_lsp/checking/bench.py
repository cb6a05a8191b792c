"""Trying cases on a kernel, each once, and keeping count."""

from collections import Counter
from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor

from probe_lsp.checking import values
from probe_lsp.checking.cases import Case
from probe_lsp.checking.judge import Limits, Verdict, judge
from probe_lsp.checking.subject import Subject
from probe_lsp.checking.trials import Argument, Trial

# An error of fewer allowances than this may be an unlucky rounding, and must show again on other data.
CERTAIN_EXCESS = 100
REDRAWS, CONFIRMATIONS = 4, 3


class Bench:
    def __init__(self, subject: Subject, device: torch.device, limits: Limits, on_case: Callable[[], None]) -> None:
        self.subject, self.device, self._limits, self._on_case = subject, device, limits, on_case
        self.verdicts: dict[Case, Verdict] = {}

    def verdict(self, case: Case) -> Verdict:
        if case not in self.verdicts:
            self.verdicts[case] = self._settled(case)
            self._on_case()
        return self.verdicts[case]

    def judge(self, case: Case, data: list[Tensor] | None = None) -> Verdict:
        """Without counting the case, or confirming a failure."""
        return judge(self.trial(case, data), self._limits)

    def trial(self, case: Case, data: list[Tensor] | None = None) -> Trial:
        data = case.data() if data is None else data
        kernel, reference = self.subject.bound([each.name for each in case.tensors], case.options)
        kinds = {each.values for each in case.tensors if each.is_float}
        return Trial(
            kernel,
            reference,
            [
                Argument(each.name, tensor, each.placement, each.requires_grad)
                for each, tensor in zip(case.tensors, data, strict=True)
            ],
            self.device,
            case.seed,
            is_elementwise=case.is_elementwise,
            has_plain_values=kinds.issubset(values.PLAIN) and all(each.numel() for each in data),
            has_exact_values=case.is_elementwise and kinds == {values.EXACT},
            gradient_layout=case.gradient_layout,
            gradient_values=case.gradient_values,
            decoy=replace(case, seed=case.seed + 1).data() if case.is_interleaved else None,
            neighbours=lambda: case.neighbours(data),
        )

    def reasons(self, outcome: str) -> Counter[str]:
        return Counter(each.what for each in self.verdicts.values() if each.outcome == outcome)

    def _settled(self, case: Case) -> Verdict:
        verdict = confirmed(lambda redraw: self.judge(replace(case, seed=case.seed + redraw)))
        if verdict.outcome == "raised" and not case.is_required:
            return Verdict("declined", verdict.what.removeprefix("it raises "))
        return verdict


def confirmed(attempt: Callable[[int], Verdict]) -> Verdict:
    """`attempt` takes the number of the draw, from 0."""
    verdict = attempt(0)
    if verdict.outcome != "wrong" or verdict.excess >= CERTAIN_EXCESS:
        return verdict
    others = [attempt(redraw + 1) for redraw in range(REDRAWS)]
    sound = [each for each in others if not each.is_failure]
    return verdict if len(others) - len(sound) >= CONFIRMATIONS else sound[0]
