"""The one home of torch's private APIs."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._functorch import apis, eager_transforms
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils.data import _utils as data_utils

_C: Any = torch._C

# Tensors

base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
gradient_hooks: Callable[[torch.Tensor], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", lambda index: 0)
is_transform_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor is strided and has memory of its own that holds its values as they are."""
    return has_storage(tensor) and not (tensor.is_nested or tensor.is_neg() or is_transform_wrapper(tensor))


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor was written in place; 0 for inference tensors, which do not count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def node_of(tensor: torch.Tensor) -> Any:
    """The tensor's `grad_fn`. torch raises when asked that of some views whose base has since been written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_leaf(tensor: torch.Tensor) -> bool:
    """As the attribute, which raises in the same cases. Such a view is no leaf, and has no node either."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def set_version(tensor: torch.Tensor, version: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether Python code, and not memory of its own, stands behind the tensor."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def inner_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The data behind a DTensor or a jagged tensor on this rank."""
    inner = getattr(tensor, "__dict__", {})
    return inner.get("_values", getattr(tensor, "_local_tensor", None))


def take_post_accumulate_hooks(tensor: torch.Tensor) -> Callable[[], None]:
    """Switch off the hooks that run once a leaf's gradient is stored, and return what switches them on again."""
    hooks = tensor._post_accumulate_grad_hooks or {}
    taken = dict(hooks)
    hooks.clear()
    return lambda: hooks.update(taken)


# Modules and optimizers

own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
loss_scale_of: Callable[[Any], torch.Tensor | None] = operator.attrgetter("_scale")
NormWithRunningStats = torch.nn.modules.batchnorm._NormBase


def is_compiled_module(module: torch.nn.Module) -> bool:
    return "dynamo_ctx" in module.__dict__ or module._compiled_call_impl is not None


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module:
    """The user's module inside torch.compile's and data parallelism's wrappers."""
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif "dynamo_ctx" in module.__dict__:
            module = module._orig_mod  # type: ignore[assignment]
        else:
            return module


# Places to patch, as (owner, attribute)

MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
BACKWARD_ENGINE = (torch.autograd, "_engine_run_backward")
TRANSFORMS = [(apis, "vmap_impl", "vmap"), (eager_transforms, "grad_and_value_impl", "grad")]
BATCH_FETCHERS = [(data_utils.fetch._MapDatasetFetcher, "fetch"), (data_utils.fetch._IterableDatasetFetcher, "fetch")]
apply_function: Callable[..., Any] = _C._FunctionBase.__dict__["apply"]
FUNCTION_APPLY = (torch.autograd.Function, "apply")

# Autograd

graph_task_id: Callable[[], int] = _C._current_graph_task_id
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def running_node_number() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else number_of(node)


# Function modes

_function_modes: Callable[[], int] = _C._len_torch_function_stack
_function_mode_at: Callable[[int], object] = _C._get_function_stack_at
_pop_function_mode: Callable[[], object] = _C._pop_torch_function_stack
_push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack
functions_unobserved: Callable[[], Any] = _C.DisableTorchFunction
functions_observed: Callable[[], Any] = _C._EnableTorchFunction


def insert_function_mode(mode: object) -> None:
    """Put a mode under the user's, which they pop blindly, but over the default device's, which must be lowest."""
    if not _function_modes():
        _push_function_mode(mode)
        return
    stack = _replace_function_modes([])
    # `set_default_device` enters its context, which sets this attribute; `with torch.device(...)` only pushes one.
    position = isinstance(stack[0], DeviceContext) and hasattr(stack[0], "old_device")
    _replace_function_modes([*stack[:position], mode, *stack[position:]])


def remove_function_mode(mode: object) -> bool:
    count = _function_modes()
    if count == 1 and _function_mode_at(0) is mode:
        _pop_function_mode()
        return True
    if not count:
        return False
    stack = _replace_function_modes([])
    _replace_function_modes([each for each in stack if each is not mode])
    return _function_modes() < count


def device_modes() -> tuple[object, ...]:
    """The function modes that decide on which device new tensors go."""
    if not (count := _function_modes()):
        return ()
    return tuple([mode for mode in map(_function_mode_at, range(count)) if isinstance(mode, DeviceContext)])


@contextmanager
def function_modes_set_to(modes: Iterable[object]) -> Iterator[None]:
    stack = _replace_function_modes(modes)
    try:
        yield
    finally:
        _replace_function_modes(stack)


