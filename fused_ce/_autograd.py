"""What every autograd function here shares: when it cannot serve, and what to do then."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from . import _compat

# By exact type: has_torch_function is false for DTensor, and true under set_default_device.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
SUBCLASS_REASON = "tensor subclasses go to torch"


def transform_in_progress() -> str | None:
    """Names a PyTorch feature, now active, that needs to see plain torch operations."""
    if _compat.MISSING:
        return f"this torch lacks {_compat.MISSING[0]}; a newer fused_ce may do without"
    if _compat.is_in_functorch():
        return "torch.func transforms need torch operations"
    if _compat.is_in_forward_ad():
        return "forward-mode AD needs torch operations"
    if torch.jit.is_tracing() or _compat.is_exporting():
        return "a traced or exported program should run without fused_ce"
    return None


def needs_plain_torch(*tensors: object) -> str | None:
    """Why a custom autograd function cannot take these tensors now, if it cannot."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and type(tensor) not in PLAIN_TYPES:
            return SUBCLASS_REASON
    return transform_in_progress()


def needs_gradient(*values: object) -> bool:
    requires = [isinstance(value, Tensor) and value.requires_grad for value in values]
    return any(requires) and is_grad_enabled()


def is_higher_order(upstream: Tensor) -> bool:
    """Whether this backward is itself being differentiated or vectorised."""
    return not is_compiling() and (
        is_grad_enabled()
        or type(upstream) is not Tensor
        or _compat.is_batched(upstream)
        or transform_in_progress() is not None
    )


def differentiate(
    function: Callable[..., Tensor], inputs: dict[str, Tensor], upstream: Tensor
) -> dict[str, Tensor]:
    """The gradients of function(**inputs), themselves differentiable."""

    def value(*tensors: Tensor) -> Tensor:
        found = function(**dict(zip(inputs, tensors, strict=True)))
        return found.reshape(upstream.shape).to(upstream.dtype)

    gradients: Sequence[Tensor]
    if is_compiling() or _compat.is_in_functorch():
        gradients = torch.func.vjp(value, *inputs.values())[1](upstream)
    else:  # torch.func refuses saved-tensor hooks
        again = is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that an input computed from another does not add to that one's gradient.
            aliases = [tensor.view_as(tensor) for tensor in inputs.values()]
            gradients = torch.autograd.grad(value(*aliases), aliases, upstream, create_graph=again)
    return dict(zip(inputs, gradients, strict=True))
