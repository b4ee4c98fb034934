"""Ways to differentiate a function, each as `transform(function, x)`."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

# torch 2.16 has no TorchScript.
HAS_JIT = hasattr(torch.jit, "script")
needs_jit = pytest.mark.skipif(not HAS_JIT, reason="this torch has no torch.jit.script")


def with_jit(*values):
    return [pytest.param(value, marks=needs_jit) for value in values]


def gradient_penalty(f, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(f(x) ** 2, x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def dual_tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def checkpointed(f, x, reentrant):
    x = x.clone().requires_grad_()
    checkpoint(lambda x: f(x.sin()), x, use_reentrant=reentrant).backward()
    return x.grad


def scaled_in_place_and_run_twice(f, x):
    x = x.clone().requires_grad_()
    loss = f(x)
    loss *= 3
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad


def vmapped_backward(f, x):
    x = x.clone().requires_grad_()
    loss = f(x)
    return torch.vmap(lambda v: torch.autograd.grad(loss, x, v))(x.detach()[0, :, 0])


functional = torch.autograd.functional


TRANSFORMS = {
    "double backward": gradient_penalty,
    "hessian": lambda f, x: functional.hessian(f, x),
    "vectorised hessian": lambda f, x: functional.hessian(f, x, vectorize=True),
    "vectorised jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "jvp by double backward": lambda f, x: functional.jvp(f, x, x.cos()),
    "vmapped backward": vmapped_backward,
    "forward mode": dual_tangent,
    "func.grad": lambda f, x: torch.func.grad(f)(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "func.hessian": lambda f, x: torch.func.hessian(f)(x),
    "func.vmap": lambda f, x: torch.vmap(torch.func.grad(f))(torch.stack([x, -x])),
    "checkpoint": lambda f, x: checkpointed(f, x, False),
    "reentrant checkpoint": lambda f, x: checkpointed(f, x, True),
    "retain_graph": scaled_in_place_and_run_twice,
    "inference_mode": lambda f, x: torch.inference_mode()(lambda: f(x.clone()))(),
    "trace": lambda f, x: torch.jit.trace(f, x)(-x),
}
if not HAS_JIT:
    del TRANSFORMS["trace"]
