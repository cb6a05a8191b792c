"""A step's update, once its gradients are known to agree."""

import math

from probe_lsp.analysis.comparing.distance import relative, roundoff
from probe_lsp.analysis.comparing.forward import FLOOR_AFTER_ROUNDING, ROUNDINGS
from probe_lsp.analysis.comparing.names import in_both
from probe_lsp.analysis.comparing.telling import Teller
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.analysis.phrases import number
from probe_lsp.trace.records import Finding
from probe_lsp.trace.stats import UpdateStats


def update_finding(reference: Taken, target: Taken, teller: Teller, allowed: float, is_exact: bool) -> Finding | None:
    """`allowed` is the error that the gradients may have."""
    both = in_both(reference.updates, target.updates)
    rows = {name: (theirs[1], ours[1]) for name, (theirs, ours) in both.items()}

    def tell(rule: str, name: str, what: str, remedy: str) -> Finding:
        return teller.tell(rule, target.updater_site(both[name][1][0]), what, remedy, phase="update", by_any_edit=True)

    for name, (before, after) in rows.items():
        if math.isnan(before.rate) != math.isnan(after.rate) and before.gradient > 0 and after.gradient > 0:
            if not (before.update and after.update):
                side = "this run" if after.update else "the reference"
                return tell(
                    "compare-update", name, f"{name} is updated only in {side}", "give both optimizers the same weights"
                )
        elif 1e-6 < relative(before.rate, after.rate) < math.inf:
            what = f"the learning rate is {after.rate:.6g}, and {before.rate:.6g} in the reference"
            return tell("compare-settings", name, what, "give both runs the same schedule, and step it as often")
    applied = [
        math.hypot(*(row[side].applied for row in rows.values() if row[0].applied >= 0 <= row[1].applied))
        for side in (0, 1)
    ]
    if (
        allowed < relative(*applied) < math.inf
        and all(applied)
        and not (reference.step.loss_scale or target.step.loss_scale)
    ):
        what = f"the gradients agree after backward, and their norm is {number(applied[1])} as the optimizer steps"
        remedy = "look at how they are clipped, scaled or averaged in between"
        return tell(
            "compare-update", next(iter(rows)), f"{what}, against {number(applied[0])} in the reference", remedy
        )
    errors = {
        name: relative(before.update, after.update)
        for name, (before, after) in rows.items()
        if before.update > 0 or after.update > 0
    }
    if is_exact:
        names = [name for name in errors if errors[name] > _allowed_in_update(*rows[name], both[name][1][0].dtype)]
    else:
        names = (
            sorted(errors, key=lambda name: -errors[name])
            if errors and sorted(errors.values())[(len(errors) - 1) // 2] > allowed
            else []
        )
    if not names:
        return None
    before, after = rows[names[0]]
    what = f"the gradients agree, and the update of {names[0]} has a norm of {number(after.update)}"
    remedy = "look at the optimizer, its state, and the dtype of the weights"
    return tell("compare-update", names[0], f"{what}, against {number(before.update)} in the reference", remedy)


def _allowed_in_update(before: UpdateStats, after: UpdateStats, dtype: str) -> float:
    """Another kernel may round the new weights the other way. Another layout samples other elements."""
    if before.weight != after.weight:
        return math.inf
    return FLOOR_AFTER_ROUNDING + ROUNDINGS * roundoff(dtype) * after.weight / max(before.update, after.update)
