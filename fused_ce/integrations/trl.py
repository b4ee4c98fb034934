"""Runs the language-model heads of trl's trainers on fused_ce. All knowledge of trl is here."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._autograd import needs_plain_torch
from .._device import product_dtype
from .._kernels.arguments import DIVERGENCE, TOKEN_STATS
from .._kernels.choice import choose_for
from .._linear.autograd import run
from .._linear.call import Call, Reduction
from .._options import make_options
from .._parallel.dtensor import is_dtensor

__all__ = ["patch_trl"]

_VERSIONS = "trl 1.20"
_PADDING = -1  # in support_ids and score_ids
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def patch_trl() -> contextlib.AbstractContextManager[object]:
    """Has trl's trainers compute their log-probabilities, entropies and divergences with fused_ce.

    It is in force from the call, for trainers that already exist too. Used as a context manager,
    it is undone on exit. With a trl whose private functions differ from those of the tested
    versions, it raises `RuntimeError` and changes nothing.
    """
    log_probs = _find("trl.trainer.utils", "_ChunkedLogProbFunction")
    divergence = _find("trl.trainer.distillation_trainer", "_chunked_divergence_loss")
    undo = contextlib.ExitStack()
    if isinstance(getattr(*log_probs), _LogProbFunction):
        return undo
    their_function, their_loss = getattr(*log_probs), getattr(*divergence)
    _check_signature(log_probs[1], getattr(their_function, "forward", None), _log_probs)
    _check_signature(divergence[1], their_loss, _divergence_loss, unbound=True)
    for place, ours in (
        (log_probs, _LogProbFunction(their_function)),
        (divergence, functools.partial(_divergence_loss, their_loss)),
    ):
        undo.callback(setattr, *place, getattr(*place))
        setattr(*place, ours)
    return undo


def _unsupported(cause: str) -> RuntimeError:
    version = getattr(importlib.import_module("trl"), "__version__", "")
    return RuntimeError(
        f"patch_trl works with {_VERSIONS}, but in trl {version} {cause}. Install "
        f"{_VERSIONS}, or train without the patch"
    )


def _find(module_name: str, name: str) -> tuple[Any, str]:
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name:  # trl itself, or something that it needs
            raise
        module = None
    if not hasattr(module, name):
        raise _unsupported(f"{module_name}.{name} is missing")
    return module, name


def _check_signature(name: str, theirs: Any, ours: Any, unbound: bool = False) -> None:
    """Ours take trl's own function first, where an autograd function's forward takes `ctx`."""

    def parameters(function: Any) -> list[tuple[str, object, object]]:
        found = inspect.signature(function).parameters.values() if callable(function) else ()
        return [(each.name, each.kind, each.default) for each in found]

    if parameters(theirs)[0 if unbound else 1 :] != parameters(ours)[1:]:
        raise _unsupported(f"{name} takes other arguments")


class _LogProbFunction:
    """Stands in for an autograd function, of which trl calls only `apply`."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def apply(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        return _log_probs(self.theirs.apply, *arguments)


def _call(hidden: Tensor, weight: Tensor, bias: Tensor | None, **fields: Any) -> Call:
    """trl casts the head to the states' dtype, whatever the head's own."""
    dtype = product_dtype(hidden)
    return Call(hidden, weight, choose_for(hidden.device, dtype)[0], dtype, bias, **fields)


def _is_for_trl(*tensors: Tensor | None) -> bool:
    """trl's own code serves tensor subclasses and torch.func. It narrows float64, too."""
    wide = any([x is not None and x.dtype == torch.float64 for x in tensors])
    return wide or needs_plain_torch(*tensors) is not None


def _gathering(
    weight: Tensor, bias: Tensor | None
) -> Callable[[], contextlib.AbstractContextManager[Any]] | None:
    """Under DeepSpeed's ZeRO-3, a head is whole only inside this."""
    if not hasattr(weight, "ds_status"):
        return None
    gather = importlib.import_module("trl.trainer.utils").maybe_gather_lm_head_ctx
    return functools.partial(gather, weight, bias)


