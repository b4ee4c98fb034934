"""The suites of losses from hidden states, each against its bare GEMMs."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ce

from . import composed, peers
from .contenders import Contenders, bare_gemms, eager, ours, stock
from .machine import Machine
from .measure import Case, Contender, Inputs, Loss, Step, in_float64, label


class Head(NamedTuple):
    rows: int
    features: int
    classes: int
    dtype: torch.dtype
    frozen: bool = False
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


def _case(
    suite: str,
    machine: Machine,
    head: Head,
    exact: Loss,
    contenders: Contenders,
    note: str = "",
    rest: Callable[[Tensor, Tensor], Inputs] = _targets,
) -> Case:
    """`rest` makes the inputs that follow the hidden states and the weight."""
    rows, features, classes = machine.fit(head.rows, head.features, head.classes)
    weights = (1, 3) if rest is _random_head else (1,)

    def make_inputs() -> Inputs:
        empty = functools.partial(torch.empty, dtype=head.dtype, device=machine.device)
        student = _random_head(empty(rows, features), empty(classes, features))
        hidden, weight, *others = (
            tensor if i in weights else torch.cat([tensor] * head.repeats)
            for i, tensor in enumerate((*student, *rest(*student)))
        )
        return hidden.requires_grad_(), weight.requires_grad_(not head.frozen), *others

    def expected(inputs: Inputs) -> Step:
        distinct = tuple(t if i in weights else t[:rows] for i, t in enumerate(inputs))
        loss, gradient = in_float64(exact, distinct, whole=weights)
        return Step(loss, gradient / head.repeats)

    positions = rows * head.repeats
    name = label((positions, features, classes), head.dtype, note)
    return Case(suite, name, positions, make_inputs, expected, contenders, bound_by_memory=False)


def _weighed(function: Loss) -> Contenders:
    return {"fused": Contender(lambda: function, timed=False)}


def _unfused(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def _unfused_weighted(hidden: Tensor, weight: Tensor, target: Tensor, factors: Tensor) -> Tensor:
    losses = F.cross_entropy(F.linear(hidden, weight), target, reduction="none")
    return (losses * factors).sum() / factors.sum()


def _fused_weighted(hidden: Tensor, weight: Tensor, target: Tensor, factors: Tensor) -> Tensor:
    return fused_ce.linear_cross_entropy(hidden, weight, target, sample_weight=factors)


def linear(machine: Machine) -> Iterator[Case]:
    head, case = _usual_head(machine), functools.partial(_case, "linear", machine)
    fused = ours(fused_ce.linear_cross_entropy, machine)
    everyone = fused | bare_gemms(1) | stock(_unfused) | peers.for_linear(machine)
    yield case(head, _unfused, everyone)
    yield case(head, _unfused, fused | eager(_unfused), "75% ignored", _mostly_ignored)
    if machine.gpu:
        yield case(head._replace(classes=50257), _unfused, everyone)
    weighted = ours(_fused_weighted, machine) | bare_gemms(1)
    yield case(head, _unfused_weighted, weighted, "sample_weight", _weighted)
    if machine.gpu:  # ten times the rows would not fit unfused
        both = _weighed(fused_ce.linear_cross_entropy) | eager(_unfused, timed=False)
        yield case(head._replace(repeats=4), _unfused, both)
    yield case(head._replace(repeats=10), _unfused, _weighed(fused_ce.linear_cross_entropy))


def _policy(hidden: Tensor, weight: Tensor, target: Tensor, entropy: bool = True) -> Tensor:
    stats = fused_ce.linear_token_stats(hidden, weight, target)
    return peers.policy_loss(stats.log_prob, stats.entropy if entropy else None)


def _unfused_policy(hidden: Tensor, weight: Tensor, target: Tensor, entropy: bool = True) -> Tensor:
    return composed.policy(F.linear(hidden, weight), target, entropy)


def policy(machine: Machine) -> Iterator[Case]:
    head, case = _usual_head(machine), functools.partial(_case, "policy", machine)
    contenders = ours(_policy, machine) | bare_gemms(2) | peers.for_token_stats(machine, True)
    unfused = eager(_unfused_policy, timed=machine.gpu)
    yield case(head, _unfused_policy, contenders | unfused, "with entropy")
    yield case(head._replace(features=256), _unfused_policy, contenders, "with entropy")

    contenders = ours(functools.partial(_policy, entropy=False), machine)
    contenders |= bare_gemms(1, weight_gradient=False) | peers.for_token_stats(machine, False)
    exact = functools.partial(_unfused_policy, entropy=False)
    yield case(head._replace(frozen=True), exact, contenders, "frozen head")
    yield case(head._replace(repeats=10), _unfused_policy, _weighed(_policy), "with entropy")


def _unfused_divergence(
    hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    return composed.divergence(F.linear(hidden, weight), F.linear(teacher, teacher_weight), beta)


def distillation(machine: Machine) -> Iterator[Case]:
    head = _usual_head(machine)
    for beta in (0.0, 0.5, 1.0):
        fused = functools.partial(fused_ce.linear_kl_div, beta=beta)
        exact = functools.partial(_unfused_divergence, beta=beta)
        case = functools.partial(
            _case, "distillation", machine, exact=exact, note=f"beta {beta:g}", rest=_random_head
        )
        contenders = ours(fused, machine) | bare_gemms(2) | peers.for_divergence(machine, beta)
        unfused = eager(exact, timed=machine.gpu) if beta == 0.5 else {}
        yield case(head, contenders=contenders | unfused)
        yield case(head._replace(features=256), contenders=contenders)
        if beta == 0.5:
            yield case(head._replace(repeats=10), contenders=_weighed(fused))
