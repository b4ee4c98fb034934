"""A call for each path through the kernels. Each is made on `fused_ce`, and again on the oracle."""

import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .inputs import Inputs

Api = ModuleType | SimpleNamespace
Outputs = Tensor | tuple[Tensor, ...]
Call = Callable[[Api, Inputs], Outputs]
FP32 = torch.float32


class Loss(NamedTuple):
    name: str
    call: Call
    two_pass: bool = False
    linear: bool = False
    sharded: bool = False
    relative_outputs: bool = False  # held to their own size, however small
    relative_gradients: bool = False


def _cross_entropy(
    api: Api, i: Inputs, x: Tensor | None = None, target: Tensor | None = None, **options: object
) -> Tensor:
    x, target = i.logits() if x is None else x, i.target() if target is None else target
    return api.cross_entropy(x, target, dim=i.dim, out_dtype=FP32, **options)


def _masked_classes(api: Api, i: Inputs) -> Tensor:
    x = i.logits()
    hidden = (x < -3) & (x < x.amax(i.dim, keepdim=True))
    return _cross_entropy(api, i, x.masked_fill(hidden, -torch.inf), reduction="none")


def _learnt_guess(api: Api, i: Inputs) -> Tensor:
    criterion = api.CrossEntropyLoss(dim=i.dim, out_dtype=FP32, expected_grad="auto")
    x, target = i.logits(), i.target()
    first = criterion(x, target)
    torch.autograd.grad(first, x, i.upstream(first))
    return criterion(x, target)


def _capped_stats(api: Api, i: Inputs, temperature: float = 1.0) -> Outputs:
    options = {"logit_scale": 0.5, "softcap": 5.0, "temperature": temperature}
    stats = api.token_stats(i.logits(), i.target(), dim=i.dim, **options)
    return stats.log_prob, stats.entropy, stats.logsumexp  # rounding may tie the capped maxima


def _divergence(beta: float, teacher_requires_grad: bool) -> Call:
    def call(api: Api, i: Inputs) -> Tensor:
        options = (
            {"temperature": 2.0, "reduction": "none"}
            if teacher_requires_grad
            else {"mask": i.mask()}
        )
        pair = i.logits(), i.logits(teacher_requires_grad)
        return api.kl_div_with_logits(*pair, dim=i.dim, beta=beta, **options)

    return call


def _linear(api: Api, i: Inputs, **options: object) -> Tensor:
    inputs = *i.head(), i.target()
    return api.linear_cross_entropy(*inputs, chunk_size=i.chunk_size, out_dtype=FP32, **options)


def _linear_divergence(beta: float, **options: object) -> Call:
    return lambda api, i: api.linear_kl_div(
        *i.head(),
        *i.head(requires_grad=False),
        beta=beta,
        mask=i.mask(),
        chunk_size=i.chunk_size,
        **options,
    )


def _linear_with_stats(api: Api, i: Inputs) -> Outputs:
    options = {"chunk_size": i.chunk_size, "out_dtype": FP32, "return_stats": True}
    loss, stats = api.linear_cross_entropy(*i.head(), i.target(), **options)
    return loss, *stats


def one_shard(loss: Callable[..., Any], i: Inputs) -> Callable[..., Any]:
    return functools.partial(loss, vocab_start=0, vocab_size=i.classes)


def _sharded(api: Api, i: Inputs) -> Tensor:
    loss = one_shard(api.distributed.vocab_parallel_cross_entropy, i)
    return loss(i.logits(), i.target(), label_smoothing=0.1, out_dtype=FP32)


def _sharded_linear(api: Api, i: Inputs) -> Tensor:
    loss = one_shard(api.distributed.vocab_parallel_linear_cross_entropy, i)
    return loss(*i.head(), i.target(), chunk_size=i.chunk_size, out_dtype=FP32)


def _sharded_stats(api: Api, i: Inputs, several: tuple[int, ...] = ()) -> Outputs:
    stats = one_shard(api.distributed.vocab_parallel_token_stats, i)
    return stats(i.logits(), i.target(*several), temperature=0.7)


def _sharded_linear_stats(api: Api, i: Inputs, several: tuple[int, ...] = ()) -> Outputs:
    stats = one_shard(api.distributed.vocab_parallel_linear_token_stats, i)
    return stats(*i.head(), i.target(*several), chunk_size=i.chunk_size)


