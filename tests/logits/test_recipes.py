"""The code of docs/recipes.md, against plain torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fused_ce

from ..support.backends import operators_run
from ..support.manual import functions_of
from ..support.oracle import make_logits, make_target, wide

RECIPES = functions_of("recipes.md")


def assert_same(recipe, stock, *inputs):
    """Every floating-point tensor gets a gradient, and a kernel must run."""
    results = []
    for function, given in ((recipe, inputs), (stock, [wide(x) for x in inputs])):
        learning = [x.requires_grad_() for x in given if x.is_floating_point()]
        with operators_run() as ran:
            loss = function(*given)
        assert any(name.endswith("_forward") for name in ran) == (function is recipe)
        results.append([wide(x) for x in (loss, *torch.autograd.grad(loss, learning))])
    assert_close(*results, rtol=1e-4, atol=2e-6)


def test_perplexity(device):
    logits = [make_logits((2, length, 50), torch.bfloat16, device) for length in (3, 9)]
    batches = [(x, make_target(x, -1)) for x in logits]
    x, target = (wide(torch.cat(parts, 1)) for parts in zip(*batches, strict=True))
    expected = F.cross_entropy(x.mT, target).exp()
    assert_close(wide(RECIPES.perplexity(batches)), expected, rtol=1e-5, atol=0)


def test_mixup(device):
    def stock(x, first, second):
        return 0.3 * F.cross_entropy(x, first) + 0.7 * F.cross_entropy(x, second)

    x = make_logits((16, 5), device=device)
    targets = [make_target(x, ignore_index=None) for _ in range(2)]
    assert_same(lambda *given: RECIPES.mixup(*given, 0.3), stock, x, *targets)


def test_focal_loss(device):
    def stock(x, target):
        p = x.softmax(1).gather(1, target[:, None])
        return -((1 - p) ** 2 * p.log()).mean()

    x = make_logits((16, 5), device=device)
    assert_same(RECIPES.focal, stock, x, make_target(x, ignore_index=None))


def test_hard_example_mining(device):
    def stock(x, mask):
        losses = F.cross_entropy(x, mask, ignore_index=255, reduction="none")[mask != 255]
        return losses.sort(descending=True).values[: len(losses) // 4].mean()

    x = make_logits((2, 5, 6, 7), device=device)
    mask = make_target(x, ignore_index=255).to(torch.uint8)
    assert_same(RECIPES.hardest_pixels, stock, x, mask)
    with pytest.raises(RuntimeError, match="Long"):
        fused_ce.cross_entropy(x, mask, ignore_index=255)


def test_distillation_on_images(device):
    def stock(student, teacher):
        terms = F.kl_div((student / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="none")
        return 4 * terms.sum(1).mean()

    assert_same(RECIPES.distill_pixels, stock, *make_logits((2, 2, 5, 6, 7), device=device))


def test_a_contrastive_loss(device):
    def stock(images, texts, log_scale):
        logits = log_scale.exp() * F.normalize(images) @ F.normalize(texts).T
        pairs = torch.arange(len(logits))
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2

    features = torch.randn(2, 12, 8, device=device)
    assert_same(RECIPES.contrastive, stock, *features, torch.tensor(2.0, device=device))


def test_an_additive_margin(device):
    def stock(features, centres, target):
        cosines = F.normalize(features) @ F.normalize(centres).T
        return F.cross_entropy(30 * (cosines - 0.35 * F.one_hot(target, len(centres))), target)

    centres, target = torch.randn(500, 64, device=device), torch.arange(8, device=device)
    # From rows that lead by over 17 nats to rows that are wrong.
    noise = torch.linspace(0.01, 4, 8, device=device)[:, None] * torch.randn_like(centres[:8])
    assert_same(RECIPES.additive_margin, stock, centres[:8] + noise, centres, target)


def test_multi_token_prediction(device):
    def stock(hidden, head, tokens):
        losses = (
            factor * F.cross_entropy((hidden[d - 1, :, :-d] @ head.T).mT, tokens[:, d:])
            for d, factor in enumerate((1.0, 0.3, 0.1), 1)
        )
        return sum(losses)

    hidden, head = torch.randn(3, 2, 7, 8, device=device), torch.randn(11, 8, device=device)
    tokens = torch.randint(11, (2, 7), device=device)
    assert_same(RECIPES.multi_token, stock, hidden, head, tokens)
