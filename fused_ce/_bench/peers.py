"""Other libraries' losses, with our arguments. One that is not installed is reported as missing."""

import functools

import torch
from torch import Tensor

from .contenders import Contenders
from .machine import Machine
from .measure import Contender, Loss

ENTROPY_BONUS = 0.1
_TRL_CHUNK_CLASSES = 32768  # what its trainers pass


def policy_loss(log_prob: Tensor, entropy: Tensor | None) -> Tensor:
    return -(log_prob if entropy is None else log_prob + ENTROPY_BONUS * entropy).mean()


def _liger() -> Loss:
    from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()


def _quack() -> Loss:
    from quack.cross_entropy import cross_entropy

    return functools.partial(cross_entropy, reduction="mean")


def _flash_attn() -> Loss:
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    return CrossEntropyLoss()


def for_logits(machine: Machine) -> Contenders:
    if not machine.gpu:
        return {}
    liger = Contender(_liger, overwrites=True)
    return {"liger": liger, "quack": Contender(_quack), "flash-attn": Contender(_flash_attn)}


def _liger_linear() -> Loss:
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, target: loss(weight, hidden, target)


def _cut_cross_entropy() -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy


def _torch_chunked() -> Loss:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise ImportError(f"torch {torch.__version__} has no linear_cross_entropy")
    options = torch.nn.LinearCrossEntropyOptions()
    return functools.partial(torch.nn.functional.linear_cross_entropy, options=options)


def for_linear(machine: Machine) -> Contenders:
    on_gpu = {"liger": Contender(_liger_linear), "cut-cross-entropy": Contender(_cut_cross_entropy)}
    return {"torch chunked": Contender(_torch_chunked)} | (on_gpu if machine.gpu else {})


def for_token_stats(machine: Machine, entropy: bool) -> Contenders:
    def trl() -> Loss:
        from trl.kernels import ChunkedLogProbFunction

        bias, temperature, softcap, scale = None, 1.0, None, 1.0
        options = (temperature, _TRL_CHUNK_CLASSES, softcap, scale, ("entropy",) * entropy)

        def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
            log_prob, entropies, *_ = ChunkedLogProbFunction.apply(
                hidden, weight, bias, target, *options
            )
            return policy_loss(log_prob, entropies)

        return loss

    def liger() -> Loss:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

        def loss(*inputs: Tensor) -> Tensor:
            out = LigerFusedLinearScaledCrossEntropyFunction.apply(*inputs, return_entropy=entropy)
            nll, entropies = out if entropy else (out, None)
            return policy_loss(-nll, entropies)

        return loss

    return {"trl": Contender(trl), "liger": Contender(liger)} if machine.gpu else {}


def for_divergence(machine: Machine, beta: float) -> Contenders:
    def trl() -> Loss:
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        def loss(hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor) -> Tensor:
            bias = None
            heads = (hidden, weight, bias, teacher, teacher_weight, bias)
            divergence, _ = ChunkedDivergenceFunction.apply(*heads, beta)
            return divergence.mean()

        return loss

    def liger() -> Loss:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        soft = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta)
        # It needs labels, if only to count the positions.
        return lambda hidden, *rest: soft(hidden, *rest, hidden.new_zeros(len(hidden)).long())

    return {"trl": Contender(trl), "liger": Contender(liger)} if machine.gpu else {}