_BETAS = {"KL": 0.0, "reverse KL": 1.0, "Jensen-Shannon": 0.3}
PLAIN = Loss("plain", _cross_entropy)
TWO_PASS = Loss(
    "two-pass", lambda api, i: _cross_entropy(api, i, expected_grad=float(i.count)), two_pass=True
)
# One for each kernel that a launch table governs.
EACH_KERNEL = [
    TWO_PASS,
    PLAIN,
    Loss(
        "two-pass soft cap",
        lambda api, i: _cross_entropy(api, i, softcap=5.0, expected_grad=float(i.count)),
        two_pass=True,
    ),
    Loss(
        "two-pass smoothing",
        lambda api, i: _cross_entropy(api, i, label_smoothing=0.1, expected_grad=float(i.count)),
        two_pass=True,
    ),
    Loss("soft cap", lambda api, i: _cross_entropy(api, i, logit_scale=0.7, softcap=5.0)),
    Loss("probabilities", lambda api, i: _cross_entropy(api, i, target=i.probabilities())),
    Loss("token_stats", lambda api, i: api.token_stats(i.logits(), i.target(), dim=i.dim)),
    *(Loss(f"masked {name}", _divergence(beta, False)) for name, beta in _BETAS.items()),
]
FROM_LOGITS = [
    *EACH_KERNEL,
    Loss(
        "unreduced",
        lambda api, i: _cross_entropy(api, i, weight=i.class_weight(), reduction="none"),
    ),
    Loss(
        "wrong guess", lambda api, i: _cross_entropy(api, i, denominator=i.count, expected_grad=0.5)
    ),
    Loss("learnt guess", _learnt_guess),
    Loss(
        "in place", lambda api, i: _cross_entropy(api, i, i.logits().clone(), inplace_backward=True)
    ),
    Loss("classes at -inf", _masked_classes),
    Loss("sample_weight", lambda api, i: _cross_entropy(api, i, sample_weight=i.sample_weight())),
    Loss(
        "smoothing and z-loss",
        lambda api, i: _cross_entropy(
            api, i, weight=i.class_weight(), label_smoothing=0.2, z_loss=0.01
        ),
    ),
    Loss(
        "float32 probabilities",
        lambda api, i: _cross_entropy(
            api, i, target=i.probabilities(FP32), expected_grad=float(i.count)
        ),
    ),
    Loss("capped token_stats", _capped_stats),
    Loss("token_stats at a temperature", functools.partial(_capped_stats, temperature=0.7)),
    Loss("K targets", lambda api, i: api.token_stats(i.logits(), i.target(3), dim=i.dim)),
    *(
        Loss(f"{name} with both gradients", _divergence(beta, True))
        for name, beta in _BETAS.items()
    ),
]
FROM_HIDDEN_STATES = [
    Loss(name, call, linear=True)
    for name, call in {
        "linear": _linear,
        "linear unreduced": lambda api, i: _linear(api, i, reduction="none", softcap=5.0),
        "linear with float32 logits": lambda api, i: _linear(
            api, i, logits_dtype=FP32, sample_weight=i.sample_weight()
        ),
        "linear with return_stats": _linear_with_stats,
        "linear_token_stats": lambda api, i: api.linear_token_stats(
            *i.head(), i.target(), chunk_size=i.chunk_size
        ),
        "linear K targets at a temperature": lambda api, i: api.linear_token_stats(
            *i.head(), i.target(3), temperature=0.7, chunk_size=i.chunk_size
        ),
        "linear_token_stats with a frozen head": lambda api, i: (
            api.linear_token_stats(
                *i.head(frozen=True), i.target(), chunk_size=i.chunk_size
            ).log_prob
        ),
        **{f"linear {name}": _linear_divergence(beta) for name, beta in _BETAS.items()},
        "linear capped KL": _linear_divergence(0.0, softcap=5.0, target_softcap=8.0),
    }.items()
]
SHARDED = [
    Loss("sharded", _sharded, sharded=True),
    Loss("sharded linear", _sharded_linear, linear=True, sharded=True),
    Loss("sharded token_stats", _sharded_stats, sharded=True),
    Loss("sharded K targets", functools.partial(_sharded_stats, several=(3,)), sharded=True),
    Loss("sharded linear_token_stats", _sharded_linear_stats, linear=True, sharded=True),
    Loss(
        "sharded linear K targets",
        functools.partial(_sharded_linear_stats, several=(3,)),
        linear=True,
        sharded=True,
    ),
]
