"""Fused transformers models under PEFT, device maps and trl."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
from torch.testing import assert_close

from fused_ce.integrations.transformers import causal_lm_loss, fuse_lm_head, fuse_loss, unfuse

from ..support.oracle import assert_relative_norm
from ..support.trainers import (
    assert_falls_back,
    assert_metrics,
    assert_same_step,
    assert_unfused,
    fusion_of,
    make_batch,
    make_model,
)

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error:fuse_")
both = pytest.mark.parametrize("fuse", [fuse_loss, fuse_lm_head])

ADAPTERS = {
    "body": {},
    "saved head": {"modules_to_save": ["lm_head"]},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "head with dropout": {"target_modules": ["lm_head"], "lora_dropout": 0.5, "lora_bias": True},
    "tied tokens": {"trainable_token_indices": [3, 50, 77]},
}


def adapt(model, **settings):
    torch.manual_seed(1)
    settings = {"target_modules": ["q_proj"], "lora_alpha": 3, "r": 2, **settings}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    with torch.no_grad():  # an adapter starts as no change, which would hide one that is dropped
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


@both
@pytest.mark.parametrize("order", ["fuse first", "adapt first"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_heads(fuse, name, order):
    base = make_model("phi", tie_word_embeddings=name == "tied tokens")
    stock = adapt(copy.deepcopy(base), **ADAPTERS[name])
    if order == "fuse first":
        model = adapt(fuse(base), **ADAPTERS[name])
    else:
        model = fuse(adapt(base, **ADAPTERS[name]))
    assert_same_step(fuse, model, stock, make_batch())
    with model.disable_adapter(), stock.disable_adapter():
        batch = make_batch()
        assert_close(model(**batch).loss, stock(**batch).loss)


def test_an_adapted_head_is_copied_saved_and_merged(tmp_path):
    stock = adapt(make_model("llama"), **ADAPTERS["head"])
    model, batch = fuse_lm_head(copy.deepcopy(stock)), make_batch()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_step(fuse_lm_head, twin, copy.deepcopy(stock), batch)
    for name, each in (("fused", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").glob("*.safetensors"):
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()
    merged = [each.merge_and_unload().requires_grad_() for each in (model, stock)]
    assert_same_step(fuse_lm_head, *merged, batch)


def test_float32_adapters_on_a_bfloat16_head():
    stock = adapt(make_model("llama").bfloat16(), target_modules=["lm_head"])
    model, batch = fuse_lm_head(copy.deepcopy(stock)), make_batch()
    losses = [each(**batch).loss for each in (model, stock)]
    sum(losses).backward()
    assert_close(*losses, rtol=1e-2, atol=0)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        if theirs.requires_grad:
            assert ours.grad.dtype == torch.float32
            assert_relative_norm(ours.grad, theirs.grad.double(), 3e-2)


def test_dora_on_the_head_falls_back():
    stock = adapt(make_model("llama"), target_modules=["lm_head"], use_dora=True)
    assert_falls_back(fuse_lm_head(copy.deepcopy(stock)), stock, make_batch(), "it applies")


@both
def test_a_mixed_model(fuse):
    settings = peft.LoraConfig(target_modules=["q_proj", "lm_head"], r=2, init_lora_weights=False)
    stock = peft.get_peft_model(make_model("llama"), settings, mixed=True)
    model = fuse(copy.deepcopy(stock))
    assert_same_step(fuse, model, stock, make_batch())
    assert_unfused(unfuse(model))


@pytest.mark.parametrize("kind", ["LoRA", "prompt"])
def test_metrics_describe_the_labels_that_peft_was_given(kind):
    stock, batch = make_model("llama"), make_batch()
    if kind == "LoRA":
        stock = adapt(stock, **ADAPTERS["head"])
    else:
        settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        stock = peft.get_peft_model(stock, settings)
    output = fuse_lm_head(copy.deepcopy(stock), metrics=True)(**batch)
    assert_metrics(output, stock(**batch).logits[:, -10:-1], batch["labels"])


@both
def test_prompt_tuning_which_pads_the_labels(fuse):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    stock = peft.get_peft_model(make_model("llama"), settings)
    assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch())


@both
def test_options_on_the_hook_of_a_peft_model_are_sent_to_the_fuse_function(fuse):
    model = fuse(adapt(make_model("llama")))
    model.loss_function = functools.partial(causal_lm_loss, label_smoothing=0.3)
    for call in (lambda: model(**make_batch()), lambda: fuse(model)):
        with pytest.raises(ValueError, match=rf"{fuse.__name__}\(model, label_smoothing=0\.3\)"):
            call()


@both
@pytest.mark.parametrize("order", ["fuse first", "dispatch first"])
def test_a_device_map(fuse, order):
    stock = make_model("gemma2", tie_word_embeddings=False)
    devices = {"model": "cpu", "lm_head": "cpu"}
    steps = [fuse, lambda model: accelerate.dispatch_model(model, devices, force_hooks=True)]
    model = copy.deepcopy(stock)
    for step in steps if order == "fuse first" else reversed(steps):
        model = step(model)
    assert "forward" in vars(model) and "forward" in vars(model.lm_head)
    assert_same_step(fuse, model, stock, make_batch())
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same_step(fuse, model, stock, make_batch())
    assert_unfused(unfuse(model))


def test_an_offloaded_head(tmp_path):
    stock, batch = make_model("phi").eval(), make_batch()
    devices = {"model": "cpu", "lm_head": "disk"}
    model = accelerate.dispatch_model(copy.deepcopy(stock), devices, offload_dir=tmp_path)
    with torch.no_grad():
        output = fuse_lm_head(model, evaluation=True)(**batch)
        assert_close(output.loss, stock(**batch).loss)
    assert output.logits is None
    assert model.lm_head.weight.is_meta


@both
def test_trl_uses_its_own_head_and_the_user_is_told_once(tmp_path, fuse):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import tokenizers

    words = tokenizers.models.WordLevel({str(i): i for i in range(101)}, unk_token="1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    settings = trl.SFTConfig(
        tmp_path, per_device_train_batch_size=2, max_steps=2, save_strategy="no", report_to=[],
        use_cpu=True, bf16=False, disable_tqdm=True,
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"input_ids": make_batch(4)["input_ids"].tolist()})
    model = fuse(make_model("llama"), label_smoothing=0.3)
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    with warnings.catch_warnings(record=True) as caught, fusion_of() as fusion:
        warnings.simplefilter("always")
        trainer.train()
    told = [str(each.message) for each in caught if "has no effect" in str(each.message)]
    assert len(told) == (0 if fusion else 1)  # an older trl calls the model's own loss
    assert all("patch_trl()" in message for message in told)
