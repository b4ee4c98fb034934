"""Tiny transformers models, and ways to compare a fused one with stock."""

import contextlib
import pickle
import warnings

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from .backends import operators_run

LINEAR_OPERATOR = "linear_forward"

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
BART = {"vocab_size": 101, "d_model": 16, "init_std": 0.5, "dropout": 0.0}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
BERT = SMALL | {"intermediate_size": 24}
BERT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
OTHERS = {
    "bart": ("AutoModelForSeq2SeqLM", BART),
    "bert": ("AutoModelForMaskedLM", BERT),
    "modernbert": ("AutoModelForMaskedLM", SMALL | {"cls_token_id": 1, "sep_token_id": 2}),
}


def make_model(kind, device="cpu", auto=None, **changes):
    import transformers

    usual, settings = OTHERS.get(kind) or ("AutoModelForCausalLM", CONFIGS[kind])
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    model = getattr(transformers, auto or usual).from_config(config)
    return enliven(model).to(device).train()


def enliven(model):
    """A bias that starts at 0 would hide a fusion that drops it."""
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("bias")]
    with torch.no_grad():
        for tensor in (*model.parameters(), *biases):
            if tensor.is_floating_point() and not tensor.any():
                tensor.normal_(0, 0.3)
    return model


def make_batch(rows=3, device="cpu"):
    tokens = torch.randint(3, 101, (rows, 9), device=device)
    labels = tokens.masked_fill(torch.arange(9, device=device) < tokens[:, :1] % 8, -100)
    return {"input_ids": tokens, "labels": labels}


def make_trainer(model, folder, **changes):
    import transformers

    torch.manual_seed(0)
    batch = make_batch(24)
    data = [{name: rows[i] for name, rows in batch.items()} for i in range(24)]
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=4,
        optim="sgd", learning_rate=0.5, logging_steps=1, save_strategy="no", report_to=[],
        use_cpu=True, disable_tqdm=True, **changes,
    )  # fmt: skip
    return transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)


def with_loss(loss, kind="phi"):
    """A model whose loss is `loss(logits, labels)`."""
    model = make_model(kind)
    model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    return model


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


@contextlib.contextmanager
def fusion_of():
    """Collects which fusion the operators show: ["fuse_lm_head"], ["fuse_loss"] or nothing."""
    fusion = []
    with operators_run() as ran:
        yield fusion
    if any(not name.startswith("torch_") for name in ran):  # the torch backend has no kernel
        fusion.append("fuse_lm_head" if LINEAR_OPERATOR in ran else "fuse_loss")


def assert_same_gradients(model, stock):
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)


def assert_same_step(fuse, model, stock, batch, **extra):
    """Proves that `model` ran as `fuse` promises, and gave what `stock` gives."""
    torch.manual_seed(0)
    with fusion_of() as fusion:
        output = model(**batch, **extra)
        output.loss.backward()
    torch.manual_seed(0)
    expected = stock(**batch, **extra)
    expected.loss.backward()
    assert fusion == [fuse.__name__]
    assert_close(output.loss, expected.loss)
    assert_close(output.logits, None if fusion == ["fuse_lm_head"] else expected.logits)
    assert_same_gradients(model, stock)


def assert_falls_back(model, stock, batch, cause):
    """Proves that a fused head gives the stock step by the fused loss, and says so once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            outputs = []
            for each in (stock, model):
                torch.manual_seed(0)
                with fusion_of() as fusion:
                    outputs.append(each(**batch))
                    outputs[-1].loss.backward()
            assert_close(*[(output.loss, output.logits) for output in outputs])
            assert_same_gradients(model, stock)
    assert fusion == ["fuse_loss"]
    (told,) = [str(each.message) for each in caught if str(each.message).startswith("fuse_")]
    assert cause in told and "holds the logits and their gradient" in told, told


def assert_unfused(model):
    assert b"fused_ce" not in pickle.dumps([vars(module) for module in model.modules()]).replace(
        b"fused_ce.integrations.transformers._loss",
        b"",  # the user's own hook may stay
    )
    assert "fuse" not in repr(model)


def assert_metrics(output, logits, labels, **tolerance):
    """`logits` are stock's for the last labels. A causal model has none for the first."""
    missing = labels.shape[1] - logits.shape[1]
    log_probs = F.pad(logits.detach().float(), (0, 0, missing, 0)).log_softmax(-1)
    kept = (labels >= 0) & (torch.arange(labels.shape[1]) >= missing)
    expected = {
        "prediction": torch.where(kept, log_probs.argmax(-1), -1),
        "log_prob": log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * kept,
        "entropy": -(log_probs.exp() * log_probs).sum(-1) * kept,
    }
    found = {name: output[name] for name in expected}
    assert_close(found, expected, **tolerance or {"rtol": 1e-4, "atol": 1e-5})
    assert not any(value.requires_grad for value in found.values())
