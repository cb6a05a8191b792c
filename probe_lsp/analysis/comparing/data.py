"""Data that differs as it comes into a step, and the call before the step that made it so."""

from probe_lsp.analysis.comparing.distance import between_spots, distance
from probe_lsp.analysis.comparing.forward import Forward
from probe_lsp.analysis.comparing.outline import Outline, draws_at_random, expression_text, op_name
from probe_lsp.analysis.comparing.telling import Teller
from probe_lsp.analysis.comparing.trails import Taken, Trail, spot_rows
from probe_lsp.analysis.deep_flow import DATA
from probe_lsp.analysis.operators import only_rearranges
from probe_lsp.trace.records import Finding, Site
from probe_lsp.trace.sketches import Maker

SAME_DATA = "give both runs the same data in the same order: seed the sampler, the augmentation and their workers"
# A maker's operator and expression.
Key = tuple[str, str]


def data_behind(forward: Forward, node: int) -> tuple[int, int] | None:
    """Each side's node for the data, if a difference that shows first at `node` came in with that."""
    alignment, upstream = forward.alignment, forward.alignment.upstream(node)
    theirs, ours, their_node = alignment.reference, alignment.target, alignment.theirs[node]
    if _is_data(ours, node):
        return their_node, node
    if ours.is_imported or theirs.is_imported or forward.verdicts[node].arguments or forward.is_edited(node):
        return None
    if any(map(ours.is_call, upstream.target)) or any(map(theirs.is_call, upstream.reference)):
        return None
    # Data that is only cast or rearranged is not measured, but the result's statistics are its own.
    before, after = forward.reference.values[their_node], forward.target.values[node]
    is_copy = ours.ops[node] == "to" or only_rearranges(ours.ops[node])
    shows_it = is_copy and distance(before._replace(spots=None), after) > forward.verdicts[node].allowed
    for one, other in zip(theirs.inputs[their_node], ours.inputs[node], strict=False):
        if _is_data(theirs, one) and _is_data(ours, other) and (shows_it or alignment.theirs.get(other) != one):
            return one, other
    return None


def data_finding(forward: Forward, data: tuple[int, int], teller: Teller, differs: str, notes: list[str]) -> Finding:
    reference, target = forward.reference, forward.target
    theirs, ours = _makers(reference, data[0]), _makers(target, data[1])
    verdict = forward.verdicts.get(data[1])
    allowed = verdict.allowed if verdict and verdict.given else 0.0
    maker = _first_other_maker(reference.trail, target.trail, theirs, ours, allowed)
    if maker is None:
        site = target.site(data[1])
        site = Site(-1, site.user, None) if site and site.user else site
        notes.append("it was made by calls that are not on record, such as a data loader's or a constructor's")
        what = f"the data that comes in here {differs}"
        return teller.tell("compare-inputs", site, what, SAME_DATA, notes=notes, may_be_seeded=True)
    op = op_name(maker.op)
    site, what = target.trail.site(maker.site), f"the data that {op} helps to make {differs}"
    if any(maker is each for each in theirs):
        site = teller.edited.carried_over(reference.trail.site(maker.site))
        what = f"the reference calls {op} here and this run does not, and the data {differs}"
    return teller.tell("compare-inputs", site, what, SAME_DATA, notes=notes, op=op, may_be_seeded=draws_at_random(op))


def _is_data(outline: Outline, node: int) -> bool:
    return outline.ops[node] == DATA and not outline.inputs[node]


def _makers(taken: Taken, node: int) -> list[Maker]:
    return taken.sketch.makers.get(node, []) if taken.sketch else []


def _first_other_maker(
    reference: Trail, target: Trail, theirs: list[Maker], ours: list[Maker], allowed: float
) -> Maker | None:
    """The first call on the way to the data that is new or left out, or has other numbers or another result."""
    their_keys, our_keys = _keys(reference, theirs), _keys(target, ours)
    left = {place: key for place, key in _from_where_both_begin(their_keys, our_keys) if op_name(key[0]) != "to"}
    calls = [(ours[n], key) for n, key in _from_where_both_begin(our_keys, their_keys) if op_name(key[0]) != "to"]
    for maker, key in calls:
        place = next((place for place in left if left[place] == key), None)
        if place is None:
            return maker
        del left[place]
        if _differ(theirs[place], maker, allowed):
            return next((theirs[earlier] for earlier in left if earlier < place), maker)
    if left:
        return theirs[min(left)]
    # Its spots are too few to show every difference.
    return next((each for each, _ in calls if draws_at_random(each.op)), calls[-1][0] if calls else None)


def _differ(one: Maker, other: Maker, allowed: float) -> bool:
    """`allowed` is the error that data may have, once it is made from outputs that rounding has touched."""
    spots = [spot_rows(each.spots, 1)[0] for each in (one, other)]
    return between_spots(spots[0], spots[1], 0.0) > allowed if all(spots) else one.arguments != other.arguments


def _keys(trail: Trail, makers: list[Maker]) -> list[Key]:
    return [(each.op, expression_text(trail.site(each.site))) for each in makers]


def _from_where_both_begin(keys: list[Key], others: list[Key]) -> list[tuple[int, Key]]:
    """Only the last few makers are on record, so the side with a call fewer reaches further back."""
    is_shifted = len(keys) == len(others) > 0 and others[0] in keys and keys[0] not in others
    return list(enumerate(keys))[keys.index(others[0]) if is_shifted else 0 :]
