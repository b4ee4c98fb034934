"""The suites of losses from hidden states, each against its bare GEMMs."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ce

from .. import _oracle
from .._linear.gemm import is_native
from . import composed, peers
from .contenders import (
    Contenders,
    Description,
    bare_gemms,
    calling,
    eager,
    ours,
    policy_step,
    stock,
)
from .machine import Machine
from .measure import Case, Contender, Inputs, Loss, Step, in_float64, label

# A CPU without native bfloat16 takes stock torch some ten seconds for GEMMs of this size.
_MOST_EMULATED_PRODUCTS = 3 * 10**9
_CALLS = 32
_PLAIN, _LOG_PROBS = calling("linear_cross_entropy"), policy_step("linear_token_stats", False)


class Head(NamedTuple):
    rows: int
    features: int
    classes: int
    dtype: torch.dtype
    trained: int = 2  # of the hidden states and the weight, in that order
    repeats: int = 1  # of the same rows, which leaves the float64 answer no more work


def _usual_head(machine: Machine) -> Head:
    if machine.gpu:
        return Head(8192, 4096, 128256, torch.bfloat16)
    return Head(2048, 768, 50257, torch.float32)


def _random_head(hidden: Tensor, weight: Tensor) -> Inputs:
    return torch.randn_like(hidden), torch.randn_like(weight) * (3 / weight.shape[1] ** 0.5)


def _targets(hidden: Tensor, weight: Tensor) -> Inputs:
    return (torch.randint(len(weight), hidden.shape[:1], device=hidden.device),)


def _mostly_ignored(hidden: Tensor, weight: Tensor) -> Inputs:
    (target,) = _targets(hidden, weight)
    return (target.masked_fill(torch.arange(len(target), device=target.device) % 4 > 0, -100),)


def _weighted(hidden: Tensor, weight: Tensor) -> Inputs:
    # With a period, so that the float64 answer's groups of rows weigh the same.
    return *_targets(hidden, weight), 1.0 + torch.arange(len(hidden), device=hidden.device) % 4


def _excluding(hidden: Tensor, weight: Tensor) -> Inputs:
    excluded = torch.randint(len(weight), (len(hidden), 100), device=hidden.device)
    return *_targets(hidden, weight), excluded


def _labelled(hidden: Tensor, weight: Tensor) -> Inputs:
    return *_random_head(hidden, weight), *_targets(hidden, weight)


def _case(
    suite: str,
    machine: Machine,
    head: Head,
    call: Description,
    others: Contenders,
    note: str = "",
    rest: Callable[[Tensor, Tensor], Inputs] = _targets,
    oracle: Any = _oracle,
) -> Case:
    """`rest` makes the inputs that follow the hidden states and the weight."""
    rows, features, classes = machine.fit(head.rows, head.features, head.classes)
    weights = (1, 3) if rest in (_random_head, _labelled) else (1,)

    def make_inputs() -> Inputs:
        empty = functools.partial(torch.empty, dtype=head.dtype, device=machine.device)
        student = _random_head(empty(rows, features), empty(classes, features))
        hidden, weight, *others = (
            tensor if i in weights else torch.cat([tensor] * head.repeats)
            for i, tensor in enumerate((*student, *rest(*student)))
        )
        return (
            hidden.requires_grad_(head.trained > 0),
            weight.requires_grad_(head.trained > 1),
            *others,
        )

    def expected(inputs: Inputs) -> Step:
        distinct = tuple(t if i in weights else t[:rows] for i, t in enumerate(inputs))
        loss, gradient = in_float64(call(oracle), distinct, whole=weights)
        return Step(loss, gradient / head.repeats)

    positions, only_weighed = rows * head.repeats, Contender(lambda: call(fused_ce), timed=False)
    fused = {"fused": only_weighed} if head.repeats > 1 else ours(call(fused_ce), machine)
    name = label((positions, features, classes), head.dtype, note)
    return Case(suite, name, positions, make_inputs, expected, fused | others, False)


def _with_last_as(keyword: str, name: str = "linear_cross_entropy") -> Description:
    return lambda api: lambda *inputs: getattr(api, name)(*inputs[:-1], **{keyword: inputs[-1]})


def _in_several_calls(api: Any) -> Loss:
    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        parts = zip(hidden.chunk(_CALLS), target.chunk(_CALLS), strict=True)
        return torch.stack([api.linear_cross_entropy(x, weight, own) for x, own in parts]).mean()

    return loss


def linear(machine: Machine) -> Iterator[Case]:
    head, case = _usual_head(machine), functools.partial(_case, "linear", machine)
    fused, unfused = _PLAIN(fused_ce), _PLAIN(composed)
    everyone = bare_gemms(1) | stock(unfused) | peers.for_linear(machine)
    everyone["fused low_memory"] = Contender(lambda: functools.partial(fused, low_memory=True))
    with_stats = Contender(lambda: lambda *inputs: fused(*inputs, return_stats=True)[0])
    yield case(head, _PLAIN, everyone | {"fused return_stats": with_stats})
    if machine.gpu:
        for other in (
            head._replace(rows=4096),
            head._replace(rows=1024),
            head._replace(classes=50257),
        ):
            yield case(other, _PLAIN, everyone)
    yield case(head, _PLAIN, eager(unfused), "75% ignored", _mostly_ignored)
    yield case(
        head._replace(trained=1), _PLAIN, bare_gemms(1, False) | eager(unfused), "frozen head"
    )
    yield case(head, _with_last_as("sample_weight"), bare_gemms(1), "sample_weight", _weighted)
    plain = Contender(lambda: lambda *x: torch.autograd.grad(fused(*x[:3]), x[:2]), is_floor=True)
    yield case(head, _with_last_as("exclude"), {"plain loss": plain}, "exclude", _excluding)

    chunked = {"fused options": Contender(lambda: peers.with_torchs_options(fused_ce))}
    yield case(Head(2048, 64, 16384, head.dtype), _PLAIN, chunked | peers.torch_chunked())
    several = head._replace(rows=4096) if machine.gpu else Head(128, 256, 32000, head.dtype)
    yield case(several, _in_several_calls, eager(_in_several_calls(composed)), f"in {_CALLS} calls")
    yield case(Head(32, 16, 53, head.dtype), _PLAIN, eager(unfused))
    if machine.gpu:  # ten times the rows would not fit unfused
        yield case(head._replace(repeats=4), _PLAIN, eager(unfused, timed=False))
    yield case(head._replace(repeats=10), _PLAIN, {})


def _top_k(k: int) -> Description:
    return lambda api: lambda *x: api.linear_top_k(*x[:2], k, target=x[2]).log_prob.mean()


def evaluation(machine: Machine) -> Iterator[Case]:
    """With no gradient. The oracle's top-k would sort a million classes, so torch's stands in."""
    usual, case = _usual_head(machine), functools.partial(_case, "evaluation", machine)
    items = Head(4096 if machine.gpu else 256, 64, 1_000_000, usual.dtype, trained=0)
    yield case(items, _PLAIN, eager(_PLAIN(composed)))
    for head, k in ((items, 10), (usual._replace(rows=usual.rows // 2, trained=0), 64)):
        yield case(head, _top_k(k), eager(_top_k(k)(composed)), f"top {k}", oracle=composed)


def _in_place(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The least memory that a loss can take from whole logits."""
    return fused_ce.cross_entropy(F.linear(hidden, weight), target, inplace_backward=True)


