"""Small steps through the modules, where the fixed cost of a call is what is timed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import CrossEntropyLoss, _oracle
from .contenders import Contenders, eager
from .machine import Machine
from .measure import Case, Contender, Inputs, Loss, in_float64, label

_USUAL = (128, 10)
_BURSTS = 15


def _fused(**options: Any) -> Contender:
    return Contender(lambda: CrossEntropyLoss(**options))


def _case(
    machine: Machine,
    contenders: Contenders,
    note: str = "",
    shape: tuple[int, ...] = _USUAL,
    dtype: torch.dtype = torch.float32,
    view: Callable[[Tensor], Tensor] = lambda logits: logits,
    soft: bool = False,
    **options: Any,
) -> Case:
    """The classes come last. `options` are those of the right answer."""

    def make_inputs() -> Inputs:
        x = view(3 * torch.randn(shape, dtype=dtype, device=machine.device))
        indices = torch.randint(shape[-1], shape[:-1], device=machine.device)
        return x.requires_grad_(), torch.randn_like(x).softmax(-1) if soft else indices

    exact = functools.partial(_oracle.cross_entropy, dim=-1, **options)
    return Case(
        "small",
        label(shape, dtype, note),
        torch.Size(shape[:-1]).numel(),
        make_inputs,
        functools.partial(in_float64, exact),
        contenders,
        bound_by_memory=False,
        bursts=max(1, _BURSTS // machine.shrink),
    )


def _both(**options: Any) -> Contenders:
    return {"fused": _fused(**options)} | eager(nn.CrossEntropyLoss(**options))


def _then_mean(criterion: Loss) -> Loss:
    return lambda logits, target: criterion(logits, target).mean()


def small(machine: Machine) -> Iterator[Case]:
    case, stock = functools.partial(_case, machine), nn.CrossEntropyLoss()
    guesses = {
        "fused two-pass": _fused(expected_grad=1.0),
        "fused auto": _fused(expected_grad="auto"),
    }
    yield case(_both() | guesses)
    yield case(_both(), shape=(32, 2))

    weight = torch.linspace(0.5, 2, _USUAL[1], device=machine.device)
    yield case(_both(weight=weight), "class weights", weight=weight.double())
    yield case(_both(), "soft targets", soft=True)
    yield case(_both(label_smoothing=0.1), "label smoothing", label_smoothing=0.1)

    unreduced = {"fused": Contender(lambda: _then_mean(CrossEntropyLoss(reduction="none")))}
    unreduced |= eager(_then_mean(nn.CrossEntropyLoss(reduction="none")))
    yield case(unreduced, 'reduction="none"')

    flattening = eager(lambda logits, target: stock(logits.flatten(0, 1), target.flatten()))
    yield case({"fused": _fused(dim=-1)} | flattening, "dim=-1", shape=(8, 16, 10))
    yield case(_both(), "transposed", view=lambda logits: logits.T.contiguous().T)
    yield case(_both(), dtype=torch.bfloat16)
