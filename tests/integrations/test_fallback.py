"""What a fused head follows without its logits, and how it computes them for everything else."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss

from ..support.oracle import assert_relative_norm
from ..support.trainers import (
    assert_falls_back,
    assert_same_step,
    flat,
    fusion_of,
    make_batch,
    make_model,
    with_loss,
)

pytest.importorskip("transformers")

from ..support import chains

pytestmark = pytest.mark.filterwarnings("error:fuse_")
both = pytest.mark.parametrize("fuse", [fuse_loss, fuse_lm_head])


def test_random_chains_give_the_stock_step():
    verdicts = [chains.verdict(seed) for seed in range(150)]
    assert [each for each in verdicts if ":" in each] == []
    assert min(verdicts.count("skipped"), verdicts.count("fell back")) > 40


def rule_out(z, t):
    z[:, :, [0, 2]] = torch.finfo(z.dtype).min
    return flat(z, t)


def scale_in_place(z, t):
    same = z
    z += RAMP
    z /= 2
    return flat(same, t)


def change_after_the_loss(z, t):
    loss = flat(z, t)
    z /= 4
    return loss


def change_a_contiguous_copy(z, t):
    view = z[:, :-1]
    contiguous = view.contiguous()
    contiguous /= 4
    return flat(view, t[:, 1:]) + flat(contiguous, t[:, 1:])


RAMP = torch.linspace(0.5, 2, 101)
FOLLOWED = {
    "bias, then a cap": lambda z, t: flat(3 * torch.tanh((RAMP[None] + z) / 4), t),
    "tensor factor": lambda z, t: flat(z * RAMP[7], t),
    "factor for each class": lambda z, t: flat(z * RAMP, t),
    "shifted": lambda z, t: flat(z[..., :-1, :].contiguous(), t[:, 1:]),
    "masked": lambda z, t: F.cross_entropy(z[t > 50], t[t > 50]),
    "bounded by the labels": lambda z, t: flat(
        z[:, (t[0] < 0).long().sum() :], t[:, (t[0] < 0).long().sum() :]
    ),
    "one sequence": lambda z, t: F.cross_entropy(z[1].unsqueeze(0).squeeze(), t[1]),
    "one position": lambda z, t: F.cross_entropy(z[0, -1], t[0, -1]),
    "fewer classes": lambda z, t: flat(z[..., :60], t.clamp(max=59)),
    "ruled out": rule_out,
    "in place": scale_in_place,
    "classes second": lambda z, t: F.cross_entropy(z.transpose(1, 2), t),
    "time first": lambda z, t: F.cross_entropy(z.permute(1, 2, 0), t.T),
    "options": lambda z, t: flat(z, t, weight=RAMP, label_smoothing=0.2),
    "per token": lambda z, t: flat(z, t, reduction="none").square().mean(),
    "twice": lambda z, t: flat(z, t) + flat(z * 2, t.roll(1), reduction="sum") / 9,
}
# By the cause that the warning names.
COMPUTED = {
    "applies clamp": lambda z, t: flat(z.clamp(-1, 1), t),
    "applies mul": lambda z, t: flat(z * -1, t),
    "applies add": lambda z, t: flat(z.tanh() + RAMP, t),
    "applies to": lambda z, t: flat(z.to(torch.bfloat16).float(), t),
    "applies __getitem__": lambda z, t: flat(z[..., torch.arange(101).flip(0)], t),
    "applies view": lambda z, t: F.cross_entropy(z.view(3, -1), t[:, -1]),
    "applies div_": change_a_contiguous_copy,
    "applies logsumexp": lambda z, t: flat(z, t) + z.logsumexp(-1).mean(),
    "applies sum": lambda z, t: flat(z, t) + (z * 2).sum() / 999,
    "one index of a class": lambda z, t: F.cross_entropy(z, t[:, :1].abs().expand(3, 101) % 9),
    "TorchScript, vmap": lambda z, t: flat(torch.vmap(torch.sin)(z), t),
    "autograd function": lambda z, t: flat(chains.Reverse.apply(z * 2), t),
}


@both
@pytest.mark.parametrize("name", FOLLOWED)
def test_what_is_followed(fuse, name):
    stock = with_loss(FOLLOWED[name])
    assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch())


@pytest.mark.parametrize("cause", COMPUTED)
def test_anything_else_computes_the_logits(cause):
    stock = with_loss(COMPUTED[cause])
    assert_falls_back(fuse_lm_head(copy.deepcopy(stock)), stock, make_batch(), cause)


def test_logits_may_change_in_place_after_the_loss():
    stock = with_loss(change_after_the_loss)
    assert_same_step(fuse_loss, fuse_loss(copy.deepcopy(stock)), copy.deepcopy(stock), make_batch())
    assert_falls_back(fuse_lm_head(copy.deepcopy(stock)), stock, make_batch(), "applies div_")


def test_logits_are_skipped_again_when_their_use_after_the_loss_ends():
    model, fusions = fuse_lm_head(make_model("phi")), []
    losses = [COMPUTED["applies logsumexp"], flat, flat]
    with pytest.warns(UserWarning, match="applies logsumexp"):
        for loss in losses:
            model.loss_function = with_loss(loss).loss_function
            with fusion_of() as fusion:
                model(**make_batch())
            fusions += fusion
    assert fusions[1:] == ["fuse_loss", "fuse_lm_head"]


@pytest.mark.parametrize("name", ["forward hook", "backward hook"])
def test_a_hook_on_the_head(name):
    stock = make_model("llama")
    model = fuse_lm_head(copy.deepcopy(stock))
    handles = [chains.HOOKS[name](each.lm_head) for each in (model, stock)]
    assert_falls_back(model, stock, make_batch(), "its head has a forward or backward hook")
    for handle in handles:
        handle.remove()
    assert_same_step(fuse_lm_head, model, stock, make_batch())


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, codes):
        ctx.weight = codes / 16
        return F.linear(hidden, ctx.weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


class Quantized(nn.Linear):
    def forward(self, hidden):
        return Dequantize.apply(hidden, self.weight.detach().mul(16).round().to(torch.int8))


class ByEinsum(nn.Linear):
    def forward(self, hidden):
        return torch.einsum("bth,ch->btc", hidden, self.weight)


@pytest.mark.parametrize(
    ("kind", "cause"), [(Quantized, "autograd function"), (ByEinsum, "no product")]
)
def test_a_head_that_is_no_plain_product(kind, cause):
    stock = make_model("llama")
    stock.lm_head = kind(16, 101, bias=False)
    assert_falls_back(fuse_lm_head(copy.deepcopy(stock)), stock, make_batch(), cause)


def test_a_classifier_has_no_head_to_fuse_but_a_loss():
    stock = make_model("bert", auto="AutoModelForTokenClassification", num_labels=7)
    batch = make_batch()
    batch["labels"] %= 7
    assert_falls_back(fuse_lm_head(copy.deepcopy(stock)), stock, batch, "no linear head")


def test_a_users_code_under_the_compiler():
    torch.compiler.reset()
    stock = with_loss(COMPUTED["autograd function"])
    model = torch.compile(fuse_lm_head(copy.deepcopy(stock)), fullgraph=True, backend="eager")
    assert_falls_back(model, stock, make_batch() | {"use_cache": False}, "torch.compile")


def test_the_options_apply_after_a_log_softmax_of_computed_logits():
    def loss(z, t):
        return F.nll_loss(z.clamp(-2, 2).log_softmax(-1).flatten(0, 1), t.flatten())

    stock, batch = (
        with_loss(lambda z, t: flat(z.clamp(-2, 2), t, label_smoothing=0.2)),
        make_batch(),
    )
    model = copy.deepcopy(stock)
    model.loss_function = with_loss(loss).loss_function
    assert_falls_back(fuse_lm_head(model, label_smoothing=0.2), stock, batch, "applies clamp")
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="z_loss needs the logits"):
        fuse_lm_head(model, z_loss=0.1)(**batch)


def test_a_loss_against_other_targets_is_fused_but_takes_no_option():
    others = torch.randint(101, (3, 9))
    stock = with_loss(lambda z, t: flat(z, others))
    assert_same_step(fuse_lm_head, fuse_lm_head(copy.deepcopy(stock)), stock, make_batch())
    with pytest.raises(NotImplementedError, match="can be traced to its labels"):
        fuse_lm_head(stock, z_loss=0.1)(**make_batch())


def test_a_float32_bias_on_16_bit_logits_is_not_rounded():
    bias = 300 + RAMP
    stock = with_loss(lambda z, t: flat(z.float() + bias, t)).bfloat16()
    model, batch = fuse_lm_head(copy.deepcopy(stock)), make_batch()
    outputs = [each(**batch) for each in (model, stock)]
    (outputs[0].loss + outputs[1].loss).backward()
    assert outputs[0].logits is None
    assert_close(outputs[0].loss, outputs[1].loss, rtol=3e-3, atol=0)
    for ours, theirs in zip(model.lm_head.parameters(), stock.lm_head.parameters(), strict=True):
        assert_relative_norm(ours.grad, theirs.grad.double(), 2e-2)


def changing(operand, model):
    """Doubles the head's hidden states or its weight, before the loss and after it."""
    seen = {"weight": model.lm_head.weight}
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.update(hidden=args[0]))

    def loss(logits, labels, **_):
        with torch.set_grad_enabled(operand == "hidden"):
            seen[operand].mul_(2)
        found = flat(logits, labels)
        with torch.set_grad_enabled(operand == "hidden"):
            seen[operand].mul_(2)
        return found

    model.loss_function = loss
    return model


