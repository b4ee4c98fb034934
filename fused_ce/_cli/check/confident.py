"""Calls on rows whose target is far ahead, where the loss and its gradient are nearly 0."""

import functools

import torch
from torch import Tensor

from .inputs import Inputs
from .losses import FP32, Api, Call, Loss, one_shard


def _rows(i: Inputs) -> tuple[Tensor, Tensor]:
    target = i.target()
    return i.logits(confident_of=target), target


def _and_an_ignored_one(target: Tensor) -> Tensor:
    """A second kept target's gradient would hide the first one's."""
    return torch.stack([torch.full_like(target, -100), target], -1)


def _unreduced(api: Api, i: Inputs, **options: object) -> Tensor:
    return api.cross_entropy(*_rows(i), dim=i.dim, reduction="none", out_dtype=FP32, **options)


def _two_pass(api: Api, i: Inputs) -> Tensor:
    return api.cross_entropy(*_rows(i), dim=i.dim, out_dtype=FP32, expected_grad=float(i.count))


def _in_place(api: Api, i: Inputs) -> Tensor:
    x, target = _rows(i)
    options = {"weight": i.class_weight(), "inplace_backward": True, "out_dtype": FP32}
    return api.cross_entropy(x.clone(), target, dim=i.dim, **options)


def _log_prob(api: Api, i: Inputs, several: bool = False) -> Tensor:
    x, target = _rows(i)
    return api.token_stats(
        x, _and_an_ignored_one(target) if several else target, dim=i.dim
    ).log_prob


def _linear(api: Api, i: Inputs, sharded: bool = False, reduction: str = "mean") -> Tensor:
    inputs, bias = i.confident_head()
    loss = api.linear_cross_entropy
    if sharded:
        loss = one_shard(api.distributed.vocab_parallel_linear_cross_entropy, i)
    return loss(
        *inputs, linear_bias=bias, reduction=reduction, chunk_size=i.chunk_size, out_dtype=FP32
    )


def _linear_log_prob(api: Api, i: Inputs, frozen: bool = False, several: bool = False) -> Tensor:
    (*head, target), bias = i.confident_head(frozen)
    target = _and_an_ignored_one(target) if several else target
    return api.linear_token_stats(*head, target, linear_bias=bias, chunk_size=i.chunk_size).log_prob


def _sharded(api: Api, i: Inputs) -> Tensor:
    loss = one_shard(api.distributed.vocab_parallel_cross_entropy, i)
    return loss(*_rows(i), reduction="none", out_dtype=FP32)


def _sharded_log_prob(api: Api, i: Inputs) -> Tensor:
    return one_shard(api.distributed.vocab_parallel_token_stats, i)(*_rows(i)).log_prob


def _loss(name: str, call: Call, **kind: bool) -> Loss:
    return Loss(f"confident {name}", call, relative_outputs=True, relative_gradients=True, **kind)


FROM_LOGITS = [
    _loss("unreduced", _unreduced),
    _loss("two-pass", _two_pass, two_pass=True),
    _loss("in place", _in_place),
    _loss("token_stats", _log_prob),
    _loss("K targets", functools.partial(_log_prob, several=True)),
    # The cap's slope is a difference of nearly equal numbers there, so only the loss is exact.
    Loss("confident soft cap", functools.partial(_unreduced, softcap=30.0), relative_outputs=True),
]
FROM_HIDDEN_STATES = [
    _loss("linear", _linear, linear=True),
    _loss("linear unreduced", functools.partial(_linear, reduction="none"), linear=True),
    _loss("linear_token_stats", _linear_log_prob, linear=True),
    _loss("linear K targets", functools.partial(_linear_log_prob, several=True), linear=True),
    _loss("frozen head", functools.partial(_linear_log_prob, frozen=True), linear=True),
]
SHARDED = [
    _loss("sharded", _sharded, sharded=True),
    _loss("sharded token_stats", _sharded_log_prob, sharded=True),
    _loss("sharded linear", functools.partial(_linear, sharded=True), linear=True, sharded=True),
]
