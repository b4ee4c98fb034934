"""The transformers hooks, on tiny random models."""

import copy
import functools
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fused_ce.integrations.transformers import causal_lm_loss, fuse_lm_head, fuse_loss

from ..support.oracle import assert_loss, assert_relative_norm, composed, make_logits, wide
from ..support.trainers import (
    CONFIGS,
    OTHERS,
    assert_same_gradients,
    assert_same_step,
    fusion_of,
    make_batch,
    make_model,
)

transformers = pytest.importorskip("transformers")

both = pytest.mark.parametrize("fuse", [fuse_loss, fuse_lm_head])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loss_function_takes_16_bit_logits_as_they_are(backend, dtype):
    x = make_logits((3, 9, 101), dtype, backend.device).requires_grad_()
    labels, before, x64 = (
        make_batch(3, x.device)["labels"],
        x.detach().clone(),
        wide(x).requires_grad_(),
    )
    smoothed = functools.partial(causal_lm_loss, label_smoothing=0.1)
    loss = smoothed(logits=x, labels=labels, vocab_size=101, num_items_in_batch=40, use_cache=False)
    expected = composed(
        x64[:, :-1], wide(labels)[:, 1:], dim=-1, label_smoothing=0.1, denominator=40
    )
    assert loss.dtype == torch.float32
    assert_loss(loss, expected)
    gradients = torch.autograd.grad(loss, x) + torch.autograd.grad(expected, x64)
    assert_relative_norm(*gradients, torch.finfo(dtype).eps)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": torch.tensor(11)},
        {"ignore_index": 5},
        {"shift_labels": torch.arange(8).view(2, 4)},
        {"shift_labels": torch.arange(8)},
        {"shift_labels": torch.full((8,), -100), "num_items_in_batch": 0},
    ],
)
def test_the_loss_function_reads_its_arguments_as_the_stock_one_does(options):
    from transformers.loss.loss_utils import ForCausalLMLoss

    x, labels = make_logits((2, 4, 9)), torch.tensor([[1, 5, 2, 8], [5, 5, 0, 3]])
    results = [f(x, labels, 9, **options) for f in (causal_lm_loss, ForCausalLMLoss)]
    assert_close(*results, equal_nan=True)


def make_trainer(model, folder, **changes):
    torch.manual_seed(0)
    batch = make_batch(24)
    data = [{name: rows[i] for name, rows in batch.items()} for i in range(24)]
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=4,
        optim="sgd", learning_rate=0.5, logging_steps=1, save_strategy="no", report_to=[],
        use_cpu=True, disable_tqdm=True, **changes,
    )  # fmt: skip
    return transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)


def set_hook(model):
    model.loss_function = causal_lm_loss
    return model


@pytest.mark.filterwarnings("error:fuse_")
@pytest.mark.parametrize(
    ("fuse", "expected"),
    [
        (set_hook, ["fuse_loss", "fuse_loss"]),
        (fuse_loss, ["fuse_loss", "fuse_loss"]),
        (fuse_lm_head, ["fuse_lm_head"]),
        (functools.partial(fuse_lm_head, evaluation=True), ["fuse_lm_head", "fuse_lm_head"]),
    ],
)
def test_a_trainer_run_with_gradient_accumulation(tmp_path, fuse, expected):
    stock = make_model("llama")
    model, curves = fuse(copy.deepcopy(stock)), []
    for each in (model, stock):
        trainer = make_trainer(each, tmp_path)
        with fusion_of() as in_training:
            trainer.train()
        curves.append([entry["loss"] for entry in trainer.state.log_history[:4]])
        with fusion_of() as in_evaluation:
            curves[-1].append(trainer.evaluate()["eval_loss"])
        assert in_training + in_evaluation == (expected if each is model else [])
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


@both
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_fused_model_trains_alike(device, fuse, kind):
    stock = make_model(kind, device)
    model = fuse(copy.deepcopy(stock))
    assert_same_step(fuse, model, stock, make_batch(3, device), num_items_in_batch=20)


