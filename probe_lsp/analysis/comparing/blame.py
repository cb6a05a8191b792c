"""From the pair where an error begins to the line that is to blame, and the finding."""

from itertools import islice
from typing import Any, NamedTuple

from probe_lsp.analysis.comparing.arguments import changed_sizes
from probe_lsp.analysis.comparing.data import SAME_DATA, data_behind, data_finding
from probe_lsp.analysis.comparing.distance import BITS_ONLY, Seen, distance, roundoff
from probe_lsp.analysis.comparing.forward import ROUNDINGS, Forward
from probe_lsp.analysis.comparing.outline import Outline, draws_at_random, place_of
from probe_lsp.analysis.comparing.telling import Teller, by_how_much, side_by_side
from probe_lsp.analysis.comparing.trails import Taken
from probe_lsp.analysis.deep_flow import OPAQUE, PARAMETER
from probe_lsp.analysis.operators import only_moves
from probe_lsp.trace.records import Finding, Site

MOST_PAIRS_LOOKED_BACK_ON = 8
_LOOK_CLOSER = "to get the call's tensors, run the target again with `probe run --against REFERENCE`"
SAME_DTYPES = "to compare further, use the same dtypes and kernels in both runs"
_SEED = "seed both runs alike, and make the same random calls in the same order"


class Culprit(NamedTuple):
    """A call that one side alone makes, or else the pair itself. `node` is in the graph of the side that makes it."""

    taken: Taken
    outline: Outline
    node: int
    is_paired: bool
    exact: bool = True

    @property
    def op(self) -> str:
        return self.outline.ops[self.node].removeprefix(OPAQUE)


def finding_at(forward: Forward, node: int, teller: Teller, last_step: int | None) -> Finding:
    """`last_step` is the last that was compared before this one."""
    ours, verdict = forward.alignment.target, forward.verdicts[node]
    theirs = forward.alignment.theirs[node]
    before, after = forward.reference.values[theirs], forward.target.values[node]
    notes = side_by_side(before, after) + ([verdict.exact.words] if verdict.exact else [])
    differs = _differs(before, after, verdict.error)
    if ours.ops[node] == PARAMETER:
        return _weight_finding(forward, node, teller, differs, notes, last_step)
    if data := data_behind(forward, node):
        if forward.may_have_tipped_its_data():
            what = f"the data that comes in here {differs}: rounding may have tipped a choice made from earlier outputs"
            site = forward.target.site(data[1])
            return teller.tell("compare-rounding", site, what, SAME_DTYPES, severity="info", notes=notes)
        return data_finding(forward, data, teller, differs, notes)
    culprit = _culprit(forward, node, teller)
    is_ours = culprit.taken is forward.target
    site = culprit.taken.site(culprit.node) if is_ours else teller.edited.carried_over(culprit.taken.site(culprit.node))
    fields: dict[str, Any] = {
        "op": culprit.op,
        "module": culprit.taken.nodes[culprit.node].module or None,
        "exact": culprit.exact,
        "theirs": _their_site(forward, culprit),
    }
    if forward.is_choice(node) and culprit.is_paired and not verdict.arguments:
        what = f"rounding tipped {culprit.op} the other way, so the runs cannot be compared from here on"
        return teller.tell("compare-rounding", site, what, SAME_DTYPES, severity="info", notes=notes, **fields)
    if _drew_other_numbers(forward, node) and not verdict.arguments:
        what = f"{culprit.op} drew other random numbers than in the reference"
        notes.append(_random_state(forward))
        return teller.tell("compare-random", site, what, _SEED, notes=notes, may_be_seeded=True, **fields)
    what = _what(forward, node, culprit, differs)
    if not ours.is_learnt[node] and not ours.nodes[node].module and any(ours.is_learnt):
        what = f"the data that {culprit.op} gives {differs}" if culprit.is_paired and not verdict.arguments else what
        return teller.tell("compare-inputs", site, what, SAME_DATA, notes=notes, **fields)
    if verdict.given:
        notes.append(
            f"its inputs differ {by_how_much(verdict.given)}, which with its dtypes explains {verdict.allowed:.1e}"
        )
    if not culprit.exact:
        notes.append("the fault may be in any call between this one and the next that both runs show")
    return teller.tell("compare-call", site, what, _LOOK_CLOSER, notes=notes, **fields)


