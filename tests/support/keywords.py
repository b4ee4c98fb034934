"""For each keyword, a value that changes the result, and the test that it does."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from .oracle import composed

_random = torch.Generator().manual_seed(0)
# Cubes, so that any dimension may hold the classes.
X, TEACHER = 3 * torch.randn(2, 6, 6, 6, generator=_random)
WEIGHT, TEACHER_WEIGHT, FACTORS = torch.rand(3, 6, 6, generator=_random)
TARGET = torch.randint(5, (6, 6), generator=_random)

# A value that changes the result, by the keyword's name.
VALUES = {
    "weight": WEIGHT[0] + 0.5,
    "size_average": False,
    "ignore_index": 2,
    "reduce": False,
    "reduction": "sum",
    "label_smoothing": 0.2,
    "dim": 0,
    "out_dtype": torch.float64,
    "denominator": 7,
    "logit_scale": 0.5,
    "softcap": 2.0,
    "z_loss": 0.1,
    "sample_weight": FACTORS,
    "linear_bias": WEIGHT[1],
    "target_bias": WEIGHT[2],
    "temperature": 2.0,
    "beta": 0.4,
    "mask": FACTORS > 0.5,
    "target_logit_scale": 0.5,
    "target_softcap": 2.0,
    "num_items_in_batch": 11,
    "shift_labels": TARGET.flip(0),
    "exclude": torch.stack([TARGET.T, TARGET, TARGET.flip(0)], -1),
    "vocab_size": 5,
    "labels": TARGET,
}


def _reduction(size_average=None, reduce=None, reduction="mean"):
    return "none" if reduce is False else "sum" if size_average is False else reduction


def loss64(x, size_average=None, reduce=None, reduction="mean", out_dtype=None, **options):
    loss = composed(x, TARGET, reduction=_reduction(size_average, reduce, reduction), **options)
    return loss.to(out_dtype or x.dtype)


def logits64(x, linear_bias=None, exclude=None, vocab_size=None):
    logits = F.linear(x, WEIGHT, linear_bias)[..., :vocab_size]
    if exclude is None:
        return logits
    gone = F.one_hot(exclude, 6).any(-2) & ~F.one_hot(TARGET, 6).bool()
    return logits.masked_fill(gone, -torch.inf)


def linear64(x, linear_bias=None, exclude=None, vocab_size=None, **options):
    return loss64(logits64(x, linear_bias, exclude, vocab_size), dim=-1, **options)


def keywords_of(*functions):
    parameters = [p for f in functions for p in inspect.signature(f).parameters.values()]
    return [p.name for p in parameters if p.default is not p.empty]


def step(f, **options):
    x = X.clone().requires_grad_()
    value = f(x, **options)
    return value, torch.autograd.grad(value, x, value.detach().cos())[0]


def assert_effect(ours, stock, keyword):
    found, usual = step(ours, **{keyword: VALUES[keyword]}), step(ours)
    assert_close(found, step(stock, **{keyword: VALUES[keyword]}), rtol=1e-4, atol=2e-5)
    with pytest.raises(AssertionError):
        assert_close(found, usual, rtol=1e-3, atol=1e-3)
