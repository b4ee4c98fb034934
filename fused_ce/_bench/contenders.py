"""What is compared: our backends and modes, stock torch, and floors of bare work."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._device import in_huge_pages
from .._kernels.choice import use_backend, why_missing
from .machine import Machine
from .measure import Contender, Loss

Contenders = dict[str, Contender]
# One call, to be made on `fused_ce`, on `composed` and on the oracle, which have the same names.
Description = Callable[[Any], Loss]


def calling(name: str, **options: Any) -> Description:
    return lambda api: functools.partial(getattr(api, name), **options)


def policy_loss(log_prob: Tensor, entropy: Tensor | None) -> Tensor:
    return -(log_prob if entropy is None else log_prob + 0.1 * entropy).mean()


def policy_step(name: str, entropy: bool = True) -> Description:
    def loss(api: Any, *inputs: Tensor) -> Tensor:
        stats = getattr(api, name)(*inputs)
        return policy_loss(stats.log_prob, stats.entropy if entropy else None)

    return lambda api: functools.partial(loss, api)


def on_backend(backend: str, function: Loss, device: torch.device) -> Contender:
    def call(*inputs: Tensor) -> object:
        with use_backend(backend):
            return function(*inputs)

    def load() -> Loss:
        if cause := why_missing(backend, device):
            raise ImportError(cause)
        return call

    return Contender(load)


def ours(
    function: Loss,
    machine: Machine,
    *,
    two_pass: bool = False,
    in_place: bool = False,
    triton: bool = True,
) -> Contenders:
    """The backend that the run's header names, its modes, and on a GPU the Triton backend."""
    found = {"fused": Contender(lambda: function)}
    if two_pass:
        guessing = functools.partial(function, expected_grad=1.0)
        found["fused two-pass"] = Contender(lambda: guessing, passes=2)
    if in_place:
        overwriting = functools.partial(function, inplace_backward=True)
        found["fused in place"] = Contender(lambda: overwriting, overwrites=True)
    if triton and machine.gpu and machine.backend != "triton":
        found["fused triton"] = on_backend("triton", function, machine.device)
    return found


def eager(function: Loss, timed: bool = True) -> Contenders:
    return {"eager": Contender(lambda: function, timed=timed)}


def stock(function: Loss) -> Contenders:
    compiled = Contender(lambda: torch.compile(function, dynamic=False), compiles=True)
    return eager(function) | {"compiled": compiled}


def fresh_copy() -> Contenders:
    """What any loss must do that returns a new gradient: read once, and write to fresh memory."""

    def copy(logits: Tensor, target: Tensor) -> None:
        in_huge_pages(torch.empty_like(logits)).copy_(logits.detach())

    return {"fresh copy": Contender(lambda: copy, passes=2, is_floor=True)}


def bare_gemms(products: int, weight_gradient: bool = True, widened: bool = False) -> Contenders:
    """`products` GEMMs that make logits, then the gradients' GEMMs, all into reused buffers."""

    def load() -> Loss:
        buffers: list[Tensor] = []
        prepared = functools.cache(lambda x: x.float() if widened else x)

        @torch.no_grad()
        def gemms(hidden: Tensor, weight: Tensor, *rest: Tensor) -> None:
            hidden, weight = prepared(hidden), prepared(weight)
            if not buffers:
                shapes = ((len(hidden), len(weight)), hidden.shape, weight.shape)
                buffers.extend(in_huge_pages(hidden.new_empty(shape)) for shape in shapes)
            logits, for_hidden, for_weight = buffers
            for _ in range(products):
                torch.mm(hidden, weight.T, out=logits)
            torch.mm(logits, weight, out=for_hidden)
            if weight_gradient:
                torch.mm(logits.T, hidden, out=for_weight)

        return gemms

    count = {2: "two", 3: "three", 4: "four"}[products + 1 + weight_gradient]
    return {f"{count} GEMMs{' in float32' * widened}": Contender(load, is_floor=True)}
