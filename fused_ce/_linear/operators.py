"""The loops as operators, which hide them, their waits and their collectives from the compiler."""

import itertools
import typing
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .._compat import count_flops_with
from .._device import is_autocast
from .._kernels.arguments import Options
from .._kernels.library import Operator
from . import ranking
from .backward import allocate_gradients, run_backward
from .call import Call, Gradients, Kept, Results, Upstream, gradient_dtypes
from .forward import allocate, run_forward

_TYPES = {Tensor: "Tensor", torch.dtype: "ScalarType", str: "str", int: "SymInt", bool: "bool"}


def _schema(records: Iterable[Any], named: bool) -> str:
    def declared(name: str, annotation: Any) -> str:
        kind, *optional = typing.get_args(annotation) or [annotation]
        return _TYPES[kind] + "?" * len(optional) + f" {name}" * named

    return ", ".join(declared(*x) for each in records for x in typing.get_type_hints(each).items())


def _records(kinds: Iterable[Any], fields: Iterable[Any]) -> list[Any]:
    rest = iter(fields)
    return [kind(*itertools.islice(rest, len(kind._fields))) for kind in kinds]


class RecordOperator:
    """Takes and returns named tuples, whose fields are its schema's arguments and results.

    `run` and `fake` take a `Call`, `Options` and the other records, and give a tuple of records.
    `count_features` takes the same, and says by how many features each logit is multiplied.
    """

    def __init__(
        self,
        name: str,
        takes: tuple[Any, ...],
        gives: tuple[Any, ...],
        run: Callable[..., Any],
        fake: Callable[..., Any],
        count_features: Callable[..., int],
    ) -> None:
        def flat(function: Callable[..., Any], options: Options, *fields: Any) -> tuple[Any, ...]:
            call, *others = _records(takes, fields)
            device = call.hidden.device
            # Without autocast, and without autograd, which is on when a traced graph is replayed.
            plain = torch.autocast(device.type, enabled=False) if is_autocast(device) else None
            with plain or nullcontext(), torch.no_grad():
                return tuple(itertools.chain(*function(call, options, *others)))

        def count_flops(options: str, *fields: Any, **_: Any) -> int:
            """As torch counts them, from the shapes: ignored positions too."""
            call, *others = _records(takes, fields)
            return 2 * call.hidden.shape[0] * call.weight.shape[0] * count_features(call, *others)

        self.gives, self.count_flops = gives, count_flops
        self.operator = Operator(
            f"{name}(str options, {_schema(takes, True)}) -> ({_schema(gives, False)})",
            run=lambda *arguments: flat(run, *arguments),
            fake=lambda *arguments: flat(fake, *arguments),
        )

    def __call__(self, call: Call, options: Options, *others: tuple[Any, ...]) -> list[Any]:
        if not torch.compiler.is_compiling():
            count_flops_with(self.operator.overloads, self.count_flops)
        fields = list(self.operator(options, *call, *[x for record in others for x in record]))
        return [kind(*[fields.pop(0) for _ in kind._fields]) for kind in self.gives]


def _features(call: Call, makes_logits: bool, makes_gradients: bool) -> int:
    states = [x.shape[1] for x in (call.hidden, call.teacher_hidden) if x is not None]
    products = call.needs_dhidden + call.needs_dweight
    return makes_logits * sum(states) + makes_gradients * products * states[0]


def _fake_backward(call: Call, options: Options, kept: Kept, upstream: Upstream) -> list[Gradients]:
    call = call._replace(needs_dweight=call.needs_dweight and kept.dweight is None)
    return [allocate_gradients(call, gradient_dtypes(call))]


def _backward_features(call: Call, kept: Kept, upstream: Upstream) -> int:
    is_done = kept.dhidden is not None and upstream.dentropy is None
    return 0 if is_done else _features(call, kept.logits is None, True)


forward = RecordOperator(
    "linear_forward",
    takes=(Call,),
    gives=(Results, Kept),
    run=run_forward,
    fake=allocate,
    count_features=lambda call: _features(call, True, call.keeps == "sums"),
)
backward = RecordOperator(
    "linear_backward",
    takes=(Call, Kept, Upstream),
    gives=(Gradients,),
    run=lambda *arguments: [run_backward(*arguments)],
    fake=_fake_backward,
    count_features=_backward_features,
)
top_k = RecordOperator(
    "linear_top_k",
    takes=(Call, ranking.Wanted),
    gives=(ranking.TopK,),
    run=ranking.run_top_k,
    fake=ranking.allocate,
    count_features=lambda call, wanted: _features(call, True, False),
)
