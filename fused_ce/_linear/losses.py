"""The losses that the chunk loop can run.

Each takes one chunk of logits, and returns its rows' results by their names in LinearResults.
Given an upstream gradient, it also writes the logits' gradient over them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import operators
from .._kernels.arguments import CROSS_ENTROPY, TOKEN_STATS, Chunking, Inputs, Options
from .._logits import several_targets
from .._parallel import exchange

Rows = dict[str, Tensor]


class Loss(NamedTuple):
    run: Callable[[Chunking, Inputs, Options, Tensor | None], Rows]
    # About the most that a logit's gradient can be, for an upstream gradient and a scale of 1.
    steepness: float = 1.0


def report(how: Chunking, inputs: Inputs, options: Options) -> Rows:
    """Token statistics of these columns alone, with the logit at the prediction as a last row."""
    logits, target = inputs.logits, inputs.target
    assert target is not None
    if not logits.numel():
        return {}
    column = target - options.class_offset
    here = (target != options.ignore_index) & (column >= 0) & (column < logits.shape[1])
    own = Options(TOKEN_STATS, logit_scale=options.logit_scale, softcap=options.softcap)
    found = operators.forward(how.backend, Inputs(logits, torch.where(here, column, -100)), own)
    assert found.prediction is not None
    rows = torch.cat([found.value, logits.gather(1, found.prediction[:, None]).T])
    return {"target_logits": rows, "prediction": found.prediction, "stats": found.stats}


def _cross_entropy(how: Chunking, inputs: Inputs, options: Options, up: Tensor | None) -> Rows:
    if up is None:
        return {"value": operators.forward(how.backend, inputs, options).value}
    call = (how.backend, inputs, options)
    return {"value": operators.forward_into(*call, upstream=up, gradient=inputs.logits)}


def _sharded(how: Chunking, inputs: Inputs, options: Options, up: Tensor | None) -> Rows:
    assert how.group is not None
    call = (how.backend, inputs, options)
    messages = exchange.gather(how.group, exchange.local_statistics(*call).view(-1))
    found = operators.merge(*call, messages=messages)
    if up is not None and inputs.logits.numel():
        operators.backward_into(*call, stats=found.stats, upstream=up, gradient=inputs.logits)
    return {"value": found.value}


def _divergence(how: Chunking, inputs: Inputs, options: Options, up: Tensor | None) -> Rows:
    call = (how.backend, inputs, options)
    found = operators.forward(*call)
    if up is not None:
        operators.backward_into(*call, stats=found.stats, upstream=up, gradient=inputs.logits)
    return {"value": found.value}


def _token_stats(
    how: Chunking, inputs: Inputs, options: Options, up: Tensor | None, off_target: bool = False
) -> Rows:
    logits, target = inputs.logits, inputs.target
    assert target is not None
    found = several_targets.forward(how.backend, inputs, options)
    assert found.prediction is not None
    rows = {"value": found.value, "prediction": found.prediction, "stats": found.stats}
    rows["target_logits"] = several_targets.target_logits(logits, target, options).T
    if up is not None:
        call = (how.backend, inputs, options)
        several_targets.backward(*call, stats=found.stats, upstream=up, inplace=True)
        if off_target:
            several_targets.write_targets(logits, target, options, logits.new_zeros(()))
    return rows


def _softmax_off_target(how: Chunking, inputs: Inputs, options: Options, up: Tensor | None) -> Rows:
    """Token statistics, with the gradient of logsumexp alone, less its target columns."""
    if up is not None:
        up = torch.cat([torch.zeros_like(up[:-1]), up[-1:]])
    return _token_stats(how, inputs, options, up, off_target=True)


def loss_for(how: Chunking, options: Options, has_upstream: bool) -> Loss:
    if options.task == CROSS_ENTROPY:
        # With the lift's margin, this covers the z-loss of any float16 logits.
        steepness = 1 + 512 * options.z_loss * options.logit_scale
        return Loss(_cross_entropy if how.group is None else _sharded, steepness)
    if options.task == TOKEN_STATS:
        return Loss(_token_stats if has_upstream else _softmax_off_target)
    # Beyond forward KL, the gradient has a logarithm of the two distributions' ratio.
    return Loss(_divergence, 16.0 if options.beta else 1.0)
