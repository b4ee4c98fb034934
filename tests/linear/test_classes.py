"""Excluded classes, a padded vocabulary, labels beside a divergence, and int32 ids."""

import contextlib

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fused_ce
from fused_ce import _oracle
from fused_ce._bench.measure import peak_bytes

from ..support import gpu_policy
from ..support.heads import make_head, several
from ..support.oracle import DTYPES, REDUCTIONS, assert_relative_norm, make_upstream, wide

REAL, PADDED = 290, 320


def calls(dtype=torch.float32, device="cpu", rows=(3, 5), reduction="mean"):
    """By name: the function, its operands after the student's head, and its keywords."""
    *teacher, _, _ = make_head(rows, 5, PADDED, dtype, device)
    target = make_head(rows, 1, REAL, device=device)[3]
    exclude = torch.randint(REAL, (*rows, 60), device=device)
    exclude[..., 0], exclude[..., 1], exclude[..., 2] = target, -100, exclude[..., 3]
    teacher, how = [x.detach() for x in teacher], {"reduction": reduction}
    padded = {"vocab_size": REAL, "softcap": 8.0}
    mixed = {"labels": target.int(), "kl_weight": 0.7, "ce_weight": 0.2, "temperature": 2.0}
    mask = torch.rand(rows, device=device) < 0.8
    return {
        "exclude": ("linear_cross_entropy", [target], how | {"exclude": exclude, "z_loss": 0.01}),
        "exclude stats": (
            "linear_token_stats",
            [several(target, REAL).int()],
            {"exclude": exclude.int()},
        ),
        "padded": ("linear_cross_entropy", [target.int()], how | padded | {"label_smoothing": 0.1}),
        "padded stats": ("linear_token_stats", [target], padded),
        "padded divergence": ("linear_kl_div", teacher, how | padded | {"beta": 0.5}),
        "labels": ("linear_kl_div", teacher, how | mixed),
        "labels with all else": ("linear_kl_div", teacher, how | mixed | padded | {"mask": mask}),
    }


NAMES = list(calls())


def check(head, call, precision, wrap=lambda function: function):
    name, operands, options = call
    results, head64 = [], [wide(x).requires_grad_(x.requires_grad) for x in head]
    for function, (hidden, weight, bias), convert in (
        (wrap(getattr(fused_ce, name)), head, lambda x: x),
        (getattr(_oracle, name), head64, wide),
    ):
        keywords = {key: convert(value) for key, value in options.items()}
        found = function(hidden, weight, *map(convert, operands), linear_bias=bias, **keywords)
        outputs = [found] if torch.is_tensor(found) else [*found[:3]]
        torch.manual_seed(1)
        upstream = [make_upstream(x.to(precision)).to(x.dtype) for x in outputs]
        learning = [x for x in (hidden, weight, bias) if x.requires_grad]
        results.append([*outputs, *torch.autograd.grad(outputs, learning, upstream)])
    for found, expected in zip(*results, strict=True):
        assert_relative_norm(found, expected.detach(), max(2e-5, 3 * torch.finfo(precision).eps))
    assert (
        "vocab_size" not in options or not results[0][-1][REAL:].any() or not head[2].requires_grad
    )


