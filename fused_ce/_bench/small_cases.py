"""Small steps through the modules, where the fixed cost of a call is what is timed."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import CrossEntropyLoss, _oracle
from .contenders import Contenders, eager
from .logits_cases import logits_case
from .machine import Machine
from .measure import Case, Contender, Loss

_USUAL = (128, 10)
_BURSTS = 15


def _fused(**options: Any) -> Contender:
    return Contender(lambda: CrossEntropyLoss(**options))


def _both(**options: Any) -> Contenders:
    return {"fused": _fused(**options)} | eager(nn.CrossEntropyLoss(**options))


def _then_mean(criterion: Loss) -> Loss:
    return lambda logits, target: criterion(logits, target).mean()


def small(machine: Machine) -> Iterator[Case]:
    def case(contenders: Contenders, note: str = "", options: Any = None, **inputs: Any) -> Case:
        """The classes come last. `options` are those of the right answer."""
        exact = functools.partial(_oracle.cross_entropy, dim=-1, **options or {})
        inputs = {"shape": _USUAL, "dtype": torch.float32, "dim": -1, "exact": exact, **inputs}
        found = logits_case(
            "small", replace(machine, shrink=1), contenders=contenders, note=note, **inputs
        )
        return replace(found, bound_by_memory=False, bursts=max(1, _BURSTS // machine.shrink))

    stock = nn.CrossEntropyLoss()
    guesses = {
        "fused two-pass": _fused(expected_grad=1.0),
        "fused auto": _fused(expected_grad="auto"),
    }
    yield case(_both() | guesses)
    yield case(_both(), shape=(32, 2))

    weight = torch.linspace(0.5, 2, _USUAL[1], device=machine.device)
    yield case(_both(weight=weight), "class weights", {"weight": weight.double()})
    yield case(_both(), "soft targets", second=lambda z: z.softmax(-1))
    yield case(_both(label_smoothing=0.1), "label smoothing", {"label_smoothing": 0.1})

    unreduced = {"fused": Contender(lambda: _then_mean(CrossEntropyLoss(reduction="none")))}
    unreduced |= eager(_then_mean(nn.CrossEntropyLoss(reduction="none")))
    yield case(unreduced, 'reduction="none"')

    flattening = eager(lambda logits, target: stock(logits.flatten(0, 1), target.flatten()))
    yield case({"fused": _fused(dim=-1)} | flattening, "dim=-1", shape=(8, 16, 10))
    yield case(_both(), "transposed", layout=lambda logits: logits.T.contiguous().T)
    yield case(_both(), dtype=torch.bfloat16)
