"""Every tensor that the program might mean to train: its name, its module, its optimizer and where it was made."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from probe_lsp.capture.models import Models, parameters_of
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.numerics import torch_internals as internals
from probe_lsp.numerics.flat import dtype_name, shape_of
from probe_lsp.numerics.samples import can_be_sampled
from probe_lsp.trace.records import Weight


class Inventory:
    def __init__(self, models: Models, sites: Sites) -> None:
        self._models, self._sites = models, sites
        # By id: tensors that the program takes derivatives by, such as a physics model's coordinates.
        self.coordinates: set[int] = set()

    def tensors(self, used: Iterable[Tensor]) -> list[Tensor]:
        """`used` are the tensors with a gradient that a deep step's calls took from elsewhere."""
        if any(root.sharded_by for root in list(self._models.roots.values())):
            return []
        used = list(used)
        known = (*self._models.parameters(), *used)
        found: list[Tensor] = [each for each in known if type(each) is Parameter and each.requires_grad]
        found += parameters_of(self._models.optimizers())
        if others := {id(each) for each in used if not isinstance(each, Parameter)} - self.coordinates:
            found += [leaf for _, _, held, leaf in self._attributes() if id(held) in others]
        return [each for each in {id(each): each for each in found}.values() if can_be_sampled(each)]

    def describe(self, tensors: list[Tensor], optimizers: list[Optimizer]) -> list[Weight]:
        models = self._models
        owners: dict[int, tuple[str, Module]] = {
            id(leaf): (name, module) for name, module, _, leaf in self._attributes()
        }
        places: dict[int, Place] = {}
        for module, name, tensor, place in models.defined_parameters():
            owners[id(tensor)], places[id(tensor)] = (f"{models.path_of(module)}.{name}".lstrip("."), module), place
        for path, module in self._modules():
            for name, each in internals.own_parameters(module).items():
                owners[id(each)] = (f"{path}.{name}".lstrip("."), module)
        slots = {
            id(each): (name, (root.parameter_set, position))
            for root in list(models.roots.values())
            for position, (name, each) in enumerate(zip(root.parameter_names, root.parameters(), strict=True))
        }
        paths = {key: path for root in list(models.roots.values()) for key, path in root.paths.items()}
        holders = {id(each): index for index, holder in enumerate(optimizers) for each in parameters_of([holder])}
        weights = []
        for tensor in tensors:
            key, shape = id(tensor), shape_of(tensor)
            name, owner = owners.get(key, (f"a tensor of shape {list(shape)}", None))
            name, slot = slots.get(key, (name, None))
            path = "" if owner is None else paths.get(id(owner)) or models.path_of(owner) or type(owner).__name__
            # A copied module's parameters were made by no line of their own.
            built = models.definitions.site_of(owner) if owner is not None and slot else None
            site = self._sites.site(places[key]).id if key in places else built
            is_training = owner is None or owner.training
            weights.append(Weight(name, path, dtype_name(tensor), shape, site, slot, holders.get(key), is_training))
        return weights

    def _modules(self) -> Iterator[tuple[str, Module]]:
        for root in list(self._models.roots.values()):
            if (module := root.module()) is not None:
                inner = internals.wrapped_module(module)
                yield from inner.named_modules(prefix=self._models.path_of(inner))

    def _attributes(self) -> Iterator[tuple[str, Module, Tensor, Tensor]]:
        """What a module holds as a plain attribute, with the leaf that its gradient goes to."""
        for path, module in self._modules():
            for name, each in vars(module).items():
                if type(each) is Tensor and each.requires_grad and (leaf := leaf_behind(each)) is not None:
                    yield f"{path}.{name}".lstrip("."), module, each, leaf


def leaf_behind(tensor: Tensor) -> Tensor | None:
    """`nn.Parameter(...).to(dtype)` is no parameter, and is one call away from the leaf."""
    if internals.is_leaf(tensor):
        return tensor
    with suppress(AttributeError, ValueError):
        [node] = [each for each, _ in internals.node_of(tensor).next_functions if each is not None]
        return node.variable  # type: ignore[no-any-return]
    return None
