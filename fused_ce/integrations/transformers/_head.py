"""Makes a model's head return a stand-in for its logits, during one step.

Two hooks on the head put its forward under a `TorchFunctionMode`. Its class stays as it is, for
quantisers and for tools that change it in their turn.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._autograd import transform_in_progress
from ..._compat import (
    after_backward,
    is_compiled,
    output_hooks,
    running_node,
    saved_tensor_hooks,
    size_hint,
)
from ..._device import policy_for, product_dtype
from . import _sharding
from ._foreign import has_foreign_hook, is_foreign
from ._form import Form
from ._lazy_logits import PLAIN_TYPES, compute_kept_logits, defer, value_of
from ._step import HeadStep, current_step
from ._tracing import escapes_tracing


def begin_step(model: Any) -> HeadStep:
    classes, heads, holders = find_heads(model)
    foreign = any(is_foreign(module) for module in (model, *holders))
    step = HeadStep(model, foreign, classes, holders)
    # The compiler can assign to a stand-in, or pass it on, without asking it.
    if foreign or escapes_tracing(type(model)):
        step.compiler_cause = (
            "torch.compile could hide from it what this model's code does with them (compile the "
            "model's layers, and not the whole)"
        )
    if not heads:
        step.fall_back("it has no linear head as wide as its vocabulary")
    elif any(has_foreign_hook(module) for head in heads for module in head.modules()):
        step.fall_back("its head has a forward or backward hook")
    elif not step.compiled and any(is_compiled(module) for module in holders):
        step.fall_back("its head is compiled apart from its loss (leave the head uncompiled)")
    elif cause := transform_in_progress():
        step.fall_back(cause)
    else:
        step.heads = heads
        hook_heads([] if step.compiled else heads)  # one may be new: resized, or given an adapter
    return step


def _product(step: HeadStep, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """A stand-in for `linear(hidden, weight, bias)`, or None if that has to be computed."""
    operands = [hidden, weight] if bias is None else [hidden, weight, bias]
    others = [type(each).__name__ for each in operands if type(each) not in PLAIN_TYPES]
    cause = step.compiler_cause if torch.compiler.is_compiling() else None
    if others:
        cause = f"its head computes with a {others[0]}"
    elif torch.is_grad_enabled() != step.grad_enabled:
        cause = "its head runs in an autograd function, or with gradients switched on or off"
    if cause:
        return step.fall_back(cause)
    dtype = product_dtype(hidden)
    if not (
        dtype.is_floating_point
        and hidden.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and all(product_dtype(x) == dtype and x.device == hidden.device for x in operands)
    ):
        return None
    step.deferred = True
    if running_node() is not None:  # a replay, which may stop anywhere
        after_backward(lambda: compute_kept_logits(step))
    step.checkpointed = step.checkpointed or saved_tensor_hooks() != step.saved_hooks
    # Ranks must all choose alike, and an option asks for the linear loss.
    is_free = not (step.in_fsdp_unit or step.in_zero_3 or step.fusion.settings.head_options())
    is_small = is_free and size_hint(hidden.shape[:-1].numel()) <= weight.shape[1]
    # The loss must find the operands as the head did, but the weight is large. An FSDP unit may
    # free it on return. Otherwise a change in place is an error, as it is in stock's backward;
    # where stock would not notice one, a user's own code gets a copy.
    noticed = step.grad_enabled and hidden.requires_grad and weight.dtype == dtype
    copies = step.in_fsdp_unit or (step.foreign and not noticed)
    at_once = copies and is_small and weight.dtype == dtype
    if copies and not at_once:
        weight = weight.to(dtype, copy=True)
    hidden = hidden.clone(memory_format=torch.contiguous_format)
    bias = None if bias is None else bias.to(dtype, copy=True)
    if not torch.compiler.is_compiling():
        weight = weight[...]  # a view outlives `weight.data = ...`
    is_small &= weight.numel() * dtype.itemsize > policy_for(weight.device).least_scratch_bytes
    logits = defer(step, Form(hidden, weight, bias, dtype, dtype, hidden.device, is_small))
    if at_once:
        value_of(logits)
    return logits


def _sizes(module: Any) -> tuple[Any, ...]:
    """A linear layer's outputs and inputs. Its attributes may be wrong, or its weight packed."""
    if not hasattr(module, "out_features"):
        return None, None
    shapes = [_sharding.whole_shape(p) for p in module.parameters() if p.is_floating_point()]
    named = (module.out_features, getattr(module, "in_features", None))
    return named[::-1] if shapes[:1] == [named[::-1]] else named