def first_bits_finding(forward: Forward, node: int, teller: Teller) -> Finding:
    theirs, verdict = forward.alignment.theirs[node], forward.verdicts[node]
    before, after = forward.reference.values[theirs], forward.target.values[node]
    ours = forward.alignment.target
    # A cast that only this run makes is where the bits went.
    casts = (each for each in forward.alignment.upstream(node).target if ours.ops[each] == "to" and ours.inputs[each])
    values = forward.target.values
    node = next((each for each in casts if distance(values[ours.inputs[each][0]], values[each]) > 0), node)
    op = ours.ops[node].removeprefix(OPAQUE)
    subject = f"the result of {op}" if ours.is_call(node) else "a tensor that this call takes"
    how = "in its checksum" if verdict.error == BITS_ONLY else by_how_much(verdict.error)
    dtypes = f" ({after.dtype}, and {before.dtype} in the reference)" if before.dtype != after.dtype else ""
    return teller.tell(
        "compare-rounding",
        forward.target.site(node),
        f"the first bits that differ: {subject}{dtypes} differs {how}, which rounding explains",
        "nothing, unless the runs are meant to be the same bit for bit",
        severity="info",
        op=op,
        module=forward.target.nodes[node].module or None,
    )


def padding_finding(forward: Forward, node: int, teller: Teller) -> Finding:
    what = "the two kinds of attention differ only where that reaches no gradient, as in rows that are all padding"
    attention = [
        each
        for each in (*forward.alignment.upstream(node).target, node)
        if forward.alignment.target.ops[each] == "attention"
    ]
    site, module = forward.target.site((attention or [node])[0]), forward.target.nodes[node].module or None
    return teller.tell(
        "compare-rounding", site, what, "nothing, unless you use those rows", severity="info", module=module
    )


def _differs(before: Seen, after: Seen, error: float) -> str:
    if before.shape != after.shape:
        return f"has the shape {list(after.shape)}, and the reference's {list(before.shape)}"
    if before.stats.nonfinite != after.stats.nonfinite:
        return "has NaN or Inf, unlike the reference's" if after.stats.nonfinite else "lacks the reference's NaN or Inf"
    return "has other bits" if error == BITS_ONLY else f"differs {by_how_much(error)}"


def _what(forward: Forward, node: int, culprit: Culprit, differs: str) -> str:
    verdict, upstream = forward.verdicts[node], forward.alignment.upstream(node)
    theirs = forward.alignment.reference
    replaced = [theirs.ops[each] for each in _joining(theirs, _changing(forward.reference, theirs, upstream.reference))]
    their_op = theirs.ops[forward.alignment.theirs[node]]
    if verdict.arguments:
        return f"{culprit.op} was given {verdict.arguments}, and its result {differs}"
    if not culprit.is_paired:
        outcome = f"and what comes of it {differs}"
        if culprit.taken is forward.reference:
            return f"the reference calls {culprit.op} here and this run does not, {outcome}"
        if culprit.op in replaced:
            return f"this run calls {culprit.op} on other tensors than the reference does, {outcome}"
        instead = f"calls {replaced[0]}" if replaced else "does not"
        return f"this run calls {culprit.op} where the reference {instead}, {outcome}"
    if culprit.node != node:
        return f"{culprit.op} is not as in the reference, and what comes of it {differs}"
    if not forward.alignment.target.is_call(node):
        return f"an input of this call {differs}, and the dump lacks the call that made it"
    if culprit.exact and their_op != culprit.op:
        return f"this run calls {culprit.op} where the reference calls {their_op}, and its result {differs}"
    if culprit.exact and replaced and theirs.is_imported == forward.alignment.target.is_imported:
        return f"the reference calls {replaced[-1]} before {culprit.op} and this run does not, and the result {differs}"
    if upstream.is_rewired and not (upstream.reference or upstream.target):
        return f"{culprit.op} takes other tensors than in the reference, and its result {differs}"
    if sizes := changed_sizes(forward, node):
        return f"{culprit.op} was given {sizes}, and its result {differs}"
    inputs = "inputs that agree" if verdict.given else "the same inputs"
    return f"{culprit.op} has {inputs} as far as they were recorded, but its result {differs}"


def _culprit(forward: Forward, node: int, teller: Teller) -> Culprit:
    alignment, upstream = forward.alignment, forward.alignment.upstream(node)
    is_whole = alignment.target.ops[node].startswith(OPAQUE)
    is_whole = is_whole or alignment.reference.ops[alignment.theirs[node]].startswith(OPAQUE)
    pair = Culprit(forward.target, alignment.target, node, True, not is_whole and alignment.target.is_call(node))
    if forward.verdicts[node].arguments or is_whole or alignment.target.is_imported != alignment.reference.is_imported:
        return pair
    ours = _changing(forward.target, alignment.target, upstream.target)
    for each in (*ours, node):
        if teller.edited.is_edited(place_of(forward.target.site(each))):
            return pair if each == node else Culprit(forward.target, alignment.target, each, False)
    theirs = _changing(forward.reference, alignment.reference, upstream.reference)
    for taken, outline, own in (
        (forward.target, alignment.target, ours),
        (forward.reference, alignment.reference, theirs),
    ):
        if joining := _joining(outline, own):
            lines = {place and (place.file, place.line) for place in (place_of(taken.site(each)) for each in joining)}
            drawing = [each for each in joining if draws_at_random(outline.ops[each])]
            return Culprit(taken, outline, (drawing or joining)[0], False, len(lines) == 1)
    return _unseen_reordering(forward, node) or pair


