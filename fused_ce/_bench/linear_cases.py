"""The suites of losses from hidden states, each against its bare GEMMs."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ce

from .. import _oracle
from .._linear.gemm import is_native
from . import composed, peers
from .contenders import Contenders, bare_gemms, eager, ours, stock
from .machine import Machine
from .measure import Case, Contender, Inputs, Loss, Step, in_float64, label

# A CPU without native bfloat16 takes stock torch some ten seconds for GEMMs of this size.
_MOST_EMULATED_PRODUCTS = 3 * 10**9
_CALLS = 32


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


def _fused_weighted(hidden: Tensor, weight: Tensor, target: Tensor, factors: Tensor) -> Tensor:
    return fused_ce.linear_cross_entropy(hidden, weight, target, sample_weight=factors)


def _in_place(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The least memory that a loss can take from whole logits."""
    return fused_ce.cross_entropy(F.linear(hidden, weight), target, inplace_backward=True)


def _with_stats(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return fused_ce.linear_cross_entropy(hidden, weight, target, return_stats=True)[0]


def _exact_weighted(hidden: Tensor, weight: Tensor, target: Tensor, factors: Tensor) -> Tensor:
    return _oracle.linear_cross_entropy(hidden, weight, target, sample_weight=factors)


def _in_several_calls(function: Loss) -> Loss:
    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        parts = zip(hidden.chunk(_CALLS), target.chunk(_CALLS), strict=True)
        return torch.stack([function(states, weight, own) for states, own in parts]).mean()

    return loss


def linear(machine: Machine) -> Iterator[Case]:
    head, exact = _usual_head(machine), _oracle.linear_cross_entropy
    case = functools.partial(_case, "linear", machine)
    fused = ours(fused_ce.linear_cross_entropy, machine)
    everyone = fused | bare_gemms(1) | stock(_unfused) | peers.for_linear(machine)
    yield case(head, exact, everyone | {"fused return_stats": Contender(lambda: _with_stats)})
    if machine.gpu:
        for rows in (4096, 1024):
            yield case(head._replace(rows=rows), exact, everyone)
        yield case(head._replace(classes=50257), exact, everyone)
    yield case(head, exact, fused | eager(_unfused), "75% ignored", _mostly_ignored)
    contenders = fused | bare_gemms(1, weight_gradient=False) | eager(_unfused)
    yield case(head._replace(frozen=True), exact, contenders, "frozen head")
    weighted = ours(_fused_weighted, machine) | bare_gemms(1)
    yield case(head, _exact_weighted, weighted, "sample_weight", _weighted)

    contenders = ours(_in_several_calls(fused_ce.linear_cross_entropy), machine)
    contenders |= eager(_in_several_calls(_unfused))
    several = head._replace(rows=4096) if machine.gpu else Head(128, 256, 32000, head.dtype)
    yield case(several, exact, contenders, f"in {_CALLS} calls")
    yield case(Head(32, 16, 53, head.dtype), exact, fused | eager(_unfused))
    if machine.gpu:  # ten times the rows would not fit unfused
        both = _weighed(fused_ce.linear_cross_entropy) | eager(_unfused, timed=False)
        yield case(head._replace(repeats=4), exact, both)
    yield case(head._replace(repeats=10), exact, _weighed(fused_ce.linear_cross_entropy))


def _in_float32(contenders: Contenders) -> Contenders:
    """Bare GEMMs of operands that are widened beforehand."""

    def load(floor: Contender) -> Loss:
        gemms, widened = floor.load(), functools.cache(Tensor.float)
        return lambda hidden, weight, target: gemms(widened(hidden), widened(weight))

    return {
        f"{name} in float32": Contender(functools.partial(load, floor), is_floor=True)
        for name, floor in contenders.items()
    }


def _too_slow() -> Loss:
    raise ImportError("it takes minutes on a CPU without native bfloat16; try --shrink 4")


def bfloat16(machine: Machine) -> Iterator[Case]:
    """The last shape is small enough to time stock torch on any CPU."""
    native = is_native(machine.device, torch.bfloat16)
    for shape in ((2048, 768, 50257), (512, 2048, 128256), (8192, 128, 32768), (32, 768, 50257)):
        contenders = ours(fused_ce.linear_cross_entropy, machine)
        contenders |= bare_gemms(1) if native else _in_float32(bare_gemms(1))
        if native or math.prod(machine.fit(*shape)) <= _MOST_EMULATED_PRODUCTS:
            contenders |= eager(_unfused)
            contenders["linear, fused in place"] = Contender(lambda: _in_place, timed=False)
        else:
            contenders["eager"] = Contender(_too_slow)
        head = Head(*shape, torch.bfloat16)
        yield _case("bfloat16", machine, head, _oracle.linear_cross_entropy, contenders)


def _policy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    entropy: bool = True,
    token_stats: Loss = fused_ce.linear_token_stats,
) -> Tensor:
    stats = token_stats(hidden, weight, target)
    return peers.policy_loss(stats.log_prob, stats.entropy if entropy else None)