def _replace_function_modes(modes: Iterable[object]) -> list[object]:
    old = [_pop_function_mode() for _ in range(_function_modes())]
    for mode in modes:
        _push_function_mode(mode)
    return old[::-1]


# Dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes_suspended = _python_dispatch._disable_current_modes


def _key_set(*names: str) -> Any:
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(_C.DispatchKey, name))
    return keys


_OBSERVERS = _key_set(
    "Python",
    "PythonTLSSnapshot",
    "AutocastCPU",
    "AutocastCUDA",
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    "ADInplaceOrView",
)


class unobserved:
    """Inside, operators go straight to their kernels: no mode, autocast or autograd sees or changes them."""

    __slots__ = ("_functions", "_keys")

    def __enter__(self) -> None:
        self._functions = _C.DisableTorchFunction()
        self._keys = _C._ExcludeDispatchKeyGuard(_OBSERVERS)
        self._functions.__enter__()
        self._keys.__enter__()

    def __exit__(self, *error: object) -> None:
        self._keys.__exit__(*error)
        self._functions.__exit__(*error)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to."""
    schema = op._schema
    # Batch norm updates its running statistics without declaring it.
    undeclared = ("running_mean", "running_var") if "backward" not in schema.name else ()
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write) or argument.name in undeclared
    ]


def operator_name(op: Any) -> tuple[str, str]:
    namespace, _, name = op._schema.name.partition("::")
    return namespace, name


# torch.distributed


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_in(group: Any) -> int:
    """How many this rank has begun; 0 with a backend that does not count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def process_groups() -> dict[str, Any]:
    """This rank's, by the names that all their members know them by."""
    return {name: group for group, name in list(torch.distributed.distributed_c10d._world.pg_names.items())}


def named_arguments(op: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)}


def group_of_collective(arguments: dict[str, Any]) -> Any:
    if "process_group" in arguments:
        return _C._distributed_c10d.ProcessGroup.unbox(arguments["process_group"])
    group = arguments["group_name"]
    return _C._distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group


def name_of_reduction(reduction: Any) -> str:
    return (
        reduction if isinstance(reduction, str) else torch.distributed.ReduceOp.RedOpType(reduction.op()).name.lower()
    )


def finished_work(result: list[torch.Tensor]) -> Any:
    """What a collective returns to be waited on."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def data_parallel_wrapper(module: torch.nn.Module) -> torch.nn.parallel.DistributedDataParallel | None:
    """The one that a call of this module goes through: itself, also if compiled, or the one that is running."""
    kind = torch.nn.parallel.DistributedDataParallel
    inner = module._orig_mod if "dynamo_ctx" in module.__dict__ else module
    return inner if isinstance(inner, kind) else kind._active_ddp_module


# The parameters that DistributedDataParallel made equal at the start, and the hooks that replace its averaging.
replicated_parameters: Callable[[Any], list[torch.Tensor]] = operator.attrgetter("_module_parameters")
communication_hooks: Callable[[Any], list[tuple[Any, Any]]] = operator.attrgetter("_comm_hooks")
allows_uneven_inputs: Callable[[Any], bool] = operator.attrgetter("_join_config.enable")

# FSDP2. A unit is a set of parameters that are gathered together.

_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"


class Shard(NamedTuple):
    """This rank's part of a parameter, and where the whole goes in a forward pass."""

    parameter: torch.Tensor
    dimension: int
    ranks: list[int]
    dtype: torch.dtype
    device: torch.device
    slots: list[tuple[torch.nn.Module, str]]


def _fsdp_states(root: torch.nn.Module) -> list[Any]:
    state = sys.modules.get(f"{_FULLY_SHARD}._fsdp_state")
    return list(dict.fromkeys(filter(None, map(state._get_module_fsdp_state, root.modules())))) if state else []


def _units_of(state: Any) -> list[Any]:
    return list(state._fsdp_param_groups)


def fsdp_units(root: torch.nn.Module) -> list[Any]:
    return [unit for state in _fsdp_states(root) for unit in _units_of(state)]