def _joining(outline: Outline, calls: list[int]) -> list[int]:
    """Where extra calls meet the flow that both runs have, and not where a constant for them is made."""
    return [each for each in calls if outline.is_learnt[each]] or calls


def _unseen_reordering(forward: Forward, node: int) -> Culprit | None:
    """Spots miss a few elements that changed places, so an edit that moves some is likelier than an unchanged call."""
    alignment, pending = forward.alignment, [node]
    if forward.verdicts[node].given or forward.is_edited(node) or alignment.upstream(node).is_rewired:
        return None
    for each in islice(pending, MOST_PAIRS_LOOKED_BACK_ON):
        upstream = alignment.upstream(each)
        moves = [one for one in (*upstream.target, each) if only_moves(alignment.target.ops[one])]
        for one in moves:
            is_new = one != each and alignment.target.ops[one] not in ("to", "clone", "contiguous", "detach")
            if is_new or (one == each and forward.is_edited(one)):
                return Culprit(forward.target, alignment.target, one, one == each)
        pending += [one for one in upstream.pairs if one not in pending and alignment.target.is_call(one)]
    return None


def _changing(taken: Taken, outline: Outline, nodes: list[int]) -> list[int]:
    """The calls among them that do more than cast or copy."""

    def changes(node: int) -> bool:
        result, given = taken.values[node], [taken.values[each] for each in outline.inputs[node][:1]]
        return not given or not distance(given[0], result) <= ROUNDINGS * roundoff(result.dtype) * (
            outline.ops[node] == "to"
        )

    return [node for node in nodes if outline.is_call(node) and changes(node)]


def _their_site(forward: Forward, culprit: Culprit) -> Site | None:
    if culprit.taken is forward.reference:
        return culprit.taken.site(culprit.node)
    return (
        forward.reference.site(forward.alignment.theirs[culprit.node]) if culprit.is_paired and culprit.exact else None
    )


def _drew_other_numbers(forward: Forward, node: int) -> bool:
    """Both sides draw on the way here. If only one does, that call is the difference."""
    alignment, upstream = forward.alignment, forward.alignment.upstream(node)
    sides = (
        (alignment.reference, [alignment.theirs[node], *upstream.reference]),
        (alignment.target, [node, *upstream.target]),
    )
    sketches = forward.reference.sketch, forward.target.sketch
    may_hide_dropout = bool(sketches[0] and sketches[1] and sketches[0].random != sketches[1].random)

    def draws(outline: Outline, each: int) -> bool:
        has_dropout = outline.ops[each] == "attention" and 0 < next(iter(outline.numbers(each)), 0) < 1
        return draws_at_random(outline.ops[each]) or (has_dropout and (may_hide_dropout or each != node))

    return all(any(draws(outline, each) for each in nodes) for outline, nodes in sides)


def _random_state(forward: Forward) -> str:
    theirs, ours = forward.reference.sketch, forward.target.sketch
    if not theirs or not ours:
        return "the generators' states were not recorded"
    if theirs.random != ours.random:
        return "torch's generator was in another state as this step began"
    return "torch's generator began this step in the same state, so the draws since, the device or the generator differ"


def _weight_finding(
    forward: Forward, node: int, teller: Teller, differs: str, notes: list[str], last_step: int | None
) -> Finding:
    names = (name for name, (_, row) in forward.target.updates.items() if row.node == node)
    subject = next(names, "a weight that this call takes")
    if last_step is None:
        rule, what = "compare-weights", f"{subject} {differs} in the first step that both runs hold"
        remedy = "start both runs from the same weights, or compare earlier steps"
    else:
        rule, what = "compare-update", f"{subject} {differs}, though the runs agreed in step {last_step}"
        remedy = "look at what changed the weights since: the optimizer, its schedule, or the program itself"
    module = forward.target.nodes[node].module or None
    return teller.tell(rule, forward.target.site(node), what, remedy, notes=notes, module=module, exact=False)