@pytest.mark.parametrize("operand", ["hidden", "weight"])
def test_the_operands_are_read_at_the_head(operand):
    """Stock needs neither in backward, if the other is frozen."""
    stock = make_model("llama")
    (stock.lm_head if operand == "hidden" else stock.model).requires_grad_(False)
    model = fuse_lm_head(changing(operand, copy.deepcopy(stock)))
    assert_same_step(fuse_lm_head, model, changing(operand, stock), make_batch())


@pytest.mark.parametrize("fuse", [fuse_lm_head, lambda model: model], ids=["fused", "stock"])
def test_a_weight_that_backward_needs_may_not_change(fuse):
    model = fuse(changing("weight", make_model("llama")))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(**make_batch()).loss.backward()


@pytest.mark.parametrize("use", [flat, lambda z, t: flat(chains.Reverse.apply(z), t)])
def test_asking_too_late_for_the_gradient_of_the_logits_is_an_error(use):
    model = fuse_lm_head(with_loss(lambda z, t: (use(z, t), z.retain_grad())[0]))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="on the logits first"):
        model(**make_batch()).loss.backward()


@pytest.mark.parametrize(("rows", "fusion"), [(1, fuse_loss), (2, fuse_lm_head)])
def test_a_users_code_costs_the_logits_or_a_copy_of_the_weight_whichever_is_smaller(rows, fusion):
    stock = with_loss(flat)
    stock.model.requires_grad_(False)
    assert_same_step(fusion, fuse_lm_head(copy.deepcopy(stock)), stock, make_batch(rows))
