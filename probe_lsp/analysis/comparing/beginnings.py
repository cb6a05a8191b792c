"""How two processes began: their settings, random generators, initial weights and hyperparameters."""

from collections.abc import Iterator

from msgspec.structs import replace

from probe_lsp.analysis.comparing.distance import FLOAT32, TF32, Seen, distance, roundoff
from probe_lsp.analysis.comparing.forward import FLOOR_IF_EDITED, ROUNDINGS
from probe_lsp.analysis.comparing.names import bare, by_name, in_both
from probe_lsp.analysis.comparing.telling import Teller, by_how_much, side_by_side, some_of
from probe_lsp.analysis.comparing.trails import Trail, spot_rows
from probe_lsp.trace.records import Finding
from probe_lsp.trace.sketches import InitialTensor, Setup

# These choose a kernel, and not what it computes.
_ROUTES = ("foreach", "fused", "capturable", "differentiable")
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
_RANDOM = "random."


class Beginnings:
    def __init__(self, reference: Trail, target: Trail) -> None:
        self._reference, self._target = reference, target
        self._done: set[int] = set()
        self._has_told_settings = self._other_seed = False
        self._unseeded: list[str] = []
        self._roundoffs: tuple[object, tuple[float, float]] = (None, (0.0, 0.0))
        self.has_weights = False
        # Whether any initial weight differs at all, and the names and shapes of those that rounding does not explain.
        self.is_rounded = False
        self.differing: dict[str, tuple[int, ...]] = {}

    def roundoffs(self) -> tuple[float, float]:
        """That of products, and the coarsest of it, the weights' and autocast's."""
        trails = self._reference, self._target
        known = [(len(trail.setups), len(trail.autocasts)) for trail in trails]
        if known != self._roundoffs[0]:
            setups = (*self._reference.setups, *self._target.setups)
            dtypes = {tensor.dtype for setup in setups for tensor in setup.tensors}
            dtypes.update(each for setup in setups for each in setup.settings.get("autocast", "").split(", "))
            dtypes |= self._reference.autocasts | self._target.autocasts
            of_products = max(map(_product_roundoff, trails))
            self._roundoffs = known, (of_products, max(of_products, *map(roundoff, dtypes), 0.0))
        return self._roundoffs[1]

    @property
    def _is_resumed(self) -> bool:
        """Then one run's beginning is the other's middle, and only what training leaves alone can be compared."""
        firsts = self._reference.first_training_step, self._target.first_training_step
        return None not in firsts and firsts[0] != firsts[1]

    def new_findings(self, teller: Teller) -> Iterator[Finding]:
        """About what both processes have come to use since the last call."""
        if not self._has_told_settings:
            self._has_told_settings = True
            yield from self._of_the_process(teller)
        for ours in self._target.setups:
            if ours.kind != "process" and id(ours) not in self._done and (theirs := self._counterpart(ours)):
                self._done |= {id(theirs), id(ours)}
                yield from (self._of_a_model if ours.kind == "model" else self._of_an_optimizer)(theirs, ours, teller)

    def _counterpart(self, ours: Setup) -> Setup | None:
        left = [each for each in self._reference.setups if each.kind == ours.kind and id(each) not in self._done]
        if ours.kind == "model":
            left = [each for each in left if 2 * len(in_both(_tensors(each), _tensors(ours))) >= len(ours.tensors)]
        return max(left, key=lambda each: each.name == ours.name, default=None)

    def _of_the_process(self, teller: Teller) -> Iterator[Finding]:
        before, after = _settings(self._reference), _settings(self._target)
        changed = [name for name in after if before.get(name, after[name]) != after[name]]
        changed = [name for name in changed if not (self._is_resumed and name.startswith(_RANDOM))]
        if plain := [
            f"{name} is {after[name]}, and {before[name]} in the reference" for name in changed if _RANDOM not in name
        ]:
            remedy = "nothing, if this is what you meant to compare"
            yield teller.tell("compare-settings", None, plain[0], remedy, severity="info", notes=plain[1:])
        # Python's and NumPy's generators are seldom seeded, and matter only if the data differs.
        self._unseeded = [name.removeprefix(_RANDOM) for name in changed if name in ("random.Python", "random.NumPy")]
        if "random.torch" in changed:
            self._other_seed = "random.seed" in changed
            cause = "the seed is the same, so one run has drawn more numbers"
            if self._other_seed:
                cause = f"the seed is {after['random.seed']}, and {before['random.seed']} in the reference"
            what = f"torch's generator is in another state at the model's first call: {cause}"
            yield teller.tell(
                "compare-random", None, what, "seed both runs alike with torch.manual_seed", severity="info"
            )

    def with_generators(self, finding: Finding) -> Finding:
        if finding.rule != "compare-inputs" or not self._unseeded:
            return finding
        note = f"the random generator of {' and of '.join(self._unseeded)} was in another state at the start"
        return replace(finding, notes=[*finding.notes, note])

    def _of_a_model(self, theirs: Setup, ours: Setup, teller: Teller) -> Iterator[Finding]:
        if self._is_resumed:
            return
        self.has_weights = True
        if theirs.settings != ours.settings:
            mode = "training" if ours.settings.get("training") == "True" else "evaluation"
            what, site = f"{ours.name} is in {mode} mode, and the reference's is not", self._target.site(ours.site)
            yield teller.tell("compare-settings", site, what, "call train() or eval() alike", severity="info")
        differing: list[tuple[InitialTensor, Seen, Seen, float]] = []
        for before, after in by_name(_tensors(theirs), _tensors(ours)).values():
            if before and after:
                error = distance(before[1], after[1]) if before[1].shape == after[1].shape else float("inf")
                self.is_rounded |= error > 0
                if error > max(FLOOR_IF_EDITED, ROUNDINGS * _cast(before[1].dtype, after[1].dtype)):
                    differing.append((after[0], before[1], after[1], error))
        if not differing:
            return
        self.differing |= {tensor.name: tensor.shape for tensor, *_ in differing}
        tensor, before_seen, after_seen, error = differing[0]
        what, notes = (
            f"{tensor.name} differs {by_how_much(error)} before the first step",
            side_by_side(before_seen, after_seen),
        )
        if len(differing) > 1:
            notes.append(f"so do {some_of([each.name for each, *_ in differing[1:]])}, of {len(ours.tensors):,} in all")
        yield teller.tell(
            "compare-weights",
            self._target.site(ours.site if tensor.site is None else tensor.site),
            what,
            "start both runs from the same weights: the same seed and order of construction, or the same checkpoint",
            notes=notes,
            module=tensor.name.rpartition(".")[0] or None,
            may_be_seeded=self._other_seed,
            by_any_edit=not self._other_seed,
        )

    def _of_an_optimizer(self, theirs: Setup, ours: Setup, teller: Teller) -> Iterator[Finding]:
        before, after = theirs.settings, ours.settings
        changed = [name for name in after if before.get(name, after[name]) != after[name]]
        changed = [name for name in changed if not (self._is_resumed and name.startswith(_SCHEDULED))]
        # A scheduler's rate says more as the rate that it was given.
        changed.sort(key=lambda name: (name.startswith(_ROUTES), not name.startswith("initial_lr")))
        told = [f"{name} is {after[name]}, and {before[name]} in the reference" for name in changed]
        if theirs.name != ours.name:
            told.insert(0, f"the optimizer is {ours.name}, and {theirs.name} in the reference")
        if told:
            # Another optimizer may do the same, which its update will show.
            matters = any(not name.startswith(_ROUTES) for name in changed)
            yield teller.tell(
                "compare-settings",
                self._target.site(ours.site),
                told[0] if theirs.name != ours.name else f"{ours.name}'s {told[0]}",
                "give both optimizers the same hyperparameters",
                severity="warning" if matters else "info",
                phase="update",
                notes=told[1:8],
            )