def shards_of(unit: Any) -> list[Shard] | None:
    """None if gathering them would not give plain tensors, as under tensor parallelism or with float8 weights."""
    shards = []
    for each in unit.fsdp_params:
        if each.is_dtensor or type(each.sharded_param._local_tensor) is not torch.Tensor:
            return None
        group, at = getattr(each.mesh_info, "shard_process_group", None), each._module_info
        ranks = torch.distributed.get_process_group_ranks(group) if group else [torch.distributed.get_rank()]
        slots = [(at.module, at.param_name), *zip(at.shared_modules, at.shared_param_names, strict=True)]
        dtype = (each.sharded_param.is_floating_point() and each.mp_policy.param_dtype) or each.sharded_param.dtype
        shards.append(Shard(each.sharded_param, each.fsdp_placement.dim, ranks, dtype, each.device, slots))
    return shards


def local_gradients(unit: Any) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Each sharded parameter, with the whole gradient that this rank alone computed for it."""
    gathered = ((each.sharded_param, getattr(each, "_unsharded_param", None)) for each in unit.fsdp_params)
    return [(sharded, whole.grad) for sharded, whole in gathered if whole is not None]


def idle_fsdp(root: torch.nn.Module, on_exit: Callable[[Callable[[], object]], None]) -> None:
    """Have FSDP's hooks only cast, as they do for a checkpoint's second forward pass when the weights are there."""
    common = sys.modules[f"{_FULLY_SHARD}._fsdp_common"]
    sharding = sys.modules[f"{_FULLY_SHARD}._fsdp_param"]

    def change(owner: Any, name: str, value: Any) -> None:
        on_exit(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    for state in _fsdp_states(root):
        change(state, "_training_state", common.TrainingState.PRE_BACKWARD)
        waiting = state._modules_to_run_forward
        on_exit(functools.partial(waiting.update, set(waiting)))
        on_exit(waiting.clear)
        for unit in _units_of(state):
            change(unit, "_sharded_state", sharding.ShardedState.UNSHARDED)


# Tracing and compiling

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
_is_jit_tracing = _C._is_tracing
_transforms_active = _C._are_functorch_transforms_active
_dispatch_modes = _C._len_torch_dispatch_stack
_TRACING_MODES = (_C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FUNCTIONAL)
_eval_frame = _C._dynamo.eval_frame


def is_tracing() -> bool:
    """Whether calls are being traced or transformed, so that their tensors are not the program's own."""
    return bool(
        _is_jit_tracing()
        or _transforms_active()
        or torch.compiler.is_compiling()
        or (_dispatch_modes() and any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES))
    )


def is_plain_eager() -> bool:
    """Whether calls are the program's own: not traced, and not made by a backward pass."""
    return graph_task_id() == -1 and not is_tracing()


def is_diverted() -> bool:
    """Whether a module that began as plain eager code is now inside a transform, an export or a graph capture."""
    return bool(_transforms_active() or torch.compiler.is_compiling() or is_capturing_cuda_graph())


def is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda._initialized and _C._cuda_isCurrentStreamCapturing())


_never_compiled: set[CodeType] = set()


def _skip_compiling(code: CodeType, callees: Any) -> None:
    _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, callees))


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep torch.compile away from a function and from all that it calls."""
    _never_compiled.add(function.__code__)
    _skip_compiling(function.__code__, _eval_frame._FrameAction.SKIP)
    return function


def called_while_compiling[Function: Callable[..., Any]](function: Function) -> Function:
    """Have torch.compile call a function as it traces, and leave it out of the graph. This does not import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hide_from_compile(module: ModuleType) -> None:
    """Keep torch.compile away from a module's own code, but not from the user's code that it calls.

    Between a compiled function's graphs, torch.compile takes on every Python frame that starts.
    """
    members = list(vars(module).values())
    members += [each for owner in members if isinstance(owner, type) for each in vars(owner).values()]
    codes = [each.__code__ for each in members if isinstance(each, FunctionType)]
    codes = [code for code in codes if code.co_filename == module.__file__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        if code not in _never_compiled:
            _skip_compiling(code, _eval_frame._FrameAction.DEFAULT)


@contextmanager
def run_eagerly() -> Iterator[None]:
    """Make compiled callables run their Python source, also from inside a compiled region."""
    prior = _eval_frame.set_eval_frame(None)
    try:
        if "torch._dynamo" in sys.modules:
            with torch.compiler.set_stance("force_eager"):
                yield
        else:
            yield
    finally:
        _eval_frame.set_eval_frame(prior)
