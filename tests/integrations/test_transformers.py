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
    assert_unfused,
    flat,
    fusion_of,
    make_batch,
    make_model,
    make_trainer,
    with_loss,
)

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error:fuse_")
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


def set_hook(model):
    model.loss_function = causal_lm_loss
    return model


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
@pytest.mark.parametrize("training", [True, False])
def test_the_options_apply_to_each_loss_against_the_labels_and_to_no_other(fuse, training):
    others, second = torch.randint(101, (3, 9)), torch.randn(3, 9, 101)

    def loss(z, t, **options):
        return flat(z, others) + flat(z, t, **options) + flat(second, t, **options)

    stock = with_loss(functools.partial(loss, label_smoothing=0.3)).train(training)
    model, batch = copy.deepcopy(stock), make_batch()
    model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    assert_close(fuse(model, label_smoothing=0.3)(**batch).loss, stock(**batch).loss)


@both
def test_an_option_that_the_model_also_sets_clashes(fuse):
    model = fuse(with_loss(functools.partial(flat, label_smoothing=0.3)), label_smoothing=0.2)
    with pytest.raises(ValueError, match=r"given label_smoothing=0\.2, but .* has .*=0\.3"):
        model(**make_batch())


@both
def test_options_on_the_hook_are_sent_to_the_fuse_function(fuse):
    model, hook = make_model("llama"), functools.partial(causal_lm_loss, z_loss=0.1)
    advice = rf"call {fuse.__name__}\(model, z_loss=0\.1\)"
    model.loss_function = hook
    with pytest.raises(ValueError, match=advice):
        fuse(model)
    assert_unfused(model)
    fuse(set_hook(model)).loss_function = hook
    with pytest.raises(ValueError, match=advice):
        model(**make_batch())


@pytest.mark.parametrize("name", ["softcap", "logit_scale", "weight", "reduction", "chunk_size"])
def test_the_hook_refuses_the_keywords_of_our_other_losses(name):
    with pytest.raises(TypeError, match=f"does not take {name}"):
        causal_lm_loss(make_logits((3, 9, 101)), make_batch()["labels"], **{name: 1.0})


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
    for output in (model(**batch), model(**batch, return_dict=False)):
        assert (output[1] is None) == (fuse is fuse_lm_head)
        assert len(output[:]) == len(stock(**batch))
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


def test_a_frozen_head_with_adapters_and_the_hook():
    stock = make_model("llama").requires_grad_(False)
    attention = stock.model.layers[0].self_attn
    attention.q_proj = LowRank(attention.q_proj)
    model = fuse_lm_head(set_hook(copy.deepcopy(stock)))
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
    eager = fuse(copy.deepcopy(stock), **{"metrics": True} if fuse is fuse_lm_head else {})
    model = torch.compile(eager, fullgraph=True, backend="aot_eager")
    assert_close(dict(model(**batch)), dict(eager(**batch)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(fuse, model, stock, batch)


@both
def test_a_fused_model_compiles_across_a_graph_break(fuse):
    torch.compiler.reset()
    stock = make_model("bart")
    model = fuse(copy.deepcopy(stock))
    model.model.decoder.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert_same_step(fuse, torch.compile(model, backend="eager"), stock, make_batch())


@both
@pytest.mark.parametrize("training", [True, False])
def test_without_a_cross_entropy_every_step_refuses_an_option(fuse, training):
    stock = with_loss(lambda z, t: z.log_softmax(-1).mean()).train(training)
    model, batch = fuse(with_loss(flat).train(training), z_loss=0.1), make_batch()
    warnings.filterwarnings("ignore", "fuse_lm_head computes the logits")
    model(**batch)
    model.loss_function = stock.loss_function
    full_name = r"PhiForCausalLM \(transformers.models.phi.modeling_phi.PhiForCausalLM\)"
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=f"fuse {full_name}: .* Leave out z_loss"):
            model(**batch)
    with pytest.warns(UserWarning, match="has no effect .* no cross-entropy"):
        loss = fuse(copy.deepcopy(stock).train())(**batch).loss
    assert torch.equal(loss, stock(**batch).loss)


@both
def test_a_model_may_skip_its_loss_for_a_batch(fuse):
    model = fuse(
        with_loss(lambda z, t: flat(z, t) if t.max() >= 0 else torch.zeros(())), z_loss=0.1
    )
    batch = make_batch()
    assert model(**batch).loss > 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert model(batch["input_ids"], labels=torch.full((3, 9), -100)).loss == 0


@both
def test_bad_arguments_change_nothing(fuse):
    model = make_model("llama")
    for other in (nn.Linear(2, 2), nn.ModuleList([model, make_model("llama")]), None):
        with pytest.raises(TypeError, match="needs a transformers model"):
            fuse(other)
    with pytest.raises(NotImplementedError, match="takes no labels"):
        fuse(model.model)
    values = [{"label_smoothing": 1.5}, {"z_loss": -1}, {"z_loss": float("nan")}]
    types = [{"label_smoothing": "0.1"}]
    if fuse is fuse_lm_head:
        values += [{"chunk_size": 0}]
        types += [{"metrics": 1}, {"chunk_size": 2.0}, {"logits_dtype": "float32"}]
    for error, cases in ((ValueError, values), (TypeError, types)):
        for options in cases:
            with pytest.raises(error, match=f"{next(iter(options))} must be"):
                fuse(model, **options)
    assert_unfused(model)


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


@both
@pytest.mark.parametrize("way", ["own loss", "no labels", "backbone"])
def test_a_caller_that_trains_on_a_loss_of_its_own_is_reported(fuse, way):
    model, batch = fuse(make_model("llama"), label_smoothing=0.1), make_batch()
    if way == "own loss":
        model(**batch).loss.backward()
        states, cause = (
            model(**batch, output_hidden_states=True).hidden_states[-1],
            "not start from",
        )
    elif way == "no labels":  # in evaluation mode, as from_pretrained leaves it
        states, cause = model.eval()(batch["input_ids"]).logits, "without labels"
    else:
        states, cause = model.eval().model(batch["input_ids"])[0], r"trl\.patch_trl\(\)"
    with pytest.warns(UserWarning, match=f"has no effect .*{cause}"):
        states.square().mean().backward()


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
def test_other_passes_beside_the_fused_one_are_not_reported(fuse):
    model, batch = fuse(make_model("llama")), make_batch()
    model(batch["input_ids"])  # with no backward, this is no training
    for _ in range(2):
        before = model(batch["input_ids"]).logits.mean()
        loss = model(**batch).loss
        (before + loss + model.model(batch["input_ids"])[0].mean()).backward()
    assert model.lm_head.weight.grad.any()
