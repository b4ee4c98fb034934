"""Other libraries' losses, with our arguments. One that is not installed is reported as missing."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..integrations.trl import patch_trl
from .contenders import Contenders, policy_loss
from .machine import Machine
from .measure import Contender, Loss

_TRL_CHUNK_CLASSES = 32768  # what its trainers pass


def _module(name: str) -> Callable[[], Loss]:
    return lambda: pkgutil.resolve_name(name)()


def for_logits(machine: Machine) -> Contenders:
    def quack() -> Loss:
        function = pkgutil.resolve_name("quack.cross_entropy:cross_entropy")
        return functools.partial(function, reduction="mean")

    liger = _module("liger_kernel.transformers.cross_entropy:LigerCrossEntropyLoss")
    flash = _module("flash_attn.losses.cross_entropy:CrossEntropyLoss")
    peers = {"liger": Contender(liger, overwrites=True), "quack": Contender(quack)}
    return peers | {"flash-attn": Contender(flash)} if machine.gpu else {}


def _liger_linear() -> Loss:
    loss = _module("liger_kernel.transformers:LigerFusedLinearCrossEntropyLoss")()
    return lambda hidden, weight, target: loss(weight, hidden, target)


def _liger_in_one_chunk() -> Loss:
    """By default its Triton form cuts the rows into classes / features chunks, which is slow."""
    module = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    function = module.LigerFusedLinearCrossEntropyFunction
    parameters = inspect.signature(function.forward).parameters
    if "chunk_mem_const" not in parameters:
        raise ImportError("this Liger has no chunk_mem_const")
    options = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        given = options | {"chunk_mem_const": len(weight)}
        return function.apply(hidden, weight, target, *given.values())[0]

    return loss


def _liger_in(language: str) -> Loss:
    """Its forms in NVIDIA's own languages, which it uses only on request."""
    name = f"liger_kernel.ops.{language}.ops.fused_linear_cross_entropy"
    module = importlib.import_module(name)
    if language == "cutedsl" and (capability := torch.cuda.get_device_capability()) != (10, 0):
        if capability != (9, 0):
            raise ImportError("Liger's CuTe DSL loss needs sm_90 or sm_100")
        return importlib.import_module(f"{name}_sm90").liger_fused_linear_cross_entropy_sm90
    return lambda *inputs: module.LigerFusedLinearCrossEntropyFunction.apply(*inputs)[0]


def with_torchs_options(api: Any) -> Loss:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise ImportError(f"torch {torch.__version__} has no linear_cross_entropy")
    return functools.partial(api.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())


def torch_chunked() -> Contenders:
    return {"torch chunked": Contender(lambda: with_torchs_options(torch.nn.functional))}


def for_linear(machine: Machine) -> Contenders:
    """Which form of Liger is fastest depends on the GPU, so each one that is installed runs."""
    on_gpu = {
        "liger": Contender(_liger_linear),
        "liger one chunk": Contender(_liger_in_one_chunk),
        "liger cutedsl": Contender(functools.partial(_liger_in, "cutedsl")),
        "liger cutile": Contender(functools.partial(_liger_in, "cutile")),
        "cut-cross-entropy": Contender(
            lambda: __import__("cut_cross_entropy").linear_cross_entropy
        ),
    }
    return torch_chunked() | (on_gpu if machine.gpu else {})


def trl_log_probs(entropy: bool, patched: bool = False) -> Contender:
    """As its trainers call it: they ask for the entropy even if they only log it."""

    def load() -> Loss:
        from trl.trainer import utils

        with patch_trl() if patched else contextlib.nullcontext():
            function = utils._ChunkedLogProbFunction
        bias, temperature, softcap, scale = None, 1.0, None, 1.0
        options = (temperature, _TRL_CHUNK_CLASSES, softcap, scale, ("log_probs", "entropy"))

        def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
            log_prob, entropies, *_ = function.apply(hidden, weight, bias, target, *options)
            return policy_loss(log_prob, entropies if entropy else None)

        return loss

    return Contender(load)


def trl_divergence(beta: float, patched: bool = False) -> Contender:
    def load() -> Loss:
        from trl.trainer import distillation_trainer

        with patch_trl() if patched else contextlib.nullcontext():
            function = distillation_trainer._chunked_divergence_loss

        def loss(hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor) -> Tensor:
            mask = hidden.new_ones(len(hidden), dtype=torch.bool)
            return function(hidden, teacher, weight, teacher_weight, mask, beta)[0]

        return loss

    return Contender(load)


def for_token_stats(machine: Machine, entropy: bool) -> Contenders:
    def liger() -> Loss:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

        def loss(*inputs: Tensor) -> Tensor:
            out = LigerFusedLinearScaledCrossEntropyFunction.apply(*inputs, return_entropy=entropy)
            nll, entropies = out if entropy else (out, None)
            return policy_loss(-nll, entropies)

        return loss

    return {"trl": trl_log_probs(entropy), "liger": Contender(liger)} if machine.gpu else {}


def for_divergence(machine: Machine, beta: float) -> Contenders:
    def liger() -> Loss:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        soft = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta)
        # It needs labels, if only to count the positions.
        return lambda hidden, *rest: soft(hidden, *rest, hidden.new_zeros(len(hidden)).long())

    return {"trl": trl_divergence(beta), "liger": Contender(liger)} if machine.gpu else {}