@pytest.mark.parametrize("policy", ["cpu", "gpu", "gpu capturing"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_every_plan(name, dtype, policy):
    for rows, reduction in zip((6, 12, 40, 40), (*REDUCTIONS, "mean"), strict=True):
        head = make_head((rows,), 8, PADDED, dtype)[:3]
        with gpu_policy.policy(policy, tile_bytes=4096, least_scratch_bytes=4096):
            check(head, calls(dtype, rows=(rows,), reduction=reduction)[name], dtype)


def test_every_backend(backend):
    for call in calls(device=backend.device, rows=(4,)).values():
        check(make_head((4,), 8, PADDED, device=backend.device)[:3], call, torch.float32)


@pytest.mark.as_users_route
@pytest.mark.parametrize("mode", ["small", "frozen", "autocast", "compiled"])
@pytest.mark.parametrize("name", NAMES)
def test_modes(name, mode):
    head = make_head(classes=PADDED)[:3]
    torch.compiler.reset()
    if mode == "compiled":
        compiled = lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")  # noqa: E731
        return check(head, calls()[name], torch.float32, compiled)
    if mode == "frozen":
        head = head[0], head[1].detach(), head[2].detach()
    in_tiles = gpu_policy.policy("cpu", few_elements=0)
    with contextlib.nullcontext() if mode == "small" else in_tiles:
        if mode == "autocast":
            return check(head, calls()[name], torch.bfloat16, torch.autocast("cpu"))
        check(head, calls()[name], torch.float32)


def test_it_is_exact_when_the_excluded_classes_hold_nearly_all_the_probability():
    hidden, weight, bias, target = make_head(classes=PADDED)
    bias = bias.detach().index_fill(0, torch.tensor([7, 200]), 80.0).requires_grad_()
    options = {"exclude": torch.tensor([7, 200]).expand(3, 5, 2), "reduction": "none"}
    target = target.masked_fill((target == 7) | (target == 200), 1)
    check((hidden, weight, bias), ("linear_cross_entropy", [target], options), torch.float32)


def test_padding_may_hold_anything_and_is_not_copied():
    hidden, weight, _, target = make_head((8,), 64, 20_000)
    weight.data[19_990:] = torch.nan

    def step(weight, **options):
        loss = fused_ce.linear_cross_entropy(hidden, weight, target % 19_990, **options)
        return loss, *torch.autograd.grad(loss, (hidden, weight))

    *found, gradient = step(weight, vocab_size=19_990)
    assert_close((*found, gradient[:19_990]), step(weight[:19_990].detach().requires_grad_()))
    assert peak_bytes(lambda: step(weight, vocab_size=19_990), weight.device) < 1.2 * weight.nbytes


@pytest.mark.parametrize("rows", [4, 40])
def test_labels_take_no_further_gemm(rows):
    hidden, weight, _, labels = make_head((rows,))
    with FlopCounterMode(display=False) as counter, gpu_policy.profiled() as seen:
        fused_ce.linear_kl_div(hidden, weight, hidden * 2, weight, labels=labels % 77).backward()
    assert counter.get_total_flops() == 4 * 2 * rows * 8 * 77
    assert sum(a[0] * a[1] * b[1] for a, b in seen.gemms) == 4 * rows * 8 * 77


@pytest.mark.parametrize("route", ["tiles", "whole"])
@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        ("exclude", {"exclude": torch.full((3, 5, 2), PADDED)}, IndexError, "exclude 320 is out"),
        (
            "exclude",
            {"vocab_size": REAL, "exclude": torch.full((3, 5, 1), REAL)},
            IndexError,
            "290",
        ),
        ("exclude", {"exclude": torch.zeros(3, 5).long()}, ValueError, "exclude must have the sh"),
        ("exclude", {"exclude": torch.zeros(3, 5, 2)}, TypeError, "exclude must be an int64"),
        ("exclude", {"label_smoothing": 0.1}, ValueError, "exclude cannot go with"),
        ("exclude stats", {"softcap": 5.0}, ValueError, "exclude cannot go with"),
        ("padded", {"vocab_size": 100}, IndexError, "out of bounds"),
        ("padded", {"vocab_size": PADDED + 1}, ValueError, "has only 320 rows"),
        ("padded stats", {"vocab_size": 0}, ValueError, "vocab_size must be from 1"),
        ("labels", {"labels": torch.full((3, 5), PADDED)}, IndexError, "out of bounds"),
        ("labels", {"labels": None}, ValueError, "need labels"),
    ],
)
def test_bad_input(route, name, changes, error, words):
    (function, operands, options), (hidden, weight, *_) = calls()[name], make_head(classes=PADDED)
    given = [x for x in (hidden, weight, *operands, *changes.values()) if torch.is_tensor(x)]
    before = [x.clone() for x in given]
    few = 0 if route == "tiles" else 1 << 18
    with gpu_policy.policy("cpu", few_elements=few), pytest.raises(error, match=words):
        getattr(fused_ce, function)(hidden, weight, *operands, **options | changes)
    assert_close(given, before, rtol=0, atol=0)
