"""Makes a model's head return a stand-in for its logits, during one step.

Two hooks on the head put its forward under a `TorchFunctionMode`. Its class stays as it is, for
quantisers and for tools that change it in their turn.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._autograd import transform_in_progress
from ..._compat import after_backward, output_hooks, running_node, saved_tensor_hooks
from ..._device import product_dtype
from . import _sharding
from ._foreign import has_foreign_hook, is_foreign
from ._lazy_logits import PLAIN_TYPES, LazyLogits, compute, defer, value_of
from ._step import Fusion, Step, current_step
from ._tracing import escapes_tracing


class HeadStep(Step):
    """A step that skips the logits, if it can."""

    def __init__(self, model: Any, fusion: Fusion) -> None:
        self.classes, heads, holders = find_heads(model)
        foreign = any(is_foreign(module) for module in (model, *holders))
        super().__init__(fusion, foreign, fusion.settings.metrics or not model.training)
        self.saved_hooks = saved_tensor_hooks()
        self.in_fsdp_unit = any(_sharding.is_fsdp_unit(module) for module in holders)
        self.in_zero_3 = _sharding.is_zero_3(model)
        # The compiler can assign to a stand-in, or pass it on, without asking it.
        unsafe = foreign or escapes_tracing(type(model))
        self.compiler_cause = _UNDER_THE_COMPILER if unsafe else None
        self.expects_use_after_loss = not self.compiled and fusion.used_logits_after_loss
        self.is_alone = not self.compiled and not fusion.reporter.awaits_backward()

        self.stand_ins: list[weakref.ref[LazyLogits]] = []
        self.mode: _DeferringProducts | None = None  # while a head is running
        self.deferred = self.fell_back = self.used_logits_after_loss = self.checkpointed = False
        cause = _cause_known_beforehand(heads)
        self.heads = [] if cause else heads
        if cause:
            self.fall_back(cause)
        if not self.compiled:
            hook_heads(self.heads)  # one may be new: resized, or given an adapter

    def fall_back(self, cause: str) -> None:
        """Says why the logits are computed after all."""
        if self.fell_back:
            return
        self.fell_back = True
        unused = " and ".join(self.fusion.settings.head_options())
        self.fusion.reporter.warn(
            f"fuse_lm_head computes the logits of {self.fusion.model_name}, because {cause}. The "
            "results are the same, but such a step holds the logits and their gradient in memory, "
            "as with fuse_loss." + (f" It does not apply {unused}." if unused else "")
        )

    def take_first_loss(self) -> bool:
        """Whether no other loss waits for backward. A checkpoint's replay could not tell."""
        is_first, self.is_alone = self.is_alone and saved_tensor_hooks() is None, False
        return is_first

    def living_stand_ins(self) -> list[LazyLogits]:
        return [logits for each in self.stand_ins if (logits := each()) is not None]

    def compute_kept_logits(self) -> None:
        """Stand-ins that outlive the step must not wait until the weight has changed."""
        for logits in self.living_stand_ins():
            compute(logits, "it keeps them beyond its forward")

    def product(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits | None:
        """A stand-in for `linear(hidden, weight, bias)`, or None if that has to be computed."""
        operands = [hidden, weight] if bias is None else [hidden, weight, bias]
        others = [type(each).__name__ for each in operands if type(each) not in PLAIN_TYPES]
        cause = self.compiler_cause if torch.compiler.is_compiling() else None
        if others:
            cause = f"its head computes with a {others[0]}"
        elif torch.is_grad_enabled() != self.grad_enabled:
            cause = "its head runs in an autograd function, or with gradients switched on or off"
        if cause:
            self.fall_back(cause)
            return None
        dtype = product_dtype(hidden)
        regular = (
            dtype.is_floating_point
            and hidden.shape[-1:] == weight.shape[1:]
            and (bias is None or bias.shape == weight.shape[:1])
            and all(
                product_dtype(each) == dtype and each.device == hidden.device for each in operands
            )
        )
        if not regular:
            return None
        self.deferred = True
        if running_node() is not None:  # a replay, which may stop anywhere
            after_backward(self.compute_kept_logits)
        self.checkpointed = self.checkpointed or saved_tensor_hooks() != self.saved_hooks
        # The loss must find the operands as the head did, but the weight is large. An FSDP unit may
        # free it on return. Otherwise a change in place is an error, as it is in stock's backward;
        # where stock would not notice one, a user's own code gets a copy.
        noticed = self.grad_enabled and hidden.requires_grad and weight.dtype == dtype
        copies = self.in_fsdp_unit or (self.foreign and not noticed)
        at_once = copies and self._logits_are_cheaper(hidden, weight, dtype)
        if copies and not at_once:
            weight = weight.to(dtype, copy=True)
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(dtype, copy=True)
        if not torch.compiler.is_compiling():
            weight = weight[...]  # a view outlives `weight.data = ...`
        logits = defer(self, hidden, weight, bias, dtype)
        if at_once:
            value_of(logits)
        return logits

    def _logits_are_cheaper(self, hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
        """Than a copy of the weight that stock does not make. Ranks must all choose alike."""
        if self.in_fsdp_unit or self.in_zero_3 or self.fusion.settings.head_options():
            return False
        return weight.dtype == dtype and hidden.shape[:-1].numel() <= weight.shape[1]

    def leave_mode(self) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
            self.mode = None


_UNDER_THE_COMPILER = (
    "torch.compile could hide from it what this model's code does with them (compile the model's "
    "layers, and not the whole)"
)


def _cause_known_beforehand(heads: list[Any]) -> str | None:
    if not heads:
        return "it has no linear head as wide as its vocabulary"
    if any(has_foreign_hook(module) for head in heads for module in head.modules()):
        return "its head has a forward or backward hook"
    return transform_in_progress()


def find_heads(model: Any) -> tuple[int, list[Any], list[nn.Module]]:
    """The number of classes, the modules that may make logits, and those within or around them."""
    head = model.get_output_embeddings()
    classes = getattr(head, "out_features", None)
    square = classes == getattr(head, "in_features", None)
    if classes is None or square:
        config = model.config.get_text_config(decoder=True)
        classes = getattr(config, "vocab_size", None) or classes or 0
    if (
        head is None
        or isinstance(head, nn.Embedding)
        or getattr(head, "out_features", classes) != classes
    ):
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
        return module.out_features == classes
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
    step = current_step()
    if (
        isinstance(step, HeadStep)
        and step.mode is None
        and any(head is each for each in step.heads)
    ):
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
                logits = self.step.product(hidden, weight if name == "linear" else weight.t(), bias)
                if logits is not None:
                    return logits
        return function(*args, **kwargs)


def _bind_product(input: Any, weight: Any = None, bias: Any = None, **others: Any) -> Any:
    """With any other keyword, such as `out`, there is no weight, and so nothing is deferred."""
    return input, None if others else weight, bias
