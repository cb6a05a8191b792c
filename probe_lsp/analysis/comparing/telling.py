"""Making a comparison's findings, with the edits that may be behind them."""

from collections.abc import Sequence

from probe_lsp.analysis.comparing.distance import Seen, distance
from probe_lsp.analysis.comparing.outline import place_of
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.analysis.findings import make_finding
from probe_lsp.analysis.phrases import describe, number, short_place
from probe_lsp.trace.records import Finding, Operand, Phase, Related, Severity, Site
lazy from probe_lsp.analysis.comparing.edited import Edited

MOST_EDITS_NAMED = 3
MOST_NAMES = 3
# For these no call is at fault, so an edit that feeds the place is a better place.
_GO_TO_THE_EDIT = ("compare-inputs", "compare-weights", "compare-settings", "compare-random")


def by_how_much(error: float) -> str:
    if error > 2:
        return "altogether"
    return f"by {number(100 * error)}%" if error >= 1e-3 else f"by {error:.1e} of its size"


def in_words(seen: Seen) -> str:
    return describe(Operand(seen.dtype, seen.shape, seen.stats))


def side_by_side(theirs: Seen, ours: Seen) -> list[str]:
    notes = [f"reference: {in_words(theirs)}", f"target:    {in_words(ours)}"]
    if theirs.spots and ours.spots and distance(theirs._replace(spots=None), ours) < 1e-5 < distance(theirs, ours):
        notes.append("the same values seem to stand in another order")
    return notes if theirs.stats.nan == theirs.stats.nan and ours.stats.nan == ours.stats.nan else []


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


class Teller:
    """For one pair of steps."""

    def __init__(self, reference: Taken, target: Taken) -> None:
        self.reference, self.target = reference, target
        self._edited: Edited | None = None

    @property
    def edited(self) -> Edited:
        self._edited = self._edited or Edited(self.reference.trail, self.target.trail)
        return self._edited

    def tell(
        self,
        rule: str,
        site: Site | None,
        what: str,
        remedy: str,
        *,
        severity: Severity = "warning",
        phase: Phase = "forward",
        notes: Sequence[str] = (),
        theirs: Site | None = None,
        may_be_seeded: bool = False,
        by_any_edit: bool = False,
        **fields: object,
    ) -> Finding:
        """`theirs` is the reference's own site. `by_any_edit` says that a lone edit is the cause, wherever it is."""
        related, notes, place = [], list(notes), site.user if site else None
        if severity != "info" and not self.edited.is_edited(place):
            edits = self.edited.seedings() if may_be_seeded else []
            edits = edits or (self.edited.behind(place, only_arguments=rule == "compare-inputs") if place else [])
            is_the_cause = len(edits) == 1 and rule in _GO_TO_THE_EDIT
            if not edits or by_any_edit:
                everywhere = self.edited.everywhere()
                is_the_cause = is_the_cause or (by_any_edit and len(everywhere) == 1)
                edits = (
                    everywhere if len(everywhere) == 1 or (not edits and len(everywhere) <= MOST_EDITS_NAMED) else edits
                )
            if is_the_cause:
                related += [Related(place, "it shows here")] if place else []
                notes.append(
                    "this line was edited" + (f"; the difference shows at {short_place(place)}" if place else "")
                )
                site, edits = Site(-1, edits[0].location, None), []
            for edit in edits[:MOST_EDITS_NAMED]:
                related.append(Related(edit.location, "this was edited since the reference"))
                notes.append(f"edited since the reference: {short_place(edit.location)}  {edit.location.text.strip()}")
        old, new = place_of(theirs), place_of(site)
        if old and new and old.text.strip() not in new.text:
            notes.append(f"the reference has, at {short_place(old)}: {old.text.strip()}")
        step, rank = self.target.step.number, self.target.trail.rank
        fields |= {"severity": severity, "phase": phase, "remedy": remedy, "notes": notes}
        return make_finding(rule, step, rank, site, what=what, related=related, **fields)
