"""A recipe as the source of a standalone script.

The recipe is untrusted. Each name in it is checked against a closed set, and each string stays a literal.
"""

import keyword
import math
import re
from collections.abc import Collection, Iterator

from probe_lsp.errors import TraceError
from probe_lsp.trace import pure_functions
from probe_lsp.trace.calls import Call, Given, Input, Items, Made, Named, Recipe, Value

DEEPEST_ARGUMENT = 8
LONGEST_LINE = 500
MOST_LINES_ABOUT = 40
# A tensor that is a view of something far larger is made contiguous.
LARGEST_SPAN = 1 << 26
_ACCELERATORS = ("cuda", "mps", "xpu")

_HEAD = '''"""Shows a fault that probe found, with only torch and safetensors. It exits with 1 if the fault is gone."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
'''
_DESCRIBE = """def describe(name, tensor):
    values = tensor.detach().cpu()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).double()
    finite, bad = values[values.isfinite()], (~values.isfinite()).nonzero()
    span = f" from {finite.min():.6g} to {finite.max():.6g}" if len(finite) else ""
    counts = f" with {values.isnan().sum()} NaN and {values.isinf().sum()} Inf" if len(bad) else ""
    first = f", the first at {bad[0].tolist()}" if bad.numel() else ""
    print(f"{name}: {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{span}{counts}{first}")
    return len(bad)
"""
_VERDICT = """print("reproduced" if reproduced else "not reproduced")
sys.exit(not reproduced)
"""
_JUDGEMENTS = {
    "nonfinite": """results = compute({actual})
reproduced = sum(describe(name, tensor) for name, tensor in results.items()) > 0
""",
    "imprecise": """actual = compute({actual})
exact = compute({exact})
errors = []
for name in actual:
    describe(name, actual[name])
    describe(f"{{name}} in float64", exact[name])
    difference = (actual[name].cpu().to(exact[name].dtype) - exact[name]).where(exact[name].isfinite(), 0)
    size = exact[name].where(exact[name].isfinite(), 0).norm().clamp_min(1e-300)
    errors.append((difference.norm() / size).nan_to_num(float("inf"), float("inf")).item())
    print(f"relative error of the {{name}}: {{errors[-1]:.3g}}")
reproduced = max(errors) > {least_error}
""",
    "nondeterministic": """runs = [compute({actual}) for _ in range(20)]
differing = [run for run in runs if not all(run[name].nan_to_num().equal(runs[0][name].nan_to_num()) for name in run)]
print(f"{{len(differing)}} of {{len(runs)}} runs differ from the first")
reproduced = bool(differing)
""",
}


def script_for(recipe: Recipe, about: list[str], knows_results: bool = True) -> str:
    """`about` is printed first. Raises TraceError for a recipe that asks for anything but pure calls.

    Unless the recipe `knows_results`, a call may return several, of which it means the first.
    """
    return _Script(recipe, knows_results).source(about)


