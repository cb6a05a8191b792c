"""A case and its data in a safetensors file. The file names no code: whoever reruns it names the functions."""

import base64
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from probe_lsp.checking import layouts, values
from probe_lsp.checking.cases import Case, TensorCase
from probe_lsp.checking.subject import Subject
from probe_lsp.errors import OptionError
from probe_lsp.numerics.flat import dtype_name

_KEY = "probe.case"


def save_case(case: Case, path: Path) -> None:
    data = {
        each.name: torch.view_as_real(tensor) if tensor.is_complex() else tensor
        for each, tensor in zip(case.tensors, case.data(), strict=True)
    }
    with path.open("xb") as file:
        file.write(save(data, {_KEY: base64.b64encode(msgspec.msgpack.encode(case)).decode()}))


def load_case(path: Path, subject: Subject) -> tuple[Case, list[Tensor]]:
    if not path.is_file():
        raise OptionError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            case = msgspec.msgpack.decode(base64.b64decode((file.metadata() or {})[_KEY]), type=Case)
            data = [_checked(each, file.get_tensor(each.name)) for each in case.tensors]
        if case.gradient_layout not in layouts.GRADIENT_LAYOUTS or not 0 <= case.seed < 1 << 62:
            raise ValueError("its layout or seed is unknown")
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise OptionError(f"{path} is not a case that probe check saved ({error})") from error
    names, allowed = [each.name for each in case.tensors], subject.tensors + subject.optional_tensors
    allowed += subject.numbers_by_name
    if not set(subject.tensors) <= set(names) <= set(allowed) or dict(case.options).keys() != subject.options.keys():
        raise OptionError(f"{path} is a case for a function of {', '.join([*names, *dict(case.options)])}")
    for name, spelling in case.options:
        if spelling not in subject.options[name]:
            raise OptionError(f"{path} has {name}={spelling}: give that with --option, as when it was saved")
    return case, data


def _checked(case: TensorCase, tensor: Tensor) -> Tensor:
    tensor = torch.view_as_complex(tensor) if "complex" in case.dtype else tensor
    is_known = case.layout in layouts.LAYOUTS and case.values in values.KINDS and len(case.dims) == len(case.shape)
    if (dtype_name(tensor), tuple(tensor.shape)) != (case.dtype, case.shape) or not is_known:
        raise ValueError(f"{case.name} is not as it is described")
    return tensor
