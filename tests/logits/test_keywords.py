"""Every keyword of every entry point has its effect. A new one fails until it has a case."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_ce
from fused_ce._linear import terms as losses
from fused_ce.integrations.transformers import causal_lm_loss

from ..support.backends import always_in_blocks, operators_run, rerouted, two_pass_at_any_size
from ..support.keywords import (
    TARGET,
    TEACHER,
    TEACHER_WEIGHT,
    WEIGHT,
    X,
    assert_effect,
    keywords_of,
    linear64,
    logits64,
    loss64,
    step,
)
from ..support.oracle import composed, divergence64, token_stats64

pytestmark = pytest.mark.filterwarnings("ignore:size_average")


def linear_stats64(
    x, linear_bias=None, exclude=None, vocab_size=None, ignore_index=-100, **options
):
    logits = logits64(x, linear_bias, exclude, vocab_size)
    fields = token_stats64(logits, TARGET, ignore_index=ignore_index, **options)
    return torch.stack(fields) * (ignore_index != TARGET)


def linear_kl64(x, linear_bias=None, target_bias=None, vocab_size=None, labels=None, **options):
    def head(hidden, weight, bias, prefix):
        z = F.linear(hidden, weight, bias)[..., :vocab_size] * options.pop(
            f"{prefix}logit_scale", 1
        )
        cap = options.pop(f"{prefix}softcap", None)
        return cap * (z / cap).tanh() if cap else z

    logits = head(x, WEIGHT, linear_bias, ""), head(TEACHER, TEACHER_WEIGHT, target_bias, "target_")
    hard = 0 if labels is None else composed(logits[0], labels, dim=-1)
    return divergence64(*logits, **options) + hard


def causal64(x, num_items_in_batch=None, shift_labels=None, ignore_index=-100, **options):
    shifted = F.pad(TARGET[:, 1:], (0, 1), value=ignore_index)
    target = shifted if shift_labels is None else shift_labels
    options |= {"denominator": num_items_in_batch, "ignore_index": ignore_index}
    return composed(x, target, dim=-1, **options)


def with_module(x, sample_weight=None, **options):
    return fused_ce.CrossEntropyLoss(**options)(x, TARGET, sample_weight=sample_weight)


def with_linear_module(x, sample_weight=None, return_stats=False, exclude=None, **options):
    module = fused_ce.LinearCrossEntropyLoss(6, 6, **options).to(x.dtype)
    module.linear.weight.data.copy_(WEIGHT)
    return module(
        x, TARGET, sample_weight=sample_weight, return_stats=return_stats, exclude=exclude
    )


def fields(stats):
    return torch.stack(stats[:3])


Function = fused_ce.FusedCrossEntropyFunction
# name: (whose signatures to read, a call from logits or hidden states, the same from torch)
ENTRY_POINTS = {
    "cross_entropy": (
        [fused_ce.cross_entropy],
        lambda x, **o: fused_ce.cross_entropy(x, TARGET, **o),
        loss64,
    ),
    "FusedCrossEntropyFunction": (
        [Function.forward],
        lambda x, **o: Function.apply(x, TARGET, **o),
        loss64,
    ),
    "CrossEntropyLoss": (
        [fused_ce.CrossEntropyLoss, fused_ce.CrossEntropyLoss.forward],
        with_module,
        loss64,
    ),
    "token_stats": (
        [fused_ce.token_stats],
        lambda x, **o: fields(fused_ce.token_stats(x, TARGET, **o)),
        lambda x, **o: torch.stack(token_stats64(x, TARGET, **o)),
    ),
    "kl_div_with_logits": (
        [fused_ce.kl_div_with_logits],
        lambda x, **o: fused_ce.kl_div_with_logits(x, TEACHER, **o),
        lambda x, **o: divergence64(x, TEACHER, **o),
    ),
    "linear_cross_entropy": (
        [fused_ce.linear_cross_entropy],
        lambda x, **o: fused_ce.linear_cross_entropy(x, WEIGHT.to(x), TARGET, **o),
        linear64,
    ),
    "LinearCrossEntropyLoss": (
        [fused_ce.LinearCrossEntropyLoss, fused_ce.LinearCrossEntropyLoss.forward],
        with_linear_module,
        linear64,
    ),
    "linear_token_stats": (
        [fused_ce.linear_token_stats],
        lambda x, **o: fields(fused_ce.linear_token_stats(x, WEIGHT.to(x), TARGET, **o)),
        linear_stats64,
    ),
    "linear_kl_div": (
        [fused_ce.linear_kl_div],
        lambda x, **o: fused_ce.linear_kl_div(x, WEIGHT.to(x), TEACHER, TEACHER_WEIGHT, **o),
        linear_kl64,
    ),
    "causal_lm_loss": ([causal_lm_loss], lambda x, **o: causal_lm_loss(x, TARGET, **o), causal64),
}


def overwrites_the_logits(ours, stock, monkeypatch):
    for hint in (False, True):
        logits = X.clone().requires_grad_() * 1
        ours(logits, inplace_backward=hint).backward()
        assert torch.equal(logits, X) != hint


def writes_the_gradient_in_forward(ours, stock, monkeypatch):
    x = X.clone().requires_grad_()
    with rerouted(two_pass_at_any_size()):
        expected, loss = torch.autograd.grad(stock(x), x), ours(x, expected_grad=1.0)
    x.data.fill_(torch.nan)
    assert_close(torch.autograd.grad(loss, x), expected)


def chunks_seen(ours, monkeypatch, x, **options):
    seen, forward = [], losses.operators.forward

    def spy(backend, inputs, *rest, **keywords):
        seen.append(inputs.logits)
        return forward(backend, inputs, *rest, **keywords)

    monkeypatch.setattr(losses.operators, "forward", spy)
    with torch.no_grad(), rerouted(always_in_blocks()):
        ours(x, **options)
    return seen


def limits_the_rows(ours, stock, monkeypatch):
    assert [len(chunk) for chunk in chunks_seen(ours, monkeypatch, X, chunk_size=9)] == [9] * 4


def widens_the_logits(ours, stock, monkeypatch):
    for asked, found in ((None, torch.bfloat16), (torch.float32, torch.float32)):
        assert chunks_seen(ours, monkeypatch, X.bfloat16(), logits_dtype=asked)[0].dtype == found


def adds_the_statistics(ours, stock, monkeypatch):
    loss, stats = ours(X, return_stats=True)
    assert_close((loss, fields(stats)), (stock(X), linear_stats64(X)))


def bounds_the_rows_as_in_torch(ours, stock, monkeypatch):
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        pytest.skip("this torch has no linear loss")
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=9)
    assert chunks_seen(ours, monkeypatch, X.bfloat16(), options=options)[0].dtype == torch.float32
    assert_close(step(ours, options=options), step(stock))
    with pytest.raises(TypeError, match="LinearCrossEntropyOptions"):
        ours(X, options=object())


def keeps_no_logits(ours, stock, monkeypatch):
    with operators_run() as ran:
        assert_close(step(ours, low_memory=True), step(stock))
    assert "linear_forward" in ran and "cpu_forward" in ran


def weighs_the_two_terms(ours, stock, monkeypatch):
    divergence, both = stock(X), stock(X, labels=TARGET)
    found = ours(X, labels=TARGET, kl_weight=0.3, ce_weight=2.0)
    assert_close(found, 0.3 * divergence + 2 * (both - divergence))


def is_checked(ours, stock, monkeypatch):
    with pytest.raises(ValueError, match="vocab_size=7"):
        ours(X, vocab_size=7)


def shapes_the_layer(ours, stock, monkeypatch):
    options = {"out_features": (2, 3), "bias": True, "dtype": torch.float64}
    module = fused_ce.LinearCrossEntropyLoss(6, 4, **options)
    x, target = X[0].double(), TARGET.view(6, 2, 3) % 4
    assert module.linear.bias.shape == (24,)
    assert_close(module(x, target), F.cross_entropy(module.linear(x).view(6, 4, 2, 3), target))
    assert fused_ce.LinearCrossEntropyLoss(6, 4, device="meta").linear.weight.is_meta


# The keywords whose effect is not on the result.
EFFECTS = {
    "inplace_backward": overwrites_the_logits,
    "expected_grad": writes_the_gradient_in_forward,
    "chunk_size": limits_the_rows,
    "logits_dtype": widens_the_logits,
    "return_stats": adds_the_statistics,
    "options": bounds_the_rows_as_in_torch,
    "low_memory": keeps_no_logits,
    **dict.fromkeys(("kl_weight", "ce_weight"), weighs_the_two_terms),
    **dict.fromkeys(("out_features", "bias", "device", "dtype"), shapes_the_layer),
}


def test_every_loss_is_an_entry_point_here():
    others = {"TokenStats", "distributed", "explain", "integrations", "patch_torch", "use_backend"}
    others |= {"TopK", "linear_top_k"}  # which has no gradient: see tests/linear/test_top_k.py
    assert set(fused_ce.__all__) - others <= set(ENTRY_POINTS)


@pytest.mark.parametrize(
    ("name", "keyword"),
    [(name, key) for name, entry in ENTRY_POINTS.items() for key in keywords_of(*entry[0])],
)
def test_a_keyword_has_its_effect(name, keyword, monkeypatch):
    _, ours, stock = ENTRY_POINTS[name]
    if (name, keyword) == ("causal_lm_loss", "vocab_size"):
        return is_checked(ours, stock, monkeypatch)
    if keyword in EFFECTS:
        return EFFECTS[keyword](ours, stock, monkeypatch)
    assert_effect(ours, stock, keyword)
