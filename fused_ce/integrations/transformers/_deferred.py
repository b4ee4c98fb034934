"""Makes a model's head return a stand-in for its logits, during one step."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._lazy_logits import LazyLogits
from ._step import KEEP_LOGITS, Step
from ._subclass import change_class, subclass


class HeadStep(Step):
    def __init__(self, model: Any, options: dict[str, float]) -> None:
        super().__init__("fuse_lm_head", type(model), options)
        self.classes, self.heads, holders = find_heads(model)
        self.grad_enabled = torch.is_grad_enabled()
        # An FSDP unit may free its weights as soon as it returns, which is before the loss.
        self.copies = any(_is_fsdp_unit(module) for module in holders)

    def defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        if not torch.compiler.is_compiling() and type(weight) not in (Tensor, nn.Parameter):
            self.refuse(f"its head's weight is a {type(weight).__name__}", KEEP_LOGITS)
        if self.grad_enabled != torch.is_grad_enabled():
            self.refuse("it runs its head with gradients switched on or off", KEEP_LOGITS)
        if self.copies:
            hidden, weight = hidden.clone(), weight.clone()
            bias = None if bias is None else bias.clone()
        return LazyLogits.of(hidden, weight, bias, self)

    def reach(self) -> None:
        super().reach()
        # DeepSpeed ZeRO-3 notices a parameter that is read outside its module. From then on it
        # gathers it for the module that computes the loss, in forward and in backward.
        for head in self.heads:
            for module in head.modules():
                for name, _ in module.named_parameters(recurse=False):
                    getattr(module, name)


def _is_fsdp_unit(module: nn.Module) -> bool:
    # By name, since importing FSDP is slow, and not every build of torch has it.
    names = ("FSDPModule", "FullyShardedDataParallel")
    return any(kind.__name__ in names for kind in type(module).__mro__)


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
    return any(p.shape == (classes,) for p in module.parameters(recurse=False))


def _path_to(module: nn.Module, model: nn.Module) -> list[nn.Module]:
    """Breadth first, since a head is near the top of a model that may be very large."""
    paths = [[child] for child in model.children()]
    while paths:
        for path in paths:
            if path[-1] is module:
                return path
        paths = [[*path, child] for path in paths for child in path[-1].children()]
    return []


class DeferringLinear(nn.Linear):
    """An ordinary linear layer, except while a fused model's step is under way."""

    fused_step: HeadStep | None = None

    def forward(self, input: Tensor) -> Any:
        if self.fused_step is None:
            return super().forward(input)
        return self.fused_step.defer(input, self.weight, self.bias)


class _DeferringProducts(TorchFunctionMode):
    """Defers each matrix product that has one column for each class."""

    def __init__(self, step: HeadStep) -> None:
        super().__init__()
        self.step = step

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, step = function.__name__, kwargs or {}, self.step
        # Gradients are off inside an autograd function, such as a quantised layer's.
        if name in ("linear", "matmul") and torch.is_grad_enabled() == step.grad_enabled:
            hidden, weight, bias = _bind_product(*args, **kwargs)
            if isinstance(hidden, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2:
                weight = weight if name == "linear" else weight.t()
                if weight.shape[0] == step.classes:
                    return step.defer(hidden, weight, bias)
        return function(*args, **kwargs)


def _bind_product(input: Any, weight: Any = None, bias: Any = None, **others: Any) -> Any:
    """With any other keyword, such as `out`, there is no weight, and so nothing is deferred."""
    return input, None if others else weight, bias


def _new_deferring(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_deferring_class(base))


@functools.cache
def _deferring_class(base: Any) -> Any:
    if base is nn.Linear:
        return DeferringLinear

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fused_step is None:
            return base.forward(self, *args, **kwargs)
        if base.forward is nn.Linear.forward:
            return self.fused_step.defer(*args, *kwargs.values(), self.weight, self.bias)
        with _DeferringProducts(self.fused_step):
            return base.forward(self, *args, **kwargs)

    return subclass(
        base, _new_deferring, forward=functools.wraps(base.forward)(forward), fused_step=None
    )


def is_deferring(head: nn.Module) -> bool:
    return hasattr(type(head), "fused_step")


def make_deferring(head: Any) -> None:
    if not is_deferring(head):
        change_class(head, _deferring_class(head.__class__))
