"""Invalid calls raise torch's exception or a clear one of ours, and change no tensor."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fused_ce
from fused_ce import cross_entropy, kl_div_with_logits, token_stats

X, T = torch.arange(12.0).view(3, 4), torch.tensor([0, 3, 1])
P = X.softmax(1)

INVALID = {
    "batch size": (X, T[:2], {}),
    "2-d target": (X, T[:, None], {}),
    "float indices": (X, T.float(), {}),
    "int32 target": (X, T.int(), {}),
    "bool target": (X, T.bool(), {}),
    "uint8 image target": (X[None], torch.zeros(1, 4, dtype=torch.uint8), {}),
    "integer input": (X.long(), T, {}),
    "integer probabilities": (X, P.long(), {}),
    "0-d input": (X[0, 0], T[0], {}),
    "one row, two targets": (X[0], T[:2], {}),
    "no tensor": (X, [0, 3, 1], {}),
    "sparse input": (X.to_sparse(), T, {}),
    "two devices": (X, T, {"weight": torch.ones(4, device="meta")}),
    "weight size": (X, T, {"weight": torch.ones(3)}),
    "weight rank": (X, P, {"weight": torch.ones(1, 4)}),
    "weight dtype": (X, T, {"weight": torch.ones(4).double()}),
    "weight grad": (X, T, {"weight": torch.ones(4, requires_grad=True)}),
    "reduction": (X, T, {"reduction": "average"}),
    "smoothing": (X, T, {"label_smoothing": 1.5}),
    "smoothing type": (X, T, {"label_smoothing": None}),
    "ignore_index type": (X, T, {"ignore_index": 1.5}),
    "ignore_index bool": (X, T, {"ignore_index": True}),
    "ignore_index overflow": (X, T, {"ignore_index": 2**64}),
    "ignore_index with probabilities": (X, P, {"ignore_index": 0}),
    "target too large": (X, T + 1, {}),
    "no classes": (X[:, :0], T, {}),
}


def outcome(f, x, target, **options):
    try:
        return f(x, target, **options)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("case", INVALID)
@pytest.mark.parametrize("extras", [{}, {"z_loss": 0.1, "inplace_backward": True}])
def test_torchs_own_exception(case, extras):
    x, target, options = INVALID[case]
    before = x.clone()
    expected = outcome(F.cross_entropy, x, target, **options)
    found = outcome(cross_entropy, x, target, **options, **extras)
    if isinstance(expected, torch.Tensor):
        pytest.skip("this release of torch accepts the call")
    assert found == expected
    assert torch.equal(x.to_dense(), before.to_dense())


ODD = {
    "no rows": (X[:0], T[:0], {}),
    "no rows, sum": (X[:0], P[:0], {"reduction": "sum"}),
    "no pixels": (X[:, :, None][..., :0], T[:, None][:, :0], {"reduction": "none"}),
    "no classes, probabilities": (X[:, :0], P[:, :0], {}),
    "numpy numbers": (X, T, {"ignore_index": np.int64(3), "label_smoothing": np.float32(0.25)}),
    "tensor smoothing": (X, T, {"label_smoothing": torch.tensor(0.25)}),
    "float64 probabilities": (X, P.double(), {}),
    "float64 weight, probabilities": (X, P, {"weight": torch.ones(4).double()}),
    "zero weights": (X, T, {"weight": torch.zeros(4)}),
    "zero times -inf": (X.log(), (P > 0.5).float(), {"reduction": "none"}),
}


@pytest.mark.parametrize("case", ODD)
def test_odd_calls_that_torch_accepts(case):
    x, target, options = ODD[case]
    x = x.clone().requires_grad_()
    losses = [f(x, target, **options) for f in (cross_entropy, F.cross_entropy)]
    torch.testing.assert_close(*losses, equal_nan=True)
    gradients = [torch.autograd.grad(loss.sum(), x) for loss in losses]
    torch.testing.assert_close(*gradients, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"logit_scale": 0.0}, ValueError),
        ({"logit_scale": math.nan}, ValueError),
        ({"logit_scale": torch.tensor(2.0)}, TypeError),
        ({"softcap": 0}, ValueError),
        ({"softcap": math.inf}, ValueError),
        ({"z_loss": -0.1}, ValueError),
        ({"out_dtype": torch.int64}, TypeError),
        ({"denominator": 0}, ValueError),
        ({"denominator": torch.ones(2)}, ValueError),
        ({"denominator": 2, "reduction": "sum"}, ValueError),
        ({"expected_grad": "1"}, TypeError),
        ({"inplace_backward": "no"}, TypeError),
        ({"dim": 1.0}, TypeError),
    ],
)
def test_a_bad_keyword_is_named(options, error):
    for call in (cross_entropy, fused_ce.explain, lambda *_, **o: fused_ce.CrossEntropyLoss(**o)):
        with pytest.raises(error, match=next(iter(options))):
            call(X, T, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: cross_entropy(X, T, dim=2), IndexError, "dim 2 is out of range"),
        (lambda: token_stats(X, T[:2]), ValueError, r"shape \(3,\)"),
        (lambda: token_stats(X, P), TypeError, "class indices"),
        (lambda: token_stats(X.long(), T), TypeError, "floating-point"),
        (lambda: token_stats(X, T + 1), IndexError, "Target 4"),
        (lambda: token_stats(X, T, softcap=-1), ValueError, "softcap"),
        (lambda: token_stats(X[:, :0], T), ValueError, "no classes"),
        (lambda: kl_div_with_logits(X, X[:2]), ValueError, "target_logits must match"),
        (lambda: kl_div_with_logits(X, X, temperature=0), ValueError, "temperature"),
        (lambda: kl_div_with_logits(X, X, reduction="batchmean"), ValueError, "reduction"),
    ],
)
def test_other_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"logit_scale": torch.tensor(2.0)}, "follows no softcap, apply it yourself"),
        ({"logit_scale": 1e39}, "logit_scale.*too far from 1 for float32"),
        ({"logit_scale": 1e-46}, "logit_scale.*too far from 1 for float32"),
        ({"softcap": 1e39}, "softcap.*too far from 1 for float32"),
        ({"logit_scale": 1e25, "softcap": 1e-25}, "logit_scale / softcap"),
    ],
)
def test_a_scale_that_cannot_be_used_names_its_cure(options, words):
    for loss in (cross_entropy, token_stats):
        with pytest.raises((TypeError, ValueError), match=words):
            loss(X, T, **options)
    with pytest.raises(ValueError, match="temperature"):
        kl_div_with_logits(X, X, temperature=1e-40)


def test_a_sample_weight_that_needs_a_gradient_is_refused():
    def losses(factors):
        yield lambda: cross_entropy(X, T, sample_weight=factors)
        yield lambda: cross_entropy(X.double(), T, sample_weight=factors)
        yield lambda: fused_ce.FusedCrossEntropyFunction.apply(X, T, sample_weight=factors)
        yield lambda: fused_ce.linear_cross_entropy(X, torch.eye(4), T, sample_weight=factors)

    factors = torch.ones(3, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        for loss in losses(dual):
            with pytest.raises(ValueError, match=r'detach.*reduction="none"'):
                loss()
    for loss in losses(factors):
        with pytest.raises(ValueError, match=r'detach.*reduction="none"'):
            loss()
        with torch.no_grad():
            assert loss().isfinite()


def test_a_sparse_weight_is_left_for_torch_to_refuse():
    with pytest.raises(NotImplementedError, match="Sparse"):
        fused_ce.cross_entropy(torch.randn(2, 3), torch.tensor([0, 1]), torch.ones(3).to_sparse())
