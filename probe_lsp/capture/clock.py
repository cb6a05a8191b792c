"""Which step the program is in, told from its backward passes and optimizer steps."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from probe_lsp.capture.boundary import steps_taken_by
from probe_lsp.capture.models import Models, parameters_of
from probe_lsp.capture.sites import Place
from probe_lsp.numerics import torch_internals as internals

FIRST_DEEP_STEPS = 16
STEPS_BETWEEN_DEEP_STEPS = 256


def is_deep(policy: str, step: int) -> bool:
    """By number alone, so that ranks and runs agree."""
    if policy != "auto":
        return policy == "always"
    if step < STEPS_BETWEEN_DEEP_STEPS:
        return step < FIRST_DEEP_STEPS or not step & (step - 1)
    return not step % STEPS_BETWEEN_DEEP_STEPS


class Clock:
    def __init__(self, models: Models) -> None:
        self._models = models
        self.step = 0
        # Set by a program that says where it resumes.
        self.first_step = 0
        self.has_trained = False
        self.has_backward = False
        self._has_iterated = False
        self._passes = 0
        # False for hand-written updates, and for optimizer steps that torch.compile has swallowed.
        self.sees_optimizer_steps = False
        # The step in which the weights last changed, and the call that changed them.
        self.last_update: tuple[int, Place | None] = (0, None)
        # Those that were there before probe, and so may be left over from an earlier cell of a notebook.
        self.older_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: list[weakref.ref[Optimizer]] = []
        self._stepped_last_time: list[weakref.ref[Optimizer]] = []
        self._witnesses: list[tuple[weakref.ref[Tensor], int]] = []

    def begin_training(self, after_first_step: bool = False) -> None:
        """A resumed run goes on from its optimizer's own count."""
        if not self.has_trained:
            self.has_trained = True
            done = max((steps_taken_by(each) or 0 for each in self._models.optimizers()), default=0)
            self.step = max(self.first_step, done - after_first_step)

    def note_backward(self, parameters: list[Tensor | None], is_enclosed: bool) -> None:
        self.has_backward = True
        self._passes += 1
        if is_enclosed or not self.sees_optimizer_steps:
            trained = [each for each in parameters if each is not None and each.grad is not None]
            self._witnesses = [(weakref.ref(each), internals.version_of(each)) for each in trained[:1] + trained[-1:]]

    def was_updated_by_hand(self, has_written_weights: bool) -> bool:
        """Asked as the next forward pass begins."""
        if not self.has_backward or self._stepped:
            return False
        if not self._models.optimizers():
            return True
        # Sharpness-aware training moves the weights between two passes, before its optimizer's first step.
        if has_written_weights and not self._has_iterated and self._passes == 1:
            self._witnesses = []
        return any(
            (tensor := witness()) is not None and internals.version_of(tensor) != version
            for witness, version in self._witnesses
        )

    def is_plain_loop(self) -> bool:
        return self.sees_optimizer_steps and self._models.has_one_optimizer()

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return bool(self._stepped) and any(each() is optimizer for each in self._stepped)

    def stepped_last_time(self, optimizer: Optimizer) -> bool:
        return any(each() is optimizer for each in self._stepped_last_time)

    def note_optimizer_hook(self) -> None:
        self.sees_optimizer_steps, self._witnesses = True, []

    def note_optimizer_step(self, optimizer: Optimizer) -> bool:
        """Return whether that ends the loop's iteration, which it does unless another optimizer has yet to step."""
        self._stepped.append(weakref.ref(optimizer))
        return (self._models.has_one_optimizer() and self._has_iterated) or not self._waiting_parameters()

    def waits_in_vain(self) -> bool:
        """Asked as a model is called: whether the first iteration waits only for old optimizers of unused models."""
        if self._has_iterated or not self._stepped:
            return False
        unused = set(map(id, parameters_of(self.older_optimizers))) - set(map(id, self._models.parameters()))
        return self._waiting_parameters() <= unused

    def starts_an_iteration(self, reached: Callable[[], list[Tensor | None]]) -> bool:
        """Whether a backward pass serves only optimizers that have had their turn, as a second critic step does."""
        return bool(self._stepped) and self._waiting_parameters().isdisjoint(map(id, reached()))

    def advance(self) -> None:
        self.step += 1
        self._has_iterated = self.has_trained
        self.has_backward = False
        self._stepped_last_time, self._stepped, self._witnesses = self._stepped, [], []

    def forget_tensors(self) -> None:
        self._witnesses = []

    def _waiting_parameters(self) -> set[int]:
        optimizers = self._models.optimizers()
        if not self._has_iterated:
            optimizers += [each for each in self._models.idle_optimizers() if not _has_been_used(each)]
        served = set(map(id, parameters_of(filter(self.has_stepped, optimizers))))
        owned = (set(map(id, parameters_of([each]))) for each in optimizers if not self.has_stepped(each))
        return {parameter for parameters in owned if served.isdisjoint(parameters) for parameter in parameters}


def _has_been_used(optimizer: Optimizer) -> bool:
    return bool(optimizer.state) or any(each.grad is not None for each in parameters_of([optimizer]))
