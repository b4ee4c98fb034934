"""Each label's prediction, log-probability and entropy, from a head that builds no logits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce.integrations.transformers import _form, fuse_lm_head

from ..support.trainers import (
    assert_metrics,
    assert_same_step,
    flat,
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


@pytest.mark.parametrize("targets", [lambda t: t.cumsum(1) % 101, scattered])
def test_targets_that_cannot_be_traced_to_their_labels_are_reported(targets):
    model = fuse_lm_head(with_loss(lambda z, t: flat(z, targets(t))), metrics=True)
    with pytest.warns(UserWarning, match="cannot tell which label"):
        assert (model(**make_batch()).prediction == -1).all()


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