def _log_probs(
    theirs: Callable[..., tuple[Tensor | None, ...]],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = _OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The log-probabilities, each of `_OUTPUTS` that is asked for, and those of `score_ids`.

    `chunk_size` counts the classes in one of trl's tiles. Ours have a size of their own.
    """
    if _is_for_trl(hidden, weight, bias, targets):
        how = (temperature, chunk_size, final_logit_softcapping, logit_scale, outputs)
        return theirs(hidden, weight, bias, targets, *how, support_ids, score_ids)
    options = make_options(
        TOKEN_STATS,
        ignore_index=_PADDING,
        logit_scale=logit_scale,
        softcap=final_logit_softcapping,
        temperature=temperature,
    )
    # One set of targets: the label, the scored ids, and the support.
    parts = [ids.long() for ids in (targets[:, None], score_ids, support_ids) if ids is not None]
    ids = torch.cat(parts, 1)
    call = _call(
        hidden,
        weight,
        bias,
        target=ids,
        reports_mean_logit="mean_logits" in outputs,
        reports_log_collision="log_sum_sq_probs" in outputs,
    )
    # A trainer scores its batch once, and then runs backward.
    found = run(call, options, is_only_call=True, around_backward=_gathering(weight, bias))
    assert found.log_prob is not None and found.prediction is not None
    values, asked = found.log_prob, 1 if score_ids is None else 1 + score_ids.shape[1]
    if support_ids is not None:
        values = _within_support(values, ids, asked)
    log_probs, scores = values.split([1, asked - 1], 1)
    return (
        log_probs.squeeze(1).clone(),
        found.entropy if "entropy" in outputs else None,
        found.log_collision,
        found.mean_logit,
        found.prediction == targets if "is_top1" in outputs else None,
        None if score_ids is None else scores.clone(),
    )


def _within_support(logits: Tensor, ids: Tensor, asked: int) -> Tensor:
    """Log-probabilities of the first `asked` ids, in a softmax over the first and those after them.

    Log-probabilities serve as `logits`. The largest term stays out of the sum, so that a confident
    one keeps its digits.
    """

    def support(x: Tensor) -> Tensor:
        return torch.cat([x[:, :1], x[:, asked:]], 1)

    members, order = support(ids).sort(1)
    is_repeat = members == torch.nn.functional.pad(members[:, :-1], (1, 0), value=_PADDING)
    candidates = support(logits).gather(1, order).masked_fill(is_repeat, -torch.inf)
    top, best = candidates.max(1, keepdim=True)
    others = (candidates.scatter(1, best, -torch.inf) - top).exp().sum(1, keepdim=True)
    ids, logits = ids[:, :asked], logits[:, :asked]
    below_top = (logits - top).masked_fill(ids == members.gather(1, best), 0)
    return (below_top - others.log1p()).masked_fill(ids == _PADDING, 0)


def _whole(tensor: Tensor | None) -> Any:
    """FSDP2 holds a head as a DTensor."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[union-attr]


def _divergence_loss(
    theirs: Callable[..., tuple[Tensor, Tensor, Tensor]],
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropies, and the number of kept positions."""
    states = (student_hidden_states, teacher_hidden_states)
    weights = (_whole(student_lm_head_weight), _whole(teacher_lm_head_weight))
    biases = (_whole(student_lm_head_bias), _whole(teacher_lm_head_bias))
    if _is_for_trl(*states, *weights, *biases):
        scales = (student_logit_scale, teacher_logit_scale)
        caps = (student_final_logit_softcapping, teacher_final_logit_softcapping)
        rest = (completion_mask, beta, num_items_in_batch, *biases, *scales, *caps, temperature)
        return theirs(*states, *weights, *rest)
    options = make_options(
        DIVERGENCE,
        beta=beta,
        temperature=temperature,
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        target_logit_scale=teacher_logit_scale,
        target_softcap=teacher_final_logit_softcapping,
    )
    (hidden, teacher), (weight, teacher_weight), (bias, teacher_bias) = states, weights, biases
    kept, gathering = completion_mask != 0, _gathering(weight, bias)
    with (
        (gathering or contextlib.nullcontext)(),
        (_gathering(teacher_weight, teacher_bias) or contextlib.nullcontext)(),
    ):
        call = _call(
            hidden,
            weight,
            bias,
            target=torch.where(kept, 0, -100).view(hidden.shape[:-1]),
            teacher_hidden=teacher.detach(),
            teacher_weight=teacher_weight.detach(),
            teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
            teacher_dtype=product_dtype(teacher),
            float32_logits=True,  # as trl's are
            reports_stats=True,
        )
        reduction = Reduction("sum", torch.float32)
        found = run(call, options, reduction, is_only_call=True, around_backward=gathering)
    assert found.loss is not None and found.entropy is not None
    count = kept.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    divisor = divisor.to(hidden.device) if isinstance(divisor, Tensor) else divisor
    return found.loss / divisor, found.entropy.sum(), count
