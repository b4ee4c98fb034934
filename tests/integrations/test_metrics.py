"""Each label's prediction, log-probability and entropy, from a head that builds no logits."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce.integrations.transformers import _form, fuse_lm_head

from ..support import gpu_policy
from ..support.manual import functions_of
from ..support.oracle import composed
from ..support.trainers import (
    assert_metrics,
    assert_same_gradients,
    assert_same_step,
    flat,
    fusion_of,
    make_batch,
    make_model,
    make_trainer,
    with_loss,
)

pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error:fuse_")
METRICS = ["prediction", "log_prob", "entropy"]


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "bart", "bert"])
def test_the_metrics_stand_in_place_of_the_logits(kind):
    stock, batch = make_model(kind), make_batch()
    model = fuse_lm_head(copy.deepcopy(stock), metrics=True)
    assert_same_step(fuse_lm_head, model, stock, batch)
    output, expected = model(**batch, use_cache=False), stock(**batch, use_cache=False)
    logits = expected.logits if kind in ("bart", "bert") else expected.logits[:, :-1]
    assert_metrics(output, logits, batch["labels"])
    place, keys = list(expected).index("logits"), list(expected)
    assert isinstance(output, type(expected))
    assert list(output) == ["loss", *METRICS, *keys[1:place], *keys[place + 1 :]]
    as_tuple = model(**batch, use_cache=False, return_dict=False)
    for each in (output, pickle.loads(pickle.dumps(output)), as_tuple):
        assert each[place] is None
        assert_close(each[len(expected) :], [output[name] for name in METRICS])
    assert model.eval()(**batch).logits is not None


def in_parts(z, t):
    return sum(flat(z[:, i - 1 : i + 3], t[:, i : i + 4]) for i in (5, 1))


def by_mask(z, t):
    kept = t[:, 1:] >= 0
    return F.cross_entropy(z[:, :-1][kept], t[:, 1:][kept])


def by_copy(z, t):
    shifted = t.clone()
    shifted[:, :-1].copy_(t[:, 1:])
    return flat(z[:, :-1], shifted[:, :-1])


def beside_decoder_inputs(z, t):
    inputs = t.masked_fill(t < 0, 0)
    inputs[:, 1:] = inputs[:, :-1].clone()
    return flat(z[:, :-1], t[:, 1:])


SHIFTS = {
    "by copy_": by_copy,
    "beside decoder inputs": beside_decoder_inputs,
    "by where": lambda z, t: flat(
        z[:, :-1], torch.where(t < 0, torch.full_like(t, -100), t)[:, 1:]
    ),
    "in parts": in_parts,
    "by a mask": by_mask,
    "time first": lambda z, t: F.cross_entropy(z[:, :-1].permute(1, 2, 0), t.T[1:].clamp(max=100)),
    "masked afterwards": lambda z, t: flat(z[:, :-1], t[:, 1:].clamp(min=0), reduction="none")[
        t[:, 1:].flatten() >= 0
    ].mean(),
    "padded": lambda z, t: flat(z, torch.cat([t[:, 1:], torch.full((3, 1), 2)], 1)),
    "two tokens ahead too": lambda z, t: flat(z[:, :-1], t[:, 1:]) + flat(z[:, :-2], t[:, 2:]),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_each_entry_describes_its_label_however_the_model_shifts(name):
    stock, batch = with_loss(SHIFTS[name]), make_batch()
    output = fuse_lm_head(copy.deepcopy(stock), metrics=True)(**batch)
    assert_metrics(output, stock(**batch).logits[:, :-1], batch["labels"])


def test_shifted_labels_from_the_caller():
    stock, batch = make_model("llama"), make_batch()
    batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=7)
    output = fuse_lm_head(copy.deepcopy(stock), metrics=True)(**batch)
    assert_metrics(output, stock(**batch).logits[:, :-1], batch["labels"])


def test_shifted_labels_under_both_names():
    stock, batch = make_model("llama"), make_batch()
    batch["shift_labels"] = batch["labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=7)
    output = fuse_lm_head(copy.deepcopy(stock), metrics=True)(**batch)
    assert_metrics(output, stock(**batch).logits, batch["labels"])


def scattered(t):
    moved = t.clone()
    moved.scatter_(1, torch.arange(9).flip(0).expand(3, 9), t)
    return moved


def overwritten(write):
    def loss(z, t):
        write(shifted := t.clone(), t.clamp(min=1) - 1)
        return flat(z, shifted.contiguous())

    return loss


UNTRACED = {
    "assigned": overwritten(lambda to, t: to.__setitem__(..., torch.tensor(t.tolist()))),
    "copied into a view": overwritten(lambda to, t: to[:, :-1].copy_(t[:, 1:])),
    "as out": overwritten(lambda to, t: torch.cat([to[:, 1:] * 1, to[:, :1] * 1], 1, out=to)),
    "rebound": overwritten(lambda to, t: setattr(to, "data", t)),
    "summed": lambda z, t: flat(z, t.cumsum(1) % 101),
    "scattered": lambda z, t: flat(z, scattered(t)),
    "other classes": lambda z, t: flat(z[..., 2:], t.clamp(min=2) - 2),
    "swapped": lambda z, t: flat(z.transpose(0, 1), t.swapaxes(0, 1)),
    "only the second loss": lambda z, t: flat(z, t.abs() % 7) + flat(z, t),
}


@pytest.mark.parametrize("name", UNTRACED)
def test_targets_that_cannot_be_traced_to_their_labels_give_no_metrics(name):
    model = fuse_lm_head(with_loss(UNTRACED[name]), metrics=True)
    with pytest.warns(UserWarning, match="cannot tell which label"):
        assert not set(METRICS) & set(model(**make_batch()))


def test_a_label_that_the_model_replaces_is_not_predicted():
    batch = make_batch()
    output = fuse_lm_head(with_loss(lambda z, t: flat(z, t.clamp(max=50))), metrics=True)(**batch)
    assert torch.equal(output.prediction >= 0, (batch["labels"] >= 0) & (batch["labels"] <= 50))


def own_loss(log_prob, entropy, labels):
    return -(log_prob * (1 + labels % 3) + 0.3 * entropy).sum() / (labels[:, 1:] >= 0).sum()


def stocks_own_loss(model, batch):
    labels = batch["labels"]
    log_p = F.pad(model(batch["input_ids"]).logits[:, :-1], (0, 0, 1, 0)).log_softmax(-1)
    kept = (labels >= 0) & (torch.arange(9) > 0)
    log_prob = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return own_loss(log_prob * kept, -(log_p.exp() * log_p).sum(-1) * kept, labels)


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.01}, {"label_smoothing": 0.2}])
@pytest.mark.parametrize("how", ["tied", "capped", "LoRA", "hooked", "compiled"])
def test_differentiable_metrics_train_beside_the_loss(how, options):
    stock = make_model("gpt2" if how == "tied" else "gemma2")
    if how == "LoRA":
        peft = pytest.importorskip("peft")
        settings = peft.LoraConfig(target_modules=["lm_head"], r=2, init_lora_weights=False)
        stock = peft.get_peft_model(make_model("llama"), settings)
    if how == "hooked":
        stock.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
        warnings.filterwarnings("ignore", "fuse_lm_head computes the logits")
    model, batch = (
        fuse_lm_head(copy.deepcopy(stock), metrics="differentiable", **options),
        make_batch(),
    )
    torch.compiler.reset()
    forward = (
        torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    )
    with fusion_of() as fusion:
        output = forward(**batch, use_cache=False)
    found = output.loss + own_loss(output.log_prob, output.entropy, batch["labels"])
    logits = stock(batch["input_ids"]).logits[:, :-1]
    expected = composed(logits, batch["labels"][:, 1:], dim=-1, **options)
    expected = expected + stocks_own_loss(stock, batch)
    (found + expected).backward()
    assert fusion == ["fuse_loss" if how == "hooked" else "fuse_lm_head"]
    assert_close(found, expected)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize(("frozen", "entropy", "most"), [(False, True, 4), (True, False, 2)])
def test_differentiable_metrics_take_few_gemms(frozen, entropy, most):
    model, batch = fuse_lm_head(make_model("llama"), metrics="differentiable"), make_batch(30)
    model.lm_head.requires_grad_(not frozen)
    batch["labels"] = batch["input_ids"]
    with gpu_policy.policy("cpu", chunk_bytes=4096), gpu_policy.profiled() as seen:
        output = model(**batch)
        (output.log_prob.sum() + (output.entropy.sum() if entropy else 0)).backward()
    of_the_head = [a[0] * a[1] * b[1] for a, b in seen.gemms if 101 in (*a, *b)]
    assert sum(of_the_head) == most * 30 * 8 * 16 * 101  # 8 of 9 labels are predicted


def test_the_manuals_trainer_with_a_loss_of_its_own(tmp_path):
    import transformers

    class Stock(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            log_p, labels = (
                model(inputs["input_ids"]).logits[:, :-1].log_softmax(-1),
                inputs["labels"][:, 1:],
            )
            bonus = -(log_p.exp() * log_p).sum(-1)[labels >= 0].sum()
            return (
                F.nll_loss(log_p.mT, labels, reduction="sum") - 0.01 * bonus
            ) / num_items_in_batch

    stock = make_model("llama")
    model = fuse_lm_head(copy.deepcopy(stock), metrics="differentiable")
    for each, kind in ((stock, Stock), (model, functions_of("trainers.md").BonusTrainer)):
        trainer = make_trainer(each, tmp_path)
        trainer.__class__ = kind
        with fusion_of() as fusion:
            trainer.train()
    assert fusion == ["fuse_lm_head"] and trainer.evaluate()["eval_loss"] > 0
    assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


def test_computed_logits_give_the_same_output():
    stock, batch = make_model("llama"), make_batch() | {"use_cache": False}
    stock.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    with pytest.warns(UserWarning, match="does not apply chunk_size"):
        output = fuse_lm_head(copy.deepcopy(stock), metrics=True, chunk_size=4)(**batch)
    assert list(output) == ["loss", *METRICS]
    assert_metrics(output, stock(**batch).logits[:, :-1], batch["labels"])


def test_the_heads_options_reach_the_loss(monkeypatch):
    seen, loss = {}, _form.of_head
    monkeypatch.setattr(_form, "of_head", lambda *args, **k: seen.update(k) or loss(*args, **k))
    stock, batch = make_model("llama").bfloat16(), make_batch()
    options = {"chunk_size": 4, "logits_dtype": torch.float32, "low_memory": True}
    output = fuse_lm_head(copy.deepcopy(stock), metrics=True, **options)(**batch)
    assert {name: seen[name] for name in options} == options
    unrounded = stock.model(batch["input_ids"])[0].float() @ stock.lm_head.weight.float().T
    assert_metrics(output, unrounded[:, :-1], batch["labels"])


@pytest.mark.parametrize("bf16", [False, True])
def test_a_trainer_gives_them_to_compute_metrics_and_predict(tmp_path, bf16):
    stock = make_model("llama")
    options = {"metrics": True} if bf16 else {}
    trainer = make_trainer(
        fuse_lm_head(copy.deepcopy(stock), evaluation=True, **options), tmp_path, bf16=bf16
    )

    def compute_metrics(results):
        prediction, log_prob, _ = results.predictions
        kept = prediction >= 0
        return {
            "accuracy": (prediction == results.label_ids)[kept].mean(),
            "nll": -log_prob[kept].mean(),
        }

    trainer.compute_metrics = compute_metrics
    found = trainer.predict(trainer.eval_dataset)
    expected = make_trainer(stock, tmp_path, bf16=bf16).predict(trainer.eval_dataset)
    output = dict(zip(METRICS, map(torch.tensor, found.predictions), strict=True))
    logits, labels = torch.tensor(expected.predictions)[:, :-1], torch.tensor(expected.label_ids)
    assert_metrics(output, logits, labels, rtol=1e-3, atol=1e-3)
    nll = F.cross_entropy(logits.mT, labels[:, 1:]).item()
    assert trainer.evaluate()["eval_nll"] == pytest.approx(nll, rel=1e-3)