@both
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["llama", *OTHERS])
def test_the_options_apply_with_labels_shifted_as_the_model_does(fuse, kind, training):
    stock, batch = make_model(kind).train(training), make_batch()
    model = fuse(copy.deepcopy(stock), label_smoothing=0.3, z_loss=0.01)
    logits, labels = stock(**batch).logits, batch["labels"]
    if kind == "llama":
        logits, labels = logits[:, :-1], labels[:, 1:]
    expected = composed(logits, labels, dim=-1, label_smoothing=0.3, z_loss=0.01)
    output = model(**batch)
    (output.loss + expected).backward()
    assert (output.logits is None) == (fuse is fuse_lm_head and training)
    assert_close(output.loss, expected.float())
    assert_same_gradients(model, stock)


@both
def test_the_options_leave_other_losses_alone(fuse):
    stock, batch = make_model("bert", auto="AutoModelForPreTraining"), make_batch()
    batch["next_sentence_label"] = torch.tensor([0, 1, 1])
    plain = stock(**batch)
    expected = F.cross_entropy(plain.prediction_logits.mT, batch["labels"], label_smoothing=0.3)
    expected += F.cross_entropy(plain.seq_relationship_logits, batch["next_sentence_label"])
    assert_close(fuse(stock, label_smoothing=0.3)(**batch).loss, expected)


@both
@pytest.mark.parametrize("kind", ["llama", "bart"])  # BART never calls its loss_function
def test_the_options_of_a_loss_hook_apply_or_clash(fuse, kind):
    model, batch = make_model(kind), make_batch()
    expected = fuse(copy.deepcopy(model), label_smoothing=0.3, z_loss=0.1)(**batch).loss
    fuse(model, z_loss=0.1).loss_function = functools.partial(causal_lm_loss, label_smoothing=0.3)
    assert_close(model(**batch).loss, expected)
    with pytest.raises(ValueError, match=r"given label_smoothing=0\.2, but .* has .*=0\.3"):
        fuse(model, label_smoothing=0.2)(**batch)


@both
@pytest.mark.parametrize("kind", ["llama", "bart"])
@pytest.mark.parametrize("autocast", [True, False])
def test_16_bit_training_gives_the_stock_dtypes(fuse, kind, autocast):
    stock, batch = make_model(kind).to(torch.float32 if autocast else torch.bfloat16), make_batch()
    model = fuse(copy.deepcopy(stock))
    with torch.autocast("cpu", enabled=autocast):
        losses = [each(**batch).loss for each in (model, stock)]
    sum(losses).backward()
    assert_close(*losses, rtol=2e-2, atol=0)
    assert_relative_norm(model.lm_head.weight.grad, stock.lm_head.weight.grad.double(), 3e-2)


