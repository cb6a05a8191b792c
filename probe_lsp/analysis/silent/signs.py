"""What a rule says about one step. The judge decides whether that becomes a finding."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from probe_lsp.analysis.phrases import plural
from probe_lsp.analysis.silent.look import Context, Look, Trained
from probe_lsp.trace.records import Phase, Related, Severity, Step, Updater


@dataclass
class Sign:
    """It counts once it has shown in `looks` looks in a row. A `patient` one may yet be a phase, and waits longer."""

    rule: str
    site: int | None
    what: str
    remedy: str
    phase: Phase = "forward"
    severity: Severity = "warning"
    module: str | None = None
    op: str | None = None
    notes: list[str] = field(default_factory=list)
    related: list[Related] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    looks: int = 1
    patient: bool = False
    # The first step, if that was before the rule first spoke.
    since: int | None = None
    # What tells it from the rule's other signs.
    key: Hashable = None
    # It lies in how the program is put together, so that no other fault accounts for it.
    is_structural: bool = False
    # It happened in one step, and is only repeated while its aftermath is awaited.
    is_momentary: bool = False
    # The weights that do not train. If they all begin to, it was only a phase.
    waiting: Sequence[Trained] = ()


class Rule:
    """Each method gives all of the rule's present signs, or None if it has no news."""

    # Whether it goes on after a NaN, which leaves most statistics meaningless.
    survives_a_fault: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self.context, self.thresholds = context, context.thresholds
        # The keys of the weights that have had what this rule waits for.
        self.served: set[Hashable] = set()

    def look(self, look: Look) -> Iterable[Sign] | None:
        return None

    def step(self, step: Step) -> Iterable[Sign] | None:
        return None


def sign_at(rule: str, look: Look, node: int, what: str, remedy: str, looks: int = 1) -> Sign:
    site, module, op = look.layout.key(node)
    return Sign(rule, site, what, remedy, module=module or None, op=op, looks=looks, key=(site, module))


def sign_on(rule: str, updater: Updater, what: str, remedy: str, at_step: bool = False) -> Sign:
    sites = (updater.stepped, updater.built) if at_step else (updater.built, updater.stepped)
    site = next((each for each in sites if each is not None), None)
    return Sign(rule, site, what, remedy, "update", op=f"{updater.name}.step", key=updater.built)


def names_of(weights: Sequence[Trained]) -> str:
    first, others = spoken(weights[0].weight.name), len(weights) - 1
    if others == 1:
        return f"{first} and {spoken(weights[1].weight.name)}"
    return f"{first} and {plural(others, 'other parameter')}" if others else first


def spoken(path: str) -> str:
    """The layers of an outermost `Sequential` have numbers for names, which alone would read as figures."""
    return f"layer {path}" if path[:1].isdecimal() else path


def as_meant(weights: Sequence[Trained]) -> str:
    it_is, it = verb(weights, "it is", "they are"), verb(weights, "it", "them")
    return f"if {it_is} meant to stay as {it_is}, call requires_grad_(False) on {it}"


def verb(weights: Sequence[Trained], of_one: str, of_several: str) -> str:
    return of_one if len(weights) == 1 else of_several
