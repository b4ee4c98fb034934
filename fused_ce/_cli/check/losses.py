"""A call for each path through the kernels. Each is made on `fused_ce`, and again on the oracle."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .inputs import Inputs

FP32 = torch.float32
# From the functions to call, under their public names, to one or several tensors.
Call = Callable[[Any, Inputs], Any]


class Loss(NamedTuple):
    """In a "confident" one the target is far ahead, so the loss and its gradient are nearly 0."""

    name: str
    call: Call

    def has(self, word: str) -> bool:
        return word in self.name


def _calling(
    function: str,
    *,
    several: tuple[int, ...] = (),
    frozen: bool = False,
    trains_teacher: bool = False,
    change: Callable[[Tensor], Tensor] = lambda logits: logits,
    fields: slice = slice(None),
    **options: Any,
) -> Call:
    """Gives the function the operands that its name asks for. An option may be made from them."""

    def call(api: Any, i: Inputs) -> Any:
        keywords = {name: x(i) if callable(x) else x for name, x in options.items()}
        keywords |= {"out_dtype": FP32} if "cross_entropy" in function else {}
        target = i.target(*several)
        if "linear" in function:
            second = i.head(requires_grad=False) if "kl_div" in function else [target]
            operands = [*i.head(frozen=frozen), *second]
            keywords |= {"chunk_size": i.chunk_size, "linear_bias": i.bias()}
        else:
            first = change(i.logits(target=target))
            operands = [first, i.logits(trains_teacher) if "kl_div" in function else target]
            keywords |= {} if "parallel" in function else {"dim": i.dim}
        if "parallel" in function:  # one rank holds the whole vocabulary
            api, keywords["vocab_start"], keywords["vocab_size"] = api.distributed, 0, i.classes
        found = getattr(api, function)(*operands, **keywords)
        if options.get("return_stats"):
            return found[0], *found[1]
        return found if isinstance(found, Tensor) else found[: 1 if i.confident else None][fields]

    return call


def _losses(calls: dict[str, Call]) -> list[Loss]:
    return [Loss(name, call) for name, call in calls.items()]


def _count(i: Inputs) -> float:
    return float(i.count)


def _learnt_guess(api: Any, i: Inputs) -> Tensor:
    criterion = api.CrossEntropyLoss(dim=i.dim, out_dtype=FP32, expected_grad="auto")
    x, target = i.logits(), i.target()
    first = criterion(x, target)
    torch.autograd.grad(first, x, i.upstream(first))
    return criterion(x, target)


def _masked_classes(api: Any, i: Inputs) -> Tensor:
    x = i.logits()
    x = x.masked_fill((x < -3) & (x < x.amax(i.dim, keepdim=True)), -torch.inf)
    return api.cross_entropy(x, i.target(), dim=i.dim, reduction="none", out_dtype=FP32)


def _probabilities(api: Any, i: Inputs, dtype: torch.dtype | None = None) -> Tensor:
    options = {"dim": i.dim, "out_dtype": FP32, "expected_grad": dtype and _count(i)}
    return api.cross_entropy(i.logits(), i.probabilities(dtype), **options)


def _top_k(api: Any, i: Inputs) -> Any:
    return api.linear_top_k(*i.head(False), 5, target=i.target(), exclude=i.target(7))


_loss = functools.partial(_calling, "cross_entropy")
_two_pass = functools.partial(_loss, expected_grad=_count)
_in_place = functools.partial(_loss, change=Tensor.clone, inplace_backward=True)
_stats = functools.partial(_calling, "token_stats")
# Rounding may tie the capped maxima, so the prediction is left out.
_capped_stats = functools.partial(_stats, logit_scale=0.5, softcap=5.0, fields=slice(3))
_linear = functools.partial(_calling, "linear_cross_entropy")
_linear_stats = functools.partial(_calling, "linear_token_stats")
_linear_kl = functools.partial(_calling, "linear_kl_div", mask=Inputs.mask)
_sharded = functools.partial(_calling, "vocab_parallel_cross_entropy")
_sharded_stats = functools.partial(_calling, "vocab_parallel_token_stats")
_sharded_linear = _calling("vocab_parallel_linear_cross_entropy")
_sharded_linear_stats = functools.partial(_calling, "vocab_parallel_linear_token_stats")
_BETAS = {"KL": 0.0, "reverse KL": 1.0, "Jensen-Shannon": 0.3}

# One for each kernel that a launch table governs.
EACH_KERNEL = _losses(
    {
        "two-pass": _two_pass(),
        "plain": _loss(),
        "two-pass soft cap": _two_pass(softcap=5.0),
        "two-pass smoothing": _two_pass(label_smoothing=0.1),
        "soft cap": _loss(logit_scale=0.7, softcap=5.0),
        "probabilities": _probabilities,
        "token_stats": _stats(),
        **{
            f"masked {name}": _calling("kl_div_with_logits", beta=beta, mask=Inputs.mask)
            for name, beta in _BETAS.items()
        },
    }
)
TWO_PASS, PLAIN = EACH_KERNEL[:2]
FROM_LOGITS = EACH_KERNEL + _losses(
    {
        "unreduced": _loss(weight=Inputs.class_weight, reduction="none"),
        "wrong guess": _loss(denominator=_count, expected_grad=0.5),
        "learnt guess": _learnt_guess,
        "in place": _in_place(),
        "classes at -inf": _masked_classes,
        "sample_weight": _loss(sample_weight=Inputs.sample_weight),
        "smoothing and z-loss": _loss(weight=Inputs.class_weight, label_smoothing=0.2, z_loss=0.01),
        "float32 probabilities": functools.partial(_probabilities, dtype=FP32),
        "capped token_stats": _capped_stats(),
        "token_stats at a temperature": _capped_stats(temperature=0.7),
        "K targets": _stats(several=(3,)),
        **{
            f"{name} with both gradients": _calling(
                "kl_div_with_logits",
                trains_teacher=True,
                beta=beta,
                temperature=2.0,
                reduction="none",
            )
            for name, beta in _BETAS.items()
        },
        "confident unreduced": _loss(reduction="none"),
        "confident two-pass": _two_pass(),
        "confident in place": _in_place(weight=Inputs.class_weight),
        "confident token_stats": _stats(),
        "confident K targets": _stats(several=(2,)),
        "confident soft cap": _loss(reduction="none", softcap=30.0),
    }
)
FROM_HIDDEN_STATES = _losses(
    {
        "linear": _linear(),
        "linear unreduced": _linear(reduction="none", softcap=5.0),
        "linear in low memory": _linear(low_memory=True, label_smoothing=0.1),
        "linear with float32 logits": _linear(
            logits_dtype=FP32, sample_weight=Inputs.sample_weight
        ),
        "linear with return_stats": _linear(return_stats=True),
        "linear with excluded classes": _linear(exclude=lambda i: i.target(7)),
        "linear_token_stats": _linear_stats(),
        "linear K targets at a temperature": _linear_stats(several=(3,), temperature=0.7),
        "linear_token_stats with a frozen head": _linear_stats(frozen=True, fields=slice(1)),
        "linear_top_k": _top_k,
        **{
            f"linear {name}": _linear_kl(beta=beta, temperature=4.0)
            for name, beta in _BETAS.items()
        },
        "linear capped KL": _linear_kl(softcap=5.0, target_softcap=8.0),
        "linear KL with padding": _linear_kl(vocab_size=lambda i: i.classes - 3),
        "linear KL with labels": _linear_kl(labels=Inputs.target, ce_weight=0.5, temperature=2.0),
        "confident linear": _linear(),
        "confident linear unreduced": _linear(reduction="none"),
        "confident linear_token_stats": _linear_stats(),
        "confident linear K targets": _linear_stats(several=(2,)),
        "confident linear frozen head": _linear_stats(frozen=True),
    }
)
SHARDED = _losses(
    {
        "sharded": _sharded(label_smoothing=0.1),
        "sharded linear": _sharded_linear,
        "sharded token_stats": _sharded_stats(temperature=0.7),
        "sharded K targets": _sharded_stats(several=(3,), temperature=0.7),
        "sharded linear_token_stats": _sharded_linear_stats(),
        "sharded linear K targets": _sharded_linear_stats(several=(3,)),
        "confident sharded": _sharded(reduction="none"),
        "confident sharded token_stats": _sharded_stats(),
        "confident sharded linear": _sharded_linear,
    }
)