def _cast(one: str, other: str) -> float:
    return max(roundoff(one), roundoff(other)) if one != other else 0.0


def _tensors(setup: Setup) -> dict[str, tuple[InitialTensor, Seen]]:
    rows = zip(setup.tensors, setup.values.rows(), spot_rows(setup.spots, len(setup.tensors)), strict=False)
    return {bare(tensor.name): (tensor, Seen(tensor.dtype, tensor.shape, *values)) for tensor, *values in rows}  # type: ignore[arg-type]


def _settings(trail: Trail) -> dict[str, str]:
    if trail.header is None or trail.is_imported:
        return {}
    versions = {name: version for name, version in trail.header.versions.items() if name != "probe"}
    own = next((each.settings for each in trail.setups if each.kind == "process"), {})
    return own | versions | {"the number of ranks": str(trail.header.world_size)}


def _product_roundoff(trail: Trail) -> float:
    settings = _settings(trail)
    if "device" not in settings:
        return TF32
    names = (
        ("CPU float32 matmul",) if settings["device"] == "cpu" else ("CUDA float32 matmul", "cuDNN float32 convolution")
    )
    modes = {settings.get(f"{name} precision") for name in names}
    return roundoff("bfloat16") if "bf16" in modes else TF32 if "tf32" in modes else FLOAT32
