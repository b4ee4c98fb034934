"""Every backend against torch.nn.CrossEntropyLoss in float64, with torch's own arguments."""

import itertools
from unittest import mock

import pytest
import torch

import fused_ce
from fused_ce._device import POLICIES

from ..support.backends import forced
from ..support.oracle import (
    DTYPES,
    REDUCTIONS,
    check,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 13), (5, 517), (2, 5, 3, 7)])
def test_every_combination_of_options(backend, dtype, shape):
    x = make_logits(shape, dtype, backend.device)
    weights = [None, make_weight(shape[1], x)]
    for weight, smoothing, reduction in itertools.product(weights, [0.0, 0.2], REDUCTIONS):
        loss, _ = check(x, make_target(x), weight, label_smoothing=smoothing, reduction=reduction)
        assert loss.dtype == dtype


# Around each vector width, tile size, launch-table row and segment length; then real vocabularies.
CLASSES = [
    1,
    2,
    3,
    8,
    10,
    17,
    31,
    32,
    33,
    64,
    129,
    256,
    513,
    1000,
    4099,
    16385,
    30522,
    50257,
    65537,
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", CLASSES)
def test_any_number_of_classes_at_any_alignment(backend, dtype, classes):
    rows = 3 if classes > 1000 else 11
    x = make_logits(1 + rows * classes, dtype, backend.device)[1:].view(rows, classes)
    check(x, make_target(x), reduction="none")
    check(x.clone(), make_target(x), make_weight(classes, x), label_smoothing=0.1)


def test_the_largest_vocabulary_in_one_row(backend):
    x = make_logits((1, 262144), torch.bfloat16, backend.device)
    check(x, make_target(x))


@pytest.mark.parametrize("shape", [(1031, 10), (600, 64), (3, 21, 23, 29), (2, 300, 9)])
def test_many_positions(backend, shape):
    x = make_logits(shape, device=backend.device)
    check(x, make_target(x, ignore_index=255), ignore_index=255)
    check(x, make_target(x), reduction="none")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(8192, 1000), (19, 50257), (67, 128256), (4, 21, 128, 128), (70001, 10)]
)
def test_large_inputs(real_kernel, dtype, shape):
    x = make_logits(shape, dtype, real_kernel.device)
    check(x, make_target(x), out_dtype=torch.float32, expected_grad=1.0 if shape[0] % 2 else None)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_one_unbatched_row(backend, reduction):
    x = make_logits(37, device=backend.device)
    check(x, torch.tensor(5, device=x.device), make_weight(37, x), reduction=reduction)
    check(x, make_probabilities(x, 0), reduction=reduction)


@pytest.mark.parametrize("ignore_index", [0, 4, -1, 2**40])
def test_any_ignore_index(backend, ignore_index):
    x = make_logits((9, 5), device=backend.device)
    target = make_target(x, ignore_index=ignore_index)
    check(x, target, make_weight(5, x), ignore_index=ignore_index, label_smoothing=0.1)


@pytest.mark.parametrize("smoothing", [-0.5, 1.0, 1])
def test_the_ends_of_label_smoothing(backend, smoothing):
    x = make_logits((6, 19), device=backend.device)
    check(x, make_target(x), label_smoothing=smoothing)


def test_uint8_targets(backend):
    x = make_logits((9, 200), device=backend.device)
    check(x, make_target(x, ignore_index=255).byte(), ignore_index=255)
    # 156 is -100 modulo 256, and must still be a class.
    check(x, torch.full((9,), 156, dtype=torch.uint8, device=x.device))


@pytest.mark.parametrize(
    ("dtype", "target_dtype"),
    [
        *zip(DTYPES, DTYPES, strict=True),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.half),
    ],
)
@pytest.mark.parametrize("shape", [(6, 11), (4, 1003), (2, 6, 5, 7)])
def test_probability_targets(backend, dtype, target_dtype, shape):
    x = make_logits(shape, dtype, backend.device)
    target, weight = make_probabilities(x, dtype=target_dtype), make_weight(shape[1], x)
    loss, _ = check(x, target)
    assert loss.dtype == torch.promote_types(dtype, target_dtype)
    for reduction in REDUCTIONS:
        check(x, target, weight, label_smoothing=0.15, reduction=reduction)


@pytest.mark.parametrize("margin", [8.0, 17.0, 25.0])
@pytest.mark.parametrize("column", [0, 20000, 40000])
def test_confident_predictions_keep_their_small_loss(kernel, margin, column):
    x = torch.randn(2, 40001, device=kernel.device) / 4
    x[:, column] = margin
    check(x, torch.full((2,), column, device=x.device), reduction="none")


def test_a_maximum_that_keeps_rising(backend):
    x = torch.linspace(-300, 300, 20011, device=backend.device).repeat(3, 1)
    check(x, make_target(x), reduction="none")
    check(x, make_target(x), expected_grad=1.0)


def test_the_module_and_the_function_class_take_the_same_arguments(backend):
    def module(x, target, weight, **options):
        return fused_ce.CrossEntropyLoss(weight, **options)(x, target)

    def positional(x, target, weight, ignore_index, reduction, label_smoothing):
        arguments = (weight, None, ignore_index, None, reduction, label_smoothing)
        return fused_ce.FusedCrossEntropyFunction.apply(x, target, *arguments)

    x = make_logits((6, 9), device=backend.device)
    options = {"ignore_index": 2, "reduction": "sum", "label_smoothing": 0.1}
    for function in (module, positional):
        check(x, make_target(x, None, 2), make_weight(9, x), loss_function=function, **options)


@pytest.mark.parametrize("slow_exp", [False, True])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("shape", [(11, 100), (7, 5, 40), (2, 9, 131)])
def test_the_torch_backend_in_uneven_blocks_with_either_exponential(shape, dtype, slow_exp):
    policy = POLICIES["cpu"]._replace(block_elements=800, slow_exp=slow_exp)
    x = make_logits(shape, dtype, "cpu")
    with forced("torch"), mock.patch.dict(POLICIES, cpu=policy):
        check(x, make_target(x), reduction="none")
        check(x, make_target(x), label_smoothing=0.1, logit_scale=0.7)
        check(x, make_target(x), softcap=5.0)
