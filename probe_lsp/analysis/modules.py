"""A run's modules as a tree, with what is known of each."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

from probe_lsp.analysis.history import History
from probe_lsp.trace.records import Finding, Location, Model, Parameters, Step


@dataclass(slots=True, eq=False)
class Module:
    id: str
    # As findings and deep steps name it.
    path: str
    name: str
    class_name: str
    defined_at: Location | None
    built_at: Location | None
    # The set of parameters that its model has, and which of them are its own and not a child's.
    parameter_set: int
    parameters: list[int] = field(default_factory=list)
    children: list[Module] = field(default_factory=list)

    def walk(self) -> Iterator[Module]:
        waiting = [self]
        while waiting:
            yield (module := waiting.pop())
            waiting += reversed(module.children)


class ModuleTree:
    def __init__(self, history: History, last_step: Step | None, findings: Sequence[Finding]) -> None:
        self._findings = findings
        frame = history.latest()
        self._calls = frame.layout.graph.calls if frame else {}
        scale = (last_step and last_step.loss_scale) or 1.0
        packed = last_step.gradient_norms if last_step else []
        self._norms = {key: [norm / scale for norm in norms.numbers()] for key, norms in packed}
        self.roots = [
            build_modules(model, parameters, history) for model, parameters in history.models if model.modules
        ]

    def __iter__(self) -> Iterator[Module]:
        return (module for root in self.roots for module in root.walk())

    def children(self, parent: str | None) -> list[Module]:
        return self.roots if parent is None else next((each.children for each in self if each.id == parent), [])

    def calls(self, module: Module) -> int | None:
        """In the latest deep step; None if that did not see it."""
        return self._calls.get(module.path)

    def gradient_norm(self, modules: Collection[Module]) -> float | None:
        """Over all their parameters in the latest step, with the loss scale taken out."""
        members = {each for module in modules for each in module.walk()}
        norms = [
            known[index]
            for each in members
            if (known := self._norms.get(each.parameter_set))
            for index in each.parameters
            if index < len(known)
        ]
        return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms) if norms else None

    def findings(self, modules: Collection[Module]) -> list[Finding]:
        """In them or below them, the worst first."""
        paths = {each.path for module in modules for each in module.walk()} if self._findings else set()
        return [finding for finding in self._findings if finding.module in paths]


def build_modules(model: Model, parameters: Parameters, history: History) -> Module:
    """The root of a model that has at least one module."""
    by_path: dict[str, Module] = {}

    def owner_of(name: str) -> Module | None:
        """A root's path is its class's name, which the paths below it leave out."""
        while (name := name.rpartition(".")[0]) and name not in by_path:
            pass
        return by_path.get(name) or next(iter(by_path.values()), None)

    # A trace from an earlier probe has neither classes nor sites.
    classes = chain(model.classes, repeat(None))
    sites = chain((None if each is None else history.sites.get(each) for each in model.built), repeat(None))
    for index, ((path, class_name), defined_at, site) in enumerate(zip(model.modules, classes, sites, strict=False)):
        parent = owner_of(path)
        name = path.removeprefix(f"{parent.path}.") if parent else path
        built_at = (site.library or site.user) if site else None
        module = Module(f"{parameters.id}:{index}", path, name, class_name, defined_at, built_at, parameters.id)
        by_path.setdefault(path, module)
        if parent:
            parent.children.append(module)
    for index, name in enumerate(parameters.names):
        if owner := owner_of(name):
            owner.parameters.append(index)
    return next(iter(by_path.values()))
