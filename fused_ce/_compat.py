"""Every private name of torch that fused_ce uses.

If torch has lost one that the kernels' route relies on, it is listed in `MISSING`. Every loss then
runs on plain torch operations, and a fused head computes its logits.
"""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_LARGE = 1 << 14  # taken for a size of which nothing is known
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NamedTuple = TypeVar("_NamedTuple", bound=tuple[Any, ...])
MISSING: list[str] = []

# Kept from before a user, or patch_torch, can put our loss under this name.
stock_cross_entropy = torch.nn.functional.cross_entropy
# The base of torch's losses that take class weights.
WeightedLoss: Any = torch.nn.CrossEntropyLoss.__base__
# The attribute that holds the tensor of which another is a view.
VIEW_BASE = "_base"


def _find(path: str, is_needed: bool = True) -> Any:
    """Failing that, a function that gives None."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.extend([f"torch.{path}"] * is_needed)
        return lambda *arguments: None


is_in_functorch = _find("_C._are_functorch_transforms_active")
is_batched = _find("_C._functorch.is_legacy_batchedtensor")  # as under is_grads_batched=True
allows_hooks = _find("_C._autograd._saved_tensors_hooks_is_enabled", is_needed=False)
_assert_async = _find("_assert_async")
_lazy_clone = _find("_lazy_clone", is_needed=False)
_storage_use_count = _find("_C._storage_Use_Count")
_current_node = _find("_C._current_autograd_node")
_top_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_compile_context = _find("_guards.CompileContext.try_get")
_any_autocast = _find("_C._is_any_autocast_enabled", is_needed=False)
_make_wrapper = _find("Tensor._make_wrapper_subclass")
_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_dispatch_mode_at = _find("_C._get_dispatch_stack_at")
# From a hook in backward: has a function called when that backward ends.
after_backward = _find("autograd.Variable._execution_engine.queue_callback")
# A context in which marking a tensor as changed does not count as a change.
keeping_version = _find("autograd._unsafe_preserve_version_counter")
for _path in ("Tensor._base", "Tensor._version", "Tensor._use_count"):
    _find(_path)
_find("autograd.forward_ad._current_level")
if MISSING:
    warnings.warn(f"this torch lacks {MISSING}, so no kernel runs. Upgrade fused_ce", stacklevel=1)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_in_forward_ad() -> bool:
    return not MISSING and forward_ad._current_level >= 0


def is_exporting() -> bool:
    # Some releases of dynamo take the public call as true under torch.compile too.
    compiler: Any = torch.compiler
    return compiler._is_exporting_flag if _HAS_EXPORT_FLAG else compiler.is_exporting()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails without making the host wait, where torch can."""
    if not MISSING:
        try:
            return _assert_async(condition, message)
        except NotImplementedError:  # MPS before torch 2.13
            pass
    if not condition:
        raise RuntimeError(message)


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def tensors_on_storage(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()
    return _storage_use_count(storage._cdata) - 1  # the object above is one user


def has_detached_alias(tensor: Tensor) -> bool:
    """Of a result of autograd's. Each view holds its base, where a detached tensor does not."""
    root = root_of(tensor)
    return not root.is_leaf and tensors_on_storage(tensor) > root._use_count()


def version_of(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy that shares the memory until either is written. None if torch does not own that."""
    try:
        return _lazy_clone(tensor)
    except RuntimeError:
        return None


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The innermost pair in force, as for offloading. Each non-reentrant checkpoint has its own."""
    return None if is_compiling() else _top_saved_tensor_hooks(False)


def has_saved_tensor_hooks() -> bool:
    return _top_saved_tensor_hooks(False) is not None


def in_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is running its function, for the first time or again."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def allows_mutation() -> bool:
    """Whether `torch.autograd.graph.allow_mutation_on_saved_tensors` is in force."""
    return getattr(torch.autograd.graph, "_allow_mutation_on_saved_tensors_enabled", False)


def running_node() -> Any:
    """The autograd node whose backward this thread is running, if any."""
    return None if is_compiling() else _current_node()


def may_be_in_backward() -> bool:
    return bool(MISSING) or running_node() is not None


def may_autocast(tensor: Tensor) -> bool:
    """False only if autocast is off for this tensor. Asking by the device's name takes longer."""
    return is_compiling() or _any_autocast() is not False or not (tensor.is_cpu or tensor.is_cuda)


def environment_reader(name: str) -> Callable[[], str | None]:
    """`os.environ.get`, which spends a microsecond on exceptions if the variable is not set."""
    data, key = getattr(os.environ, "_data", None), os.environ.encodekey(name)
    return lambda: os.environ.get(name) if data is None or key in data else None


def buffer_of(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, which finds a buffer only after the cost of an AttributeError."""
    buffers: Any = () if is_compiling() else getattr(module, "_buffers", ())
    return buffers[name] if name in buffers else getattr(module, name)


def constant_under_dynamo(function: _Function) -> _Function:
    """As torch.compiler.assume_constant_result, which would add the import of dynamo to ours.

    Should dynamo stop reading the mark, it breaks its graph at the function.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def replace(value: _NamedTuple, /, **changes: Any) -> _NamedTuple:
    """`_replace`, whose result torch 2.11 turns into an empty tuple at a graph break."""
    fields: Any = value
    if is_compiling():
        return type(value)(**{**fields._asdict(), **changes})
    return fields._replace(**changes)


def scripted_as(function: _Function, stand_in: Callable[..., Any]) -> None:
    """Has torch.jit.script compile `stand_in` in the function's place. Eager calls need nothing."""
    function.__prepare_scriptable__ = lambda: stand_in  # type: ignore[attr-defined]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its support for torch.func, which costs several microseconds."""
    if node := getattr(function, "_backward_cls", None):  # spares backward a search for itself
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def bare_call(operator: Callable[..., Any]) -> Callable[..., Any]:
    """An operator without its wrapper in Python."""
    return getattr(operator, "_op", operator)


def group_named(name: str) -> "dist.ProcessGroup | None":
    """An operator takes a process group by its name, and the default one by none."""
    return dist.distributed_c10d._resolve_process_group(name) if name else None  # type: ignore[arg-type]


def output_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that are given a module's output, or that output's gradient."""
    tables = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for table in tables for hook in table.values()]


def remove_forward_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Without their handles, which a copy or a pickle of the module does not have."""
    for kind in ("_forward_hooks", "_forward_pre_hooks"):
        for key in [key for key, hook in getattr(module, kind).items() if unwanted(hook)]:
            for table in (kind, f"{kind}_with_kwargs", f"{kind}_always_called"):
                getattr(module, table, {}).pop(key, None)


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def is_called_by_compiler() -> bool:
    """Whether dynamo itself is running this, as when it inspects an input, and not tracing it."""
    return not torch.compiler.is_dynamo_compiling() and bool(_compile_context())


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch gives its CPU GEMMs in this 16-bit dtype to oneDNN."""
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(_find(f"ops.mkldnn._is_mkldnn_{name}_supported", is_needed=False)())


def cpu_has(extension: str) -> bool:
    """Such as "avx512_bf16". False if that cannot be known."""
    return bool(_find(f"cpu._is_{extension}_supported", is_needed=False)())


def has_dispatch_mode() -> bool:
    """Whether something such as make_fx sees each operation."""
    return _count_dispatch_modes() > 0


def count_flops_with(operator: object, formula: Callable[..., int]) -> None:
    """As `register_flop_formula`, for the counters now active. Its module would import Triton."""
    for level in range(_count_dispatch_modes()):
        counter = getattr(_dispatch_mode_at(level), "counter", None)
        getattr(counter, "flop_registry", {}).setdefault(operator, formula)


def tensor_without_data(kind: type[Tensor], like: Tensor) -> Any:
    """A contiguous `kind`, whose `__torch_dispatch__` stands for its data."""
    return _make_wrapper(kind, like.shape, dtype=like.dtype, device=like.device)


def size_hint(size: int) -> int:
    """A likely value of a size that the compiler has made a symbol, with no guard on it."""
    if not is_compiling():
        return size
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "optimization_hint"):
        return symbolic_shapes.optimization_hint(size, _LARGE)
    return size if symbolic_shapes.has_static_value(size) else _LARGE


def surely(condition: Any) -> bool:
    """False too if it concerns a size that depends on the data, on which no graph can guard."""
    if not is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Sizes that depend on the data are taken as equal, and compared when the graph runs."""
    if not is_compiling() or len(first) != len(second):
        return len(first) == len(second) and first == second
    for size, other in zip(first, second, strict=True):
        if surely(size != other):
            return False
        torch._check(size == other)
    return True


def resolved_options(options: Any, *sizes: Any) -> tuple[int, bool]:
    """For torch's `LinearCrossEntropyOptions`: the rows in its chunks, and whether it sums the
    weight's gradient in float32. `sizes` are N, H and C, the dtype, the device, and whether the
    target holds probabilities."""
    if type(options).__name__ != "LinearCrossEntropyOptions":
        raise TypeError(
            f"options must be torch's LinearCrossEntropyOptions, not {type(options).__name__}"
        )
    known = [max(1, size_hint(size)) for size in sizes[:3]]
    # An older one takes no word of the target.
    chosen = options._adjust(*known, *sizes[3 : options._adjust.__code__.co_argcount - 1])
    return chosen.batch_chunk_size, chosen.acc_policy == "accurate"
