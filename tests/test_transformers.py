"""The transformers hooks, on tiny random models."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fused_ce.integrations.transformers import causal_lm_loss, fuse_lm_head

from .backends import operators_run
from .oracle import assert_loss, assert_relative_norm, composed, make_logits, wide

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 101, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.5}
LLAMA = SMALL | {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": SMALL | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": LLAMA,
    "qwen2": LLAMA,
    "gemma2": LLAMA | {"head_dim": 8, "final_logit_softcapping": 3.0},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "cohere": LLAMA | {"logit_scale": 0.25},
    "phi": LLAMA,  # its head has a bias
    "mixtral": LLAMA | {"num_local_experts": 2, "output_router_logits": True},
}


def make_model(kind, device="cpu"):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def make_batch(rows=3, device="cpu"):
    tokens = torch.randint(3, 101, (rows, 9), device=device)
    labels = tokens.masked_fill(torch.arange(9, device=device) < tokens[:, :1] % 8, -100)
    return {"input_ids": tokens, "labels": labels}


def assert_same_step(model, stock, batch, **extra):
    """Returns the first model's output, and the operators that it ran."""
    with operators_run() as ran:
        output = model(**batch, **extra)
        output.loss.backward()
    expected = stock(**batch, **extra).loss
    expected.backward()
    assert_close(output.loss, expected)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)
    return output, ran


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


@pytest.mark.parametrize("hook", ["loss", "head"])
def test_a_trainer_run_with_gradient_accumulation(tmp_path, hook):
    batch = make_batch(24)
    data = [{name: rows[i] for name, rows in batch.items()} for i in range(24)]
    stock = make_model("llama")
    model = copy.deepcopy(stock)
    if hook == "loss":
        model.loss_function = causal_lm_loss
    else:
        fuse_lm_head(model)
    settings = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=4,
        optim="sgd", learning_rate=0.5, logging_steps=1, save_strategy="no", report_to=[],
        use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    curves = []
    for each in (model, stock):
        trainer = transformers.Trainer(each, settings, train_dataset=data)
        with operators_run() as ran:
            trainer.train()
        assert ran.count("cpu_forward") == (12 if each is model else 0)
        curves.append([entry["loss"] for entry in trainer.state.log_history[:4]])
        curves[-1].append(trainer.evaluate(data)["eval_loss"])
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_fused_head_trains_alike_with_no_logits(device, kind):
    stock = make_model(kind, device)
    model = fuse_lm_head(copy.deepcopy(stock))
    output, ran = assert_same_step(model, stock, make_batch(3, device), num_items_in_batch=20)
    assert output.logits is None
    assert "sweep_chunks" in ran


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_all_but_training_stays_as_it_was(tmp_path, kind):
    stock, batch = make_model(kind), make_batch()
    model = fuse_lm_head(fuse_lm_head(copy.deepcopy(stock)))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert torch.equal(model(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)
    assert model(**batch, return_dict=False)[1] is None
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**batch).logits is None
    for name, each in (("fused", model.eval()), ("stock", stock.eval())):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()
    assert_close(model(**batch)[:2], stock(**batch)[:2], rtol=0, atol=0)
    texts = [each.generate(batch["input_ids"], max_new_tokens=4) for each in (model, stock)]
    assert torch.equal(*texts)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_a_frozen_head_with_adapters_and_a_smoothed_loss():
    stock = make_model("llama").requires_grad_(False)
    attention = stock.model.layers[0].self_attn
    attention.q_proj = LowRank(attention.q_proj)
    stock.loss_function = functools.partial(causal_lm_loss, label_smoothing=0.1)
    model = fuse_lm_head(copy.deepcopy(stock))
    assert assert_same_step(model, stock, make_batch())[0].logits is None
    assert model.lm_head.weight.grad is None
    # Adapter libraries call forward directly.
    assert model.forward(**make_batch()).logits is None


def test_a_head_that_is_resized_after_fusing():
    stock = make_model("llama")
    model = fuse_lm_head(copy.deepcopy(stock))
    for each in (model, stock):
        torch.manual_seed(1)
        each.resize_token_embeddings(110, mean_resizing=False)
    assert assert_same_step(model, stock, make_batch())[0].logits is None


def test_a_fused_model_compiles_as_one_graph():
    torch.compiler.reset()
    stock = make_model("gemma2")
    model = torch.compile(fuse_lm_head(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    model(**make_batch(), use_cache=False)
    output, ran = assert_same_step(model, stock, make_batch(), use_cache=False)
    assert output.logits is None
    assert "sweep_chunks" in ran


@pytest.mark.parametrize(
    "after_head",
    [lambda z: z + 1, lambda z: z.clamp(-1, 1), torch.sin, lambda z: z[..., :50], lambda z: z * -1],
)
def test_a_model_that_does_more_to_its_logits_is_refused_by_name(after_head):
    model = fuse_lm_head(make_model("llama"))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: after_head(logits))
    with pytest.raises(NotImplementedError, match="cannot fuse LlamaForCausalLM: it applies"):
        model(**make_batch())
    assert isinstance(model(make_batch()["input_ids"]).logits, torch.Tensor)


def test_other_heads_losses_and_models_are_refused_by_name():
    adapted, custom = make_model("llama"), make_model("llama")
    adapted.lm_head = LowRank(adapted.lm_head)
    custom.loss_function = lambda logits, **_: logits.sum()
    bart = transformers.BartConfig(vocab_size=9, d_model=16, encoder_layers=0, decoder_layers=0)
    for model in (adapted, custom, transformers.BartForConditionalGeneration(bart)):
        kind = type(model)
        with pytest.raises(NotImplementedError, match=f"cannot fuse {kind.__name__}"):
            fuse_lm_head(model)
        assert type(model) is kind
    with pytest.raises(TypeError, match="needs a transformers model"):
        fuse_lm_head(nn.Linear(2, 2))
