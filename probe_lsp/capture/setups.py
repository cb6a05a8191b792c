"""How the process, each model and each optimizer stood when first used. Never the environment or the arguments."""

import random
import sys
import weakref
import zlib
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, backends
from torch.nn import Module
from torch.optim import Optimizer

from probe_lsp.capture import ambient
from probe_lsp.capture.models import Models, Root
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.sketcher import random_digest
from probe_lsp.capture.tape import Tape
from probe_lsp.numerics.flat import PLAIN_TYPES, dtype_name, shape_of
from probe_lsp.numerics.spots import read_spots, take_spots
from probe_lsp.numerics.statistics import StatsBatch
from probe_lsp.trace.sketches import InitialTensor, Setup
from probe_lsp.trace.stats import Packed

# Of each kind: some programs make a model or an optimizer in every step.
MOST_SETUPS = 8
MOST_GROUPS = 64
_LIBRARIES = "numpy transformers accelerate lightning peft diffusers timm torchvision deepspeed flash_attn xformers"


class Setups:
    def __init__(self, define: Callable[[Setup], None], models: Models, sites: Sites, tape: Tape) -> None:
        self._define, self._models, self._sites, self._tape = define, models, sites, tape
        self._model_count = 0
        self._optimizers: list[weakref.ref[Optimizer]] = []

    def meet_model(self, root: Root) -> None:
        module = root.module()
        if module is None or not root.parameter_names or self._model_count >= MOST_SETUPS:
            return
        named = zip((*root.parameter_names, *root.buffer_names), (*root.parameters(), *root.buffers()), strict=True)
        tensors = {name: each for name, each in named if each is not None and type(each) in PLAIN_TYPES}
        if not self._model_count:
            device = next((each.device for each in tensors.values()), torch.device("cpu"))
            self._define(Setup("process", "", None, _process_settings(device) | _random_settings()))
        self._model_count += 1
        batch = StatsBatch()
        for each in tensors.values():
            batch.add(each)
        built = self._models.definitions.site_of(module)
        places = {id(tensor): (owner, place) for owner, _, tensor, place in self._models.defined_parameters()}
        described = [
            InitialTensor(name, dtype_name(each), shape_of(each), self._site_of(each, *places.get(id(each), ())))
            for name, each in tensors.items()
        ]
        values = Packed.of([*chain.from_iterable(batch.read())])
        spots = read_spots([*map(take_spots, tensors.values())])
        self._define(Setup("model", root.name, built, {"training": str(module.training)}, described, values, spots))

    def meet_optimizer(self, optimizer: Optimizer) -> None:
        """Called before every step."""
        for known in self._optimizers:
            if known() is optimizer:
                return
        if len(self._optimizers) >= MOST_SETUPS:
            return
        self._optimizers.append(weakref.ref(optimizer))
        groups = optimizer.param_groups[:MOST_GROUPS]
        settings = {
            f"{key} of group {number}" if number else str(key): text
            for number, group in enumerate(groups)
            for key, value in group.items()
            if key != "params" and (text := _hyperparameter(value))
        }
        site = self._models.definitions.site_of(optimizer)
        self._define(Setup("optimizer", type(optimizer).__name__, site, settings))

    def _site_of(self, tensor: Tensor, owner: Module | None = None, definition: Place | None = None) -> int | None:
        write = self._tape.last_write_to(tensor)
        place = definition if not write or self._is_replacement(owner, definition) else write.place
        return self._sites.site(Place(place.user, None)).id if place and place.user else None

    def _is_replacement(self, owner: Module | None, definition: Place | None) -> bool:
        """A parameter put in after construction may share the memory, and so the last write, of the old one."""
        if not definition or not definition.user or definition.user[0].co_name == "__init__":
            return False
        built = self._models.definitions.site_of(owner)
        return (
            built is not None and self._sites.by_id[built].user != self._sites.site(Place(definition.user, None)).user
        )


def _hyperparameter(value: Any) -> str | None:
    if type(value) is Tensor and value.is_cpu and value.numel() == 1:
        value = value.item()
    if type(value) in (list, tuple) and len(value) <= 4:
        parts = [part for each in value if (part := _hyperparameter(each))]
        return f"({', '.join(parts)})" if len(parts) == len(value) else None
    if value is None or type(value) is bool:
        return str(value)
    return f"{value:.7g}" if isinstance(value, int | float) else None


def _process_settings(device: torch.device) -> dict[str, str]:
    autocasts = ambient.current_modes()[2]
    settings: dict[str, object] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "autocast": ", ".join(str(dtype).removeprefix("torch.") for _, dtype in autocasts) or "off",
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "CPU float32 matmul precision": _precision(backends.mkldnn.matmul),  # type: ignore[attr-defined]
        "CUDA float32 matmul precision": _precision(backends.cuda.matmul),
        "cuDNN float32 convolution precision": _precision(backends.cudnn.conv),  # type: ignore[attr-defined]
        "cudnn.benchmark": backends.cudnn.benchmark,
        "cudnn.deterministic": backends.cudnn.deterministic,
        "reduced-precision float16 sums": backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        "reduced-precision bfloat16 sums": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        "flash attention": backends.cuda.flash_sdp_enabled(),
        "memory-efficient attention": backends.cuda.mem_efficient_sdp_enabled(),
    }
    for name in _LIBRARIES.split():
        if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
            settings[name] = version
    return {name: str(value) for name, value in settings.items()}


def _precision(backend: Any) -> str:
    return str(backend.fp32_precision).replace("none", "ieee")


def _random_settings() -> dict[str, str]:
    return {
        "random.seed": str(torch.initial_seed()),
        "random.torch": f"{random_digest():08x}",
        "random.Python": f"{zlib.crc32(repr(random.getstate()).encode()):08x}",
        "random.NumPy": f"{zlib.crc32(repr(np.random.get_state(legacy=False)['state']).encode()):08x}",
    }
