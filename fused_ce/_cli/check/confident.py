"""Calls on rows whose target is far ahead, where the loss and its gradient are nearly 0."""

import functools

from torch import Tensor

from .inputs import Inputs
from .losses import CHUNK, FP32, Api, Call, Loss, one_shard


def _rows(i: Inputs) -> tuple[Tensor, Tensor]:
    target = i.target()
    return i.logits(confident_of=target), target


def _unreduced(api: Api, i: Inputs, **options: object) -> Tensor:
    return api.cross_entropy(*_rows(i), dim=i.dim, reduction="none", out_dtype=FP32, **options)


def _two_pass(api: Api, i: Inputs) -> Tensor:
    return api.cross_entropy(*_rows(i), dim=i.dim, out_dtype=FP32, expected_grad=float(i.count))


def _in_place(api: Api, i: Inputs) -> Tensor:
    x, target = _rows(i)
    options = {"weight": i.class_weight(), "inplace_backward": True, "out_dtype": FP32}
    return api.cross_entropy(x.clone(), target, dim=i.dim, **options)


def _log_prob(api: Api, i: Inputs) -> Tensor:
    return api.token_stats(*_rows(i), dim=i.dim).log_prob


def _linear(api: Api, i: Inputs, sharded: bool = False, reduction: str = "mean") -> Tensor:
    inputs, bias = i.confident_head()
    loss = api.linear_cross_entropy
    if sharded:
        loss = one_shard(api.distributed.vocab_parallel_linear_cross_entropy, i)
    return loss(*inputs, linear_bias=bias, reduction=reduction, chunk_size=CHUNK, out_dtype=FP32)


def _sharded(api: Api, i: Inputs) -> Tensor:
    loss = one_shard(api.distributed.vocab_parallel_cross_entropy, i)
    return loss(*_rows(i), reduction="none", out_dtype=FP32)


def _loss(name: str, call: Call, **kind: bool) -> Loss:
    return Loss(f"confident {name}", call, relative_outputs=True, relative_gradients=True, **kind)


FROM_LOGITS = [
    _loss("unreduced", _unreduced),
    _loss("two-pass", _two_pass, two_pass=True),
    _loss("in place", _in_place),
    _loss("token_stats", _log_prob),
    # The cap's slope is a difference of nearly equal numbers there, so only the loss is exact.
    Loss("confident soft cap", functools.partial(_unreduced, softcap=30.0), relative_outputs=True),
]
FROM_HIDDEN_STATES = [
    _loss("linear", _linear, linear=True),
    _loss("linear unreduced", functools.partial(_linear, reduction="none"), linear=True),
]
SHARDED = [
    _loss("sharded", _sharded, sharded=True),
    _loss("sharded linear", functools.partial(_linear, sharded=True), linear=True, sharded=True),
]