@both
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "bart", "bert"])
def test_all_but_the_loss_stays_as_it_was(tmp_path, fuse, kind):
    stock, batch = make_model(kind), make_batch()
    model = fuse(fuse(copy.deepcopy(stock)))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert torch.equal(model(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)
    assert (model(**batch, return_dict=False)[1] is None) == (fuse is fuse_lm_head)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(fuse, twin, copy.deepcopy(stock), batch)
    for name, each in (("fused", model.eval()), ("stock", stock.eval())):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()
    exact = {"rtol": 0, "atol": 0} if fuse is fuse_lm_head else {}
    assert_close(model(**batch)[:2], stock(**batch)[:2], **exact)
    if stock.can_generate():
        texts = [each.generate(batch["input_ids"], max_new_tokens=4) for each in (model, stock)]
        assert torch.equal(*texts)


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_the_fused_loss_keeps_no_float32_copy_of_the_logits(kind):
    model, saved = fuse_loss(make_model(kind).bfloat16()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = model(**make_batch())
    assert output.loss.dtype == torch.float32
    assert [x.dtype for x in saved if x.numel() == output.logits.numel()] == [torch.bfloat16]


@both
def test_the_causal_hook_on_a_masked_model_is_refused(fuse):
    model = fuse(set_hook(make_model("modernbert")))
    with pytest.raises(NotImplementedError, match="would shift its labels"):
        model(**make_batch())


def test_evaluation_without_logits():
    stock, batch = make_model("bart").eval(), make_batch()
    model = fuse_lm_head(copy.deepcopy(stock), evaluation=True)
    with torch.inference_mode():
        output = model(**batch)
        assert output.logits is None
        assert_close(output.loss, stock(**batch).loss)
        assert torch.equal(model(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.up(self.down(x)) / 3 + self.base(x)


def test_a_frozen_head_with_adapters_and_a_smoothed_loss():
    stock = make_model("llama").requires_grad_(False)
    attention = stock.model.layers[0].self_attn
    attention.q_proj = LowRank(attention.q_proj)
    stock.loss_function = functools.partial(causal_lm_loss, label_smoothing=0.1)
    model = fuse_lm_head(copy.deepcopy(stock))
    assert_same_step(fuse_lm_head, model, stock, make_batch())
    assert model.lm_head.weight.grad is None
    # Adapter libraries call forward directly.
    assert model.forward(**make_batch()).logits is None


@pytest.mark.parametrize("change", ["resize", "adapt"])
def test_a_head_that_changes_after_fusing(change):
    stock = make_model("llama")
    model = fuse_lm_head(copy.deepcopy(stock))
    for each in (model, stock):
        torch.manual_seed(1)
        if change == "resize":
            each.resize_token_embeddings(110, mean_resizing=False)
        else:
            each.lm_head = LowRank(each.lm_head)
    assert_same_step(fuse_lm_head, model, stock, make_batch())


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_vocabulary_as_wide_as_the_hidden_states(kind):
    stock = make_model(kind, vocab_size=104, hidden_size=104, initializer_range=0.1)
    assert_same_step(fuse_lm_head, fuse_lm_head(copy.deepcopy(stock)), stock, make_batch())


@both
@pytest.mark.parametrize("kind", ["gemma2", "bert"])
def test_a_fused_model_compiles_as_one_graph(fuse, kind):
    torch.compiler.reset()
    stock, batch = make_model(kind), make_batch() | {"use_cache": False}
    model = torch.compile(fuse(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    model(**batch)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(fuse, model, stock, batch)


@both
def test_a_fused_model_compiles_across_a_graph_break(fuse):
    torch.compiler.reset()
    stock = make_model("bart")
    model = fuse(copy.deepcopy(stock))
    model.lm_head.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert_same_step(fuse, torch.compile(model, backend="eager"), stock, make_batch())


def with_loss(loss):
    model = make_model("phi")
    model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    return model


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def rule_out(z, t):
    z[:, :, [0, 2]] = torch.finfo(z.dtype).min
    return flat(z, t)


def scale_in_place(z, t):
    same = z
    z /= 2
    z += RAMP
    return flat(same, t)


def change_through_a_view(z, t):
    view = z.view(-1, 101)
    view *= 2
    return flat(z, t)


RAMP = torch.linspace(0.5, 2, 101)
FOLLOWED = {
    "bias": lambda z, t: flat(RAMP[None] + z * 0.5 - 1, t),
    "bias, then a cap": lambda z, t: flat(3 * torch.tanh((z + RAMP) / 4), t),
    "tensor temperature": lambda z, t: flat(z / RAMP[7], t),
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
REFUSED = {
    "clamp": lambda z, t: flat(z.clamp(-1, 1), t),
    "sin": lambda z, t: flat(torch.sin(z), t),
    "negative factor": lambda z, t: flat(z * -1, t),
    "bias for each position": lambda z, t: flat(z + torch.rand(9, 101), t),
    "bias after a cap": lambda z, t: flat(z.tanh() + RAMP, t),
    "reordered classes": lambda z, t: flat(z[..., torch.arange(101).flip(0)], t),
    "classes elsewhere": lambda z, t: F.cross_entropy(z, t[:, :1].abs().expand(3, 101) % 9),
    "joined classes": lambda z, t: F.cross_entropy(z.view(3, -1), t[:, -1]),
    "another view changed": change_through_a_view,
    "second use": lambda z, t: flat(z, t) + z.logsumexp(-1).mean(),
}


@both
@pytest.mark.parametrize("name", FOLLOWED)
def test_what_a_model_does_before_its_loss_is_followed(fuse, name):
    stock = with_loss(FOLLOWED[name])
    assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch())


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_refused_with_advice_that_works(name):
    stock = with_loss(REFUSED[name])
    model = fuse_lm_head(copy.deepcopy(stock))
    full_name = r"PhiForCausalLM \(transformers.models.phi.modeling_phi.PhiForCausalLM\)"
    with pytest.raises(NotImplementedError, match=f"fuse {full_name}: it applies .* fuse_loss"):
        model(**make_batch())
    assert isinstance(model(make_batch()["input_ids"]).logits, torch.Tensor)
    assert_same_step(fuse_loss, fuse_loss(model), stock, make_batch())


def test_a_forward_hook_on_the_head_is_followed():
    stock = make_model("llama")
    stock.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2 + RAMP)
    assert_same_step(fuse_lm_head, fuse_lm_head(copy.deepcopy(stock)), stock, make_batch())


@both
def test_a_loss_that_is_no_cross_entropy_is_refused(fuse):
    model = fuse(with_loss(lambda z, t: z.log_softmax(-1).mean()))
    with pytest.raises(NotImplementedError, match="Leave this model unfused"):
        model(**make_batch())


def test_a_classifier_has_no_head_to_fuse_but_a_loss():
    stock = make_model("bert", auto="AutoModelForTokenClassification", num_labels=7)
    model, batch = copy.deepcopy(stock), make_batch()
    with pytest.raises(NotImplementedError, match=r"as wide as its vocabulary\. Use fuse_loss"):
        fuse_lm_head(model)
    assert type(model) is type(stock)
    batch["labels"] %= 7
    assert_same_step(fuse_loss, fuse_loss(model), stock, batch)


@both
def test_bad_arguments_change_nothing(fuse):
    model = make_model("llama")
    with pytest.raises(TypeError, match="needs a transformers model"):
        fuse(nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match="takes no labels"):
        fuse(model.model)
    for options in ({"label_smoothing": 1.5}, {"z_loss": -1}, {"z_loss": float("nan")}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            fuse(model, **options)
    with pytest.raises(TypeError, match="label_smoothing must be a number"):
        fuse(model, label_smoothing="0.1")
    model.forward = functools.partial(model.forward)
    with pytest.raises(NotImplementedError, match=r"already wrapped\. Fuse it first"):
        fuse(model)
    assert type(model) is transformers.LlamaForCausalLM
    assert type(model.lm_head) is nn.Linear


def bypasses(caught):
    return [str(each.message) for each in caught if "has no effect" in str(each.message)]


@both
def test_a_trainer_that_takes_the_labels_away_is_reported_once(tmp_path, fuse):
    model = fuse(make_model("llama"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(**make_batch()).loss.backward()  # an earlier, fused step excuses nothing
        make_trainer(model, tmp_path, label_smoothing_factor=0.1).train()
    (message,) = bypasses(caught)
    assert f"pass label_smoothing to {fuse.__name__}" in message


def test_training_in_evaluation_mode_is_reported():
    loss = fuse_lm_head(make_model("llama").eval())(**make_batch()).loss
    with pytest.warns(UserWarning, match=r"evaluation mode\. Call model\.train"):
        loss.backward()


def test_a_compiled_model_without_labels_is_reported():
    torch.compiler.reset()
    model = torch.compile(fuse_loss(make_model("llama")), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="called without labels"):
        model(make_batch()["input_ids"], use_cache=False)


@both
@pytest.mark.filterwarnings("error:fuse_")
def test_other_passes_beside_the_fused_one_are_not_reported(fuse):
    model, batch = fuse(make_model("llama")), make_batch()
    model(batch["input_ids"])  # with no backward, this is no training
    for _ in range(2):
        before = model(batch["input_ids"]).logits.mean()
        loss = model(**batch).loss
        (before + loss + model.model(batch["input_ids"])[0].mean()).backward()
    assert model.lm_head.weight.grad.any()
