"""The code of docs/recipes.md, against plain torch in float64."""

import math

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
    assert_close(*results, rtol=1e-4, atol=2e-6, equal_nan=True)


@pytest.fixture(params=["some ignored", "all ignored"])
def ignoring(request):
    """Ignores some of the targets that it is given, or all."""
    step = 3 if request.param == "some ignored" else 1

    def ignore(target, value=-100):
        target.view(-1)[::step] = value
        return target

    return ignore


def mean_loss(x, target, **options):
    kept = (target != options.get("ignore_index", -100)).sum().clamp(min=1)
    return F.cross_entropy(x, target, reduction="sum", **options) / kept


def test_perplexity(device, ignoring):
    logits = [make_logits((2, length, 50), torch.bfloat16, device) for length in (3, 9)]
    batches = [(x, ignoring(make_target(x, -1))) for x in logits]
    x, target = (wide(torch.cat(parts, 1)) for parts in zip(*batches, strict=True))
    expected = mean_loss(x.mT, target).exp()
    assert_close(wide(RECIPES.perplexity(batches)), expected, rtol=1e-5, atol=0)


def test_mixup(device, ignoring):
    def stock(x, first, second):
        return 0.3 * mean_loss(x, first) + 0.7 * mean_loss(x, second)

    x = make_logits((16, 5), device=device)
    targets = [ignoring(make_target(x, ignore_index=index)) for index in (None, -100)]
    assert_same(lambda *given: RECIPES.mixup(*given, 0.3), stock, x, *targets)


def test_focal_loss(device, ignoring):
    def stock(x, target):
        p = x.softmax(1).gather(1, target.clamp(min=0)[:, None])[target >= 0]
        return -((1 - p) ** 2 * p.log()).sum() / max(1, len(p))

    x = make_logits((16, 5), device=device)
    assert_same(RECIPES.focal, stock, x, ignoring(make_target(x)))


def test_hard_example_mining(device, ignoring):
    def stock(x, mask):
        losses = F.cross_entropy(x, mask, ignore_index=255, reduction="none")[mask != 255]
        count = len(losses) // 4
        return losses.sort(descending=True).values[:count].sum() / max(1, count)

    x = make_logits((2, 5, 6, 7), device=device)
    mask = ignoring(make_target(x, ignore_index=255), 255).to(torch.uint8)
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


def test_an_additive_margin(device, ignoring):
    def stock(features, centres, target):
        cosines = F.normalize(features) @ F.normalize(centres).T
        return mean_loss(30 * (cosines - 0.35 * F.one_hot(target.clamp(min=0), 500)), target)

    centres, target = torch.randn(500, 64, device=device), torch.arange(8, device=device)
    # From rows that lead by over 17 nats to rows that are wrong.
    noise = torch.linspace(0.01, 4, 8, device=device)[:, None] * torch.randn_like(centres[:8])
    assert_same(RECIPES.additive_margin, stock, centres[:8] + noise, centres, ignoring(target))


@pytest.mark.parametrize("length", [7, 2])
def test_multi_token_prediction(device, ignoring, length):
    def stock(hidden, head, tokens):
        return sum(
            factor
            * mean_loss((hidden[d - 1, :, :-d] @ head.T).flatten(0, 1), tokens[:, d:].flatten())
            for d, factor in enumerate((1.0, 0.3, 0.1), 1)
        )

    hidden, head = torch.randn(3, 2, length, 8, device=device), torch.randn(11, 8, device=device)
    tokens = ignoring(torch.randint(11, (2, length), device=device))
    assert_same(RECIPES.multi_token, stock, hidden, head, tokens)


def test_simclr(device):
    def stock(first, second):
        views = F.normalize(torch.cat([first, second]))
        logits = (views @ views.T * 10).masked_fill(torch.eye(12, dtype=torch.bool), -torch.inf)
        return F.cross_entropy(logits, torch.arange(12).roll(6))

    assert_same(RECIPES.simclr, stock, *torch.randn(2, 6, 8, device=device))


def test_a_recommender(device, ignoring):
    users, items, log_q = (torch.randn(*s, device=device) / 2 for s in ((9, 4), (30, 4), (30,)))
    target = ignoring(torch.randint(10, (9,), device=device))
    seen = F.pad(torch.randint(10, 30, (9, 5), device=device), (0, 2), value=-100)

    def stock(logits):
        return F.cross_entropy(logits, wide(target))

    def scores(users, items):
        return (users @ items.T).scatter(1, seen[:, :5].cpu(), -torch.inf)

    assert_same(
        lambda users, items, log_q: RECIPES.recommender(users, items, target, seen, log_q),
        lambda users, items, log_q: stock(10 * scores(users, items) - log_q),
        users, items, log_q,
    )  # fmt: skip
    order = scores(wide(users), wide(items)).argsort(descending=True).tolist()
    places = [
        row.index(own) + 1 for row, own in zip(order, target.tolist(), strict=True) if own >= 0
    ]
    sums = {
        "recall": sum(place <= 10 for place in places),
        "ndcg": sum(1 / math.log2(place + 1) for place in places if place <= 10),
        "mrr": sum(1 / place for place in places),
    }
    for name, value in RECIPES.ranking_metrics(users, items, target, seen).items():
        assert value.item() == pytest.approx(sums[name] / max(1, len(places)))


def test_a_padded_head(device, ignoring):
    def stock(hidden, head, target):
        return F.cross_entropy((hidden @ head[:50].T).mT, target, ignore_index=-1)

    hidden, head = torch.randn(2, 7, 8, device=device), torch.randn(64, 8, device=device)
    target = ignoring(torch.randint(50, (2, 7), device=device), -1)
    assert_same(lambda *given: RECIPES.gpt_loss(*given, 50), stock, hidden, head, target)