_exact_policy = functools.partial(_policy, token_stats=_oracle.linear_token_stats)
_exact_log_probs = functools.partial(_exact_policy, entropy=False)


def _unfused_policy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return composed.policy(F.linear(hidden, weight), target, True)


def policy(machine: Machine) -> Iterator[Case]:
    head, case = _usual_head(machine), functools.partial(_case, "policy", machine)
    contenders = ours(_policy, machine) | bare_gemms(2) | peers.for_token_stats(machine, True)
    unfused = eager(_unfused_policy, timed=machine.gpu)
    yield case(head, _exact_policy, contenders | unfused, "with entropy")
    yield case(head._replace(features=256), _exact_policy, contenders, "with entropy")

    contenders = ours(functools.partial(_policy, entropy=False), machine)
    contenders |= bare_gemms(1, weight_gradient=False) | peers.for_token_stats(machine, False)
    yield case(head._replace(frozen=True), _exact_log_probs, contenders, "frozen head")
    yield case(
        head._replace(features=256, repeats=10), _exact_policy, _weighed(_policy), "with entropy"
    )


def _unfused_divergence(
    hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    return composed.divergence(F.linear(hidden, weight), F.linear(teacher, teacher_weight), beta)


def distillation(machine: Machine) -> Iterator[Case]:
    head = _usual_head(machine)
    for beta in (0.0, 0.5, 1.0):
        fused = functools.partial(fused_ce.linear_kl_div, beta=beta)
        exact = functools.partial(_oracle.linear_kl_div, beta=beta)
        case = functools.partial(
            _case, "distillation", machine, exact=exact, note=f"beta {beta:g}", rest=_random_head
        )
        contenders = ours(fused, machine) | bare_gemms(2) | peers.for_divergence(machine, beta)
        unfused = eager(functools.partial(_unfused_divergence, beta=beta), timed=machine.gpu)
        yield case(head, contenders=contenders | (unfused if beta == 0.5 else {}))
        yield case(head._replace(features=256), contenders=contenders)
        if beta == 0.5:
            yield case(head._replace(features=256, repeats=10), contenders=_weighed(fused))


def trl(machine: Machine) -> Iterator[Case]:
    """The functions that trl's trainers call, with and without `patch_trl`."""
    head = _usual_head(machine) if machine.gpu else Head(1024, 256, 50257, torch.float32)
    case = functools.partial(_case, "trl", machine)
    both = {"fused": peers.trl_log_probs(False, patched=True), "trl": peers.trl_log_probs(False)}
    yield case(head, _exact_log_probs, both, "log-probabilities")
    yield case(head._replace(frozen=True), _exact_log_probs, both, "log-probabilities, frozen head")
    both = {"fused": peers.trl_divergence(0.0, patched=True), "trl": peers.trl_divergence(0.0)}
    yield case(head, _oracle.linear_kl_div, both, "KL", _random_head)
