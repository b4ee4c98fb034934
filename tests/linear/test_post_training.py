"""The manual's recipes and the two examples, against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ..support.heads import make_head
from ..support.manual import functions_of


@pytest.fixture
def recipes():
    return functions_of("post-training.md")


@pytest.fixture(params=["some ignored", "all ignored"])
def batch(device, request):
    hidden, head, _, target = make_head((4, 6), device=device)
    target = target.fill_(-100) if request.param == "all ignored" else target
    return hidden, head, target, (hidden @ head.T).log_softmax(-1)


def assert_same(loss, expected, leaves):
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(x, leaves) for x in (loss, expected)), rtol=1e-4, atol=1e-6)


def test_grpo(recipes, batch):
    hidden, head, target, log_p = batch
    kept = target != -100
    log_prob = -F.nll_loss(log_p.mT, target, reduction="none")
    old, reference = (log_prob.detach() + 0.3 * torch.randn_like(log_prob) * kept for _ in range(2))
    advantage = torch.tensor([1.0, -1, 0.5, -2], device=hidden.device)
    ratio, drift = (log_prob - old).exp(), reference - log_prob
    clipped = torch.where(advantage[:, None] > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    each = 0.04 * (drift.exp() - drift - 1) - clipped * advantage[:, None]
    expected = (each + 0.01 * (log_p.exp() * log_p).sum(-1))[kept].sum() / max(1, kept.sum())
    loss = recipes.grpo(hidden, head, target, old, reference, advantage)
    assert_same(loss, expected, (hidden, head))


def test_dpo(recipes, batch):
    hidden, head, target, log_p = batch
    reference = torch.randn(4, device=hidden.device)
    reward = -F.nll_loss(log_p.mT, target, reduction="none").sum(1) - reference
    expected = F.softplus(0.1 * (reward[2:] - reward[:2])).mean()
    assert_same(recipes.dpo(hidden, head, target, reference), expected, (hidden, head))


def test_top_k_distillation(recipes, batch):
    hidden, head, target, log_p = batch
    kept, top = target != -100, (3 * torch.randn_like(log_p)).log_softmax(-1).topk(5)
    top.values[0, 0, 3:], top.values[1, 0, 4], top.values[~kept] = (
        -torch.inf,
        -torch.inf,
        -torch.inf,
    )
    teacher = torch.zeros_like(log_p).scatter(-1, top.indices, top.values.softmax(-1))
    expected = F.kl_div(log_p[kept], teacher[kept], reduction="sum") / max(1, kept.sum())
    classes = top.indices.masked_fill(~kept[..., None], -100)
    classes[0, 0, 3:] = -100
    loss = recipes.top_k_distillation(hidden, head, classes, top.values)
    assert_same(loss, expected, (hidden, head))


@pytest.mark.parametrize("sharpness", [1, 30])
def test_a_stored_teacher_with_its_tail(recipes, batch, sharpness):
    hidden, head, target, _ = batch
    teacher, kept = (sharpness * torch.randn_like(hidden), head.detach().flip(0)), target != -100
    classes, log_probs = recipes.store_teacher(*teacher, target, k=5)
    order = (teacher[0] @ teacher[1].T).argsort(descending=True)

    def buckets(hidden, head):
        log_p = (hidden.double() @ head.double().T).log_softmax(-1).gather(-1, order)[kept]
        return torch.cat([log_p[:, :5], log_p[:, 5:].logsumexp(1, keepdim=True)], 1)

    assert classes.dtype == torch.int32
    assert_close(log_probs[kept], buckets(*teacher).float(), rtol=1e-5, atol=1e-4)
    expected = F.kl_div(buckets(hidden, head), buckets(*teacher), reduction="sum", log_target=True)
    loss = recipes.distill_stored(hidden, head, classes, log_probs)
    assert_same(loss, expected.float() / max(1, kept.sum()), (hidden, head))


@pytest.mark.parametrize("example", ["distill", "policy_gradient"])
def test_an_example_gives_one_curve_in_less_memory(example):
    transformers = pytest.importorskip("transformers")
    from examples import distill, policy_gradient

    def model(width):
        sizes = {"vocab_size": 3000, "n_embd": width, "n_layer": 1, "n_head": 2}
        tokens = {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(initializer_range=0.3, **sizes, **tokens)
        return transformers.GPT2LMHeadModel(config)

    batches, runs = torch.randint(3000, (2, 4, 16)), []
    for fused in (False, True):
        torch.manual_seed(0)
        if example == "distill":
            runs.append(distill.distil(model(8), model(16), batches, fused))
        else:
            runs.append(policy_gradient.reinforce(model(8), batches, fused))
    assert runs[1].curve == pytest.approx(runs[0].curve, rel=1e-4)
    assert runs[1].peak_bytes < runs[0].peak_bytes / 2
