"""The identities in docs/mathematics.md."""

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from examples.coin import estimate_heads
from fused_ce import cross_entropy, kl_div_with_logits, token_stats

from ..support.oracle import make_logits, make_target, make_weight


def test_the_loss_is_the_negative_log_likelihood_of_the_softmax(kernel):
    x = make_logits((8, 30), device=kernel.device)
    target, weight = make_target(x), make_weight(30, x)
    assert_close(cross_entropy(x, target, weight), nn.NLLLoss(weight)(nn.LogSoftmax(1)(x), target))
    assert_close(cross_entropy(x, target, reduction="none"), -token_stats(x, target).log_prob)


def test_two_classes_give_binary_cross_entropy_on_the_difference(kernel):
    x = make_logits((8, 2), device=kernel.device)
    target = make_target(x, ignore_index=None)
    binary = F.binary_cross_entropy_with_logits(x[:, 1] - x[:, 0], target.float())
    assert_close(cross_entropy(x, target), binary)


def test_divergence_is_cross_entropy_minus_entropy(kernel):
    student, teacher = make_logits((2, 8, 30), device=kernel.device)
    entropy = token_stats(teacher, make_target(teacher)).entropy.mean()
    assert_close(
        kl_div_with_logits(student, teacher), cross_entropy(student, teacher.softmax(1)) - entropy
    )
    assert kl_div_with_logits(teacher, teacher) == 0


def test_seven_heads_in_ten_tosses_give_an_estimate_of_seven_tenths():
    assert abs(estimate_heads(7, 10) - 0.7) < 1e-5
