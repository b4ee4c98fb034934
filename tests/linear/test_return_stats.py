"""The linear loss's `return_stats`: linear_token_stats's values, from the loss's own GEMMs."""

import pytest
import torch
from torch.testing import assert_close

from fused_ce import linear_cross_entropy, linear_token_stats, token_stats

from ..support.gpu_policy import profiled
from ..support.heads import TRANSFORM, make_head


@pytest.mark.parametrize(("reduction", "gemms"), [("mean", 3), ("none", 4)])
@pytest.mark.parametrize("options", [{}, TRANSFORM])
def test_the_loss_is_unchanged_and_no_gemm_is_added(backend, reduction, gemms, options):
    hidden, weight, bias, target = make_head(device=backend.device)
    options = {"linear_bias": bias, **options}
    expected = linear_token_stats(hidden, weight, target, **options)
    options |= {"reduction": reduction, "label_smoothing": 0.1, "sample_weight": target + 200}
    with profiled() as seen:
        loss, stats = linear_cross_entropy(hidden, weight, target, return_stats=True, **options)
        gradients = torch.autograd.grad(loss.sum(), (hidden, weight, bias))
    assert len(seen.gemms) <= gemms
    assert_close(stats, expected)
    assert type(stats) is type(expected) and not any(field.requires_grad for field in stats)
    plain = linear_cross_entropy(hidden, weight, target, **options)
    assert torch.equal(loss, plain)
    assert_close(gradients, torch.autograd.grad(plain.sum(), (hidden, weight, bias)))


def test_where_the_whole_logits_are_built():
    hidden, weight, _, target = make_head()
    learnt = torch.tensor(3.0, requires_grad=True)
    _, stats = linear_cross_entropy(hidden, weight, target, denominator=learnt, return_stats=True)
    assert_close(stats, linear_token_stats(hidden, weight, target))
    assert not any(field.requires_grad for field in stats)

    weight, target = weight.view(11, 7, 8), torch.randint(11, (5, 7))
    _, stats = linear_cross_entropy(hidden[0], weight, target, return_stats=True)
    assert_close(stats, token_stats(torch.einsum("nh,cdh->ndc", hidden[0], weight), target))


def test_compiled():
    hidden, weight, _, target = make_head()

    def step(loss_function):
        loss, stats = loss_function(hidden, weight, target, return_stats=True)
        assert not stats.entropy.requires_grad
        return loss, stats, torch.autograd.grad(loss, (hidden, weight))

    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True)
    assert_close(step(compiled), step(linear_cross_entropy))


def test_probabilities_have_no_token_statistics():
    hidden, weight, _, _ = make_head()
    with pytest.raises(ValueError, match="return_stats needs class indices"):
        linear_cross_entropy(hidden, weight, (hidden @ weight.T).softmax(-1), return_stats=True)