def find_heads(model: Any) -> tuple[int, list[Any], list[nn.Module]]:
    """The number of classes, the modules that may make logits, and those within or around them."""
    head = model.get_output_embeddings()
    classes, features = _sizes(head)
    outputs, square = classes, classes == features
    if classes is None or square:
        config = model.config.get_text_config(decoder=True)
        classes = getattr(config, "vocab_size", None) or classes or 0
    if head is None or isinstance(head, nn.Embedding) or outputs not in (None, classes):
        # The model names no head, or names a layer that is none.
        roots = [m for m in model.modules() if m is not model and _spans(m, classes)]
    else:
        roots = [head]
    heads, holders = [], []
    for root in roots:
        path = _path_to(root, model)
        if len(path) > 1 and not square and _spans(path[-2], classes):
            root = path[-2]  # it owns the bias, so it may do the product itself
        inner = [m for m in root.modules() if m is not root]
        heads += [root, *(m for m in inner if isinstance(m, nn.Linear) and _spans(m, classes))]
        holders += path + inner
    return classes, heads, holders


def _spans(module: nn.Module, classes: int) -> bool:
    """Whether it is a linear layer with one output for each class, or has a bias for each."""
    if isinstance(module, nn.Linear):
        return _sizes(module)[0] == classes
    return any(_sharding.whole_shape(p) == (classes,) for p in module.parameters(recurse=False))


def _path_to(module: nn.Module, model: nn.Module) -> list[nn.Module]:
    """Breadth first, since a head is near the top of a model that may be very large."""
    paths = [[child] for child in model.children()]
    while paths:
        for path in paths:
            if path[-1] is module:
                return path
        paths = [[*path, child] for path in paths for child in path[-1].children()]
    return []


def hook_heads(heads: list[Any]) -> None:
    for head in heads:
        _sharding.uncover_product(head)
        if _leave_head not in output_hooks(head):
            head.register_forward_pre_hook(_enter_head)
            head.register_forward_hook(_leave_head, prepend=True, always_call=True)


def _enter_head(head: nn.Module, args: Any) -> None:
    step: Any = current_step()
    is_free = isinstance(step, HeadStep) and step.mode is None
    if is_free and any(head is each for each in step.heads):
        step.mode = _DeferringProducts(step, head)
        step.mode.__enter__()


def _leave_head(head: nn.Module, args: Any, output: Any) -> None:
    step = current_step()
    if isinstance(step, HeadStep) and step.mode is not None and step.mode.head is head:
        step.leave_mode()


class _DeferringProducts(TorchFunctionMode):
    """Defers each matrix product that has one column for each class."""

    def __init__(self, step: HeadStep, head: nn.Module) -> None:
        super().__init__()
        self.step, self.head = step, head

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("linear", "matmul", "__matmul__"):
            hidden, weight, bias = _bind_product(*args, **kwargs)
            matrix = isinstance(hidden, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2
            if matrix and weight.shape[0 if name == "linear" else 1] == self.step.classes:
                logits = _product(
                    self.step, hidden, weight if name == "linear" else weight.t(), bias
                )
                if logits is not None:
                    return logits
        return function(*args, **kwargs)


def _bind_product(input: Any, weight: Any = None, bias: Any = None, **others: Any) -> Any:
    """With any other keyword, such as `out`, there is no weight, and so nothing is deferred."""
    return input, None if others else weight, bias