def _too_slow() -> Loss:
    raise ImportError("it takes minutes on a CPU without native bfloat16; try --shrink 4")


def bfloat16(machine: Machine) -> Iterator[Case]:
    """The last shape is small enough to time stock torch on any CPU."""
    native = is_native(machine.device, torch.bfloat16)
    for shape in ((2048, 768, 50257), (1024, 768, 50257), (8192, 128, 32768), (32, 768, 50257)):
        others = bare_gemms(1, widened=not native) | {"eager": Contender(_too_slow)}
        if native or math.prod(machine.fit(*shape)) <= _MOST_EMULATED_PRODUCTS:
            others |= eager(_PLAIN(composed))
            others["linear, fused in place"] = Contender(lambda: _in_place, timed=False)
        yield _case("bfloat16", machine, Head(*shape, torch.bfloat16), _PLAIN, others)


def policy(machine: Machine) -> Iterator[Case]:
    head, case = _usual_head(machine), functools.partial(_case, "policy", machine)
    call, narrow = policy_step("linear_token_stats"), head._replace(features=256)
    others = bare_gemms(2) | peers.for_token_stats(machine, True)
    yield case(head, call, others | eager(call(composed), timed=machine.gpu), "with entropy")
    yield case(narrow, call, others, "with entropy")
    others = bare_gemms(1, weight_gradient=False) | peers.for_token_stats(machine, False)
    yield case(head._replace(trained=1), _LOG_PROBS, others, "frozen head")
    yield case(narrow._replace(repeats=10), call, {}, "with entropy")


def distillation(machine: Machine) -> Iterator[Case]:
    head, case = _usual_head(machine), functools.partial(_case, "distillation", machine)
    narrow = head._replace(features=256)
    for beta in (0.0, 0.5, 1.0):
        call, note = calling("linear_kl_div", beta=beta), f"beta {beta:g}"
        others = bare_gemms(2) | peers.for_divergence(machine, beta)
        unfused = eager(call(composed), timed=machine.gpu) if beta == 0.5 else {}
        yield case(head, call, others | unfused, note, _random_head)
        yield case(narrow, call, others, note, _random_head)
    yield case(narrow._replace(repeats=10), call, {}, note, _random_head)
    yield case(narrow, _with_last_as("labels", "linear_kl_div"), bare_gemms(2), "labels", _labelled)


def trl(machine: Machine) -> Iterator[Case]:
    """The functions that trl's trainers call, with and without `patch_trl`."""
    head = _usual_head(machine) if machine.gpu else Head(1024, 256, 50257, torch.float32)
    case = functools.partial(_case, "trl", machine)
    both = {"fused": peers.trl_log_probs(False, patched=True), "trl": peers.trl_log_probs(False)}
    yield case(head, _LOG_PROBS, both, "log-probabilities")
    yield case(head._replace(trained=1), _LOG_PROBS, both, "log-probabilities, frozen head")
    both = {"fused": peers.trl_divergence(0.0, patched=True), "trl": peers.trl_divergence(0.0)}
    yield case(head, calling("linear_kl_div"), both, "KL", _random_head)