class _Script:
    def __init__(self, recipe: Recipe, knows_results: bool) -> None:
        self._recipe, self._knows_results = recipe, knows_results
        self._names = [f"x{number}" for number in range(len(recipe.inputs))]
        for order, (_, gradient) in enumerate(recipe.gradients):
            if gradient.number < len(self._names):
                self._names[gradient.number] = f"incoming{order}"
        self._is_compared = recipe.claim == "imprecise"
        self._calls_made = 0

    def source(self, about: list[str]) -> str:
        quoted = "".join(f"    {line[:LONGEST_LINE]!r},\n" for line in about[:MOST_LINES_ABOUT])
        body = "".join(f"    {line}\n" for line in self._body())
        parameters = [*self._names, "device", *["widen=False"] * self._is_compared]
        return "\n".join(
            [
                _HEAD,
                f"FINDING = [\n{quoted}]\n\n",
                f"def compute({', '.join(parameters)}):\n{body}\n",
                _DESCRIBE + "\n",
                "".join(f"{line}\n" for line in self._preparation()) + self._judgement() + _VERDICT,
            ]
        )

    def _preparation(self) -> Iterator[str]:
        yield 'print(*FINDING, "", sep="\\n")'
        device = next((each.device for each in self._recipe.inputs if each.device in _ACCELERATORS), None)
        yield f'device = "{device}" if torch.{device}.is_available() else "cpu"' if device else 'device = "cpu"'
        if any("empty" in call.function for call in self._recipe.calls):
            yield "torch.use_deterministic_algorithms(True)  # fills uninitialised memory with NaN"
        yield 'saved = load_file(Path(__file__).with_suffix(".safetensors"))'
        for name, each in zip(self._names, self._recipe.inputs, strict=True):
            yield f"{name} = {_loaded(each, each.key)}.to({_constant(each.dtype, pure_functions.DTYPES)})"
            yield f'describe("{name}", {name})'
        if any(each.exact_key for each in self._recipe.inputs):
            yield "# The tensors saved as exact.N are the inputs as they would be without the earlier calls' rounding."

    def _judgement(self) -> str:
        pairs = list(zip(self._names, self._recipe.inputs, strict=True))
        actual = [*(_placed(name, each) for name, each in pairs), "device"]
        exact = [*(_widened(name, each) for name, each in pairs), '"cpu"', "widen=True"]
        least_error = min(self._recipe.error / 2, 0.5) if self._recipe.error > 0 else 0.0
        return _JUDGEMENTS[self._recipe.claim].format(
            actual=", ".join(actual), exact=", ".join(exact), least_error=f"{least_error:.3g}"
        )

    def _body(self) -> Iterator[str]:
        recipe = self._recipe
        yield "torch.manual_seed(0)"
        if len(recipe.calls) == 1 and pure_functions.is_optimizer(recipe.calls[0].function):
            yield from self._optimizer_step(recipe.calls[0])
            return
        flowing = {gradient.number for _, gradient in recipe.gradients}
        leaves = [
            name
            for number, (name, each) in enumerate(zip(self._names, recipe.inputs, strict=True))
            if recipe.gradients and each.requires_grad and number not in flowing
        ]
        if leaves:
            yield f"leaves = [{', '.join(f'{name}.requires_grad_()' for name in leaves)}]"
            if any(re.search(r"[a-z0-9]_(\.\w+)?$|__(i|set)\w+__$", call.function) for call in recipe.calls):
                yield f"{', '.join(leaves)}, = (leaf.clone() for leaf in leaves)  # a leaf cannot be written to"
        for call in recipe.calls:
            yield from self._call(call)
        if not self._knows_results:
            yield "y0 = y0[0] if isinstance(y0, tuple) else y0"
        if not recipe.gradients:
            yield f'return {{"result": {self._value(recipe.watched)}}}'
            return
        if not leaves:
            raise TraceError("the recorded call has a gradient, but no input that takes one")
        results, gradients = (", ".join(map(self._value, side)) for side in zip(*recipe.gradients, strict=True))
        yield f"gradients = torch.autograd.grad([{results}], leaves, [{gradients}], materialize_grads=True)"
        yield f'return {{f"gradient of {{name}}": each for name, each in zip({leaves!r}, gradients)}}'

    def _call(self, call: Call) -> Iterator[str]:
        if not pure_functions.is_pure(call.function):
            raise TraceError(f"the trace asks for {call.function!r}, which is not one of torch's pure functions")
        line = f"y{self._calls_made} = {call.function}({self._arguments(call)})"
        self._calls_made += 1
        if call.autocast:
            enabled = ", enabled=not widen" * self._is_compared
            yield f"with torch.autocast(device, {_constant(call.autocast, pure_functions.DTYPES)}{enabled}):"
        yield "    " * bool(call.autocast) + line

    def _optimizer_step(self, call: Call) -> Iterator[str]:
        if len(call.args) != 2:
            raise TraceError("the recorded optimizer step is damaged")
        yield f"weight = torch.nn.Parameter({self._value(call.args[0])})"
        yield f"weight.grad = {self._value(call.args[1])}"
        yield f"optimizer = {call.function}([weight], {self._arguments(Call('', (), call.kwargs))})"
        for name, value in self._recipe.optimizer_state:
            yield f"optimizer.state[weight][{name!r}] = {self._value(value)}"
        yield "optimizer.step()"
        yield 'return {"weight": weight} | {k: v for k, v in optimizer.state[weight].items() if torch.is_tensor(v)}'

    def _arguments(self, call: Call) -> str:
        for name, _ in call.kwargs:
            if not (name.isascii() and name.isidentifier()):
                raise TraceError(f"the trace has {name!r} as the name of an argument")
        keywords = (
            f"**{{{name!r}: {self._value(value)}}}" if keyword.iskeyword(name) else f"{name}={self._value(value)}"
            for name, value in dict(call.kwargs).items()
        )
        return ", ".join([*map(self._value, call.args), *keywords])

    def _value(self, value: Value, depth: int = 0) -> str:
        match value:
            case Given(number) if number < len(self._names):
                return self._names[number]
            case Made(call, item) if call < self._calls_made:
                return f"y{call}" if item is None else f"y{call}[{item}]"
            case Named("device" | "..." as name):
                return name
            case Named(name):
                constant = _constant(name, pure_functions.CONSTANTS)
                is_widened = self._is_compared and "float" in name
                return f"torch.float64 if widen else {constant}" if is_widened else constant
            case Items(kind, items) if depth < DEEPEST_ARGUMENT:
                listed = ", ".join(self._value(each, depth + 1) for each in items)
                if kind == "tuple":
                    return f"({listed}{',' * (len(items) == 1)})"
                return f"[{listed}]" if kind == "list" else f"{kind}({listed})"
            case float() if not math.isfinite(value):
                return f'float("{value}")'
            case None | int() | float() | str():
                return repr(value)
        raise TraceError("an argument of the recorded call is damaged")


def _constant(name: str, allowed: Collection[str]) -> str:
    if name not in allowed:
        raise TraceError(f"the trace asks for torch.{name}, which is no constant that probe records")
    return f"torch.{name}"


def _loaded(described: Input, key: str | None) -> str:
    return f"torch.view_as_complex(saved[{key!r}])" if "complex" in described.dtype else f"saved[{key!r}]"


def _placed(name: str, described: Input) -> str:
    """A copy, since a call may write to it, on the device and with the strides that the run's tensor had."""
    device = "device" if described.device in _ACCELERATORS else '"cpu"'
    if strides := described.usable_strides(LARGEST_SPAN):
        return f"{name}.new_empty_strided({name}.shape, {strides!r}, device={device}).copy_({name})"
    return f"{name}.to({device}, copy=True)"


def _widened(name: str, described: Input) -> str:
    start = _loaded(described, described.exact_key) if described.exact_key else name
    if "float" in described.dtype or "complex" in described.dtype:
        return f"{start}.to(torch.{'float64' if 'float' in described.dtype else 'complex128'}, copy=True)"
    return f"{start}.clone()"
