"""When a fused model is unsure it does less, and never something else."""

import copy
import functools
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from fused_ce._bench.measure import peak_bytes
from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss

from ..support.trainers import (
    assert_falls_back,
    assert_metrics,
    assert_same_gradients,
    assert_same_step,
    flat,
    make_batch,
    make_model,
    with_loss,
)

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error:fuse_")
both = pytest.mark.parametrize("fuse", [fuse_loss, fuse_lm_head])


@both
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["fixed_cross_entropy", "ForCausalLMLoss", "cross_entropy"])
def test_a_trainer_has_replaced_a_function_under_its_own_name(monkeypatch, fuse, name, when):
    from transformers.loss import loss_utils

    stock, batch = make_model("llama"), make_batch()
    plain, model = stock(**batch).loss, copy.deepcopy(stock)
    if when == "after":
        fuse(model)
    owner = F if name == "cross_entropy" else loss_utils
    original = getattr(owner, name)
    tripled = functools.wraps(original)(lambda *args, **kwargs: 3 * original(*args, **kwargs))
    monkeypatch.setattr(owner, name, tripled)
    if name == "ForCausalLMLoss":
        monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", tripled)
    if when == "before":
        fuse(model)
    losses = [each(**batch).loss for each in (model, stock)]
    assert_close(losses, [3 * plain] * 2)
    sum(losses).backward()
    assert_same_gradients(model, stock)


def by_index(wide, t):
    wide[torch.arange(3)[:, None], torch.arange(2, 11)] = t


REBUILT = {
    "slice": lambda wide, t: wide.__setitem__((slice(None), slice(2, None)), t),
    "index": by_index,
    "view": lambda wide, t: wide[:, 2:].copy_(t),
    "mask": lambda wide, t: wide.masked_scatter_(torch.arange(11) > 1, t),
}


@both
@pytest.mark.parametrize("smoothing", [0.0, 0.5])
@pytest.mark.parametrize("name", REBUILT)
def test_labels_that_are_copied_into_a_wider_tensor(fuse, name, smoothing):
    def loss(z, t, **options):
        REBUILT[name](wide := torch.full((3, 11), -100), t)
        return flat(z[:, :-1], wide[:, 3:], **options)

    stock = with_loss(functools.partial(loss, label_smoothing=smoothing))
    model = copy.deepcopy(stock)
    model.loss_function = with_loss(loss).loss_function
    batch = make_batch()
    assert_same_step(fuse, fuse(model, label_smoothing=smoothing), stock, batch)
    if name in ("slice", "index"):
        output = fuse_lm_head(model, metrics=True)(**batch)
        assert_metrics(output, stock(**batch).logits[:, :-1], batch["labels"])


@both
def test_labels_that_are_lost_from_sight(fuse):
    stock = with_loss(lambda z, t: flat(z, torch.tensor(t.tolist())))
    model, batch = fuse(copy.deepcopy(stock)), make_batch()
    warnings.filterwarnings("ignore", "fuse_loss has no effect")
    assert_close(model(**batch).loss, stock(**batch).loss)
    with pytest.raises(NotImplementedError, match="Leave out label_smoothing"):
        fuse(model, label_smoothing=0.5)(**batch)


@both
def test_labels_of_a_subclass(fuse):
    class Tagged(torch.Tensor):
        pass

    stock = with_loss(functools.partial(flat, label_smoothing=0.5))
    model, batch = copy.deepcopy(stock), make_batch()
    model.loss_function = with_loss(flat).loss_function
    batch["labels"] = batch["labels"].as_subclass(Tagged)
    warnings.filterwarnings("ignore", "fuse_lm_head computes the logits")
    losses = [each(**batch).loss for each in (fuse(model, label_smoothing=0.5), stock)]
    assert_close(*[loss.item() for loss in losses], rtol=1e-5, atol=0)
    sum(losses).backward()
    assert_same_gradients(model, stock)


@both
def test_a_dry_run_leaves_the_model_fused(fuse):
    stock = make_model("llama")
    model = fuse(copy.deepcopy(stock))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(**make_batch()).loss.shape == ()
    assert_same_step(fuse, model, stock, make_batch())


@both
def test_a_count_does_not_take_the_default_dtype(fuse):
    stock, batch = make_model("llama"), make_batch() | {"num_items_in_batch": 70001.0}
    model, expected = fuse(copy.deepcopy(stock)), stock(**batch).loss
    torch.set_default_dtype(torch.float16)
    try:
        assert_close(model(**batch).loss, expected, rtol=1e-5, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("operation", [torch.add, torch.mul])
def test_a_float32_operand_is_not_narrowed_to_a_float16_head(operation):
    operand = torch.ones(101).index_fill(0, torch.tensor([0, 2]), -1e9)
    stock = with_loss(lambda z, t: flat(operation(z.float(), operand), t, label_smoothing=0.1))
    model, batch = fuse_lm_head(copy.deepcopy(stock.half())), make_batch()
    warnings.filterwarnings("ignore", ".* it applies mul")
    found, expected = model(**batch), stock(**batch)
    assert (found.logits is None) == (operation is torch.add)
    assert_close(found.loss, expected.loss, rtol=1e-3, atol=0)


@pytest.mark.parametrize("how", ["regions", "head", "around the head"])
def test_a_head_that_is_compiled_apart(how):
    torch.compiler.reset()
    stock = make_model("bert" if how == "around the head" else "llama")
    model = fuse_lm_head(copy.deepcopy(stock))
    if how == "regions":
        model = accelerate.utils.compile_regions(model, backend="eager")
    else:
        (model.lm_head if how == "head" else model.cls).compile(backend="aot_eager")
    assert_falls_back(model, stock, make_batch() | {"use_cache": False}, "its head is compiled")


def test_layers_that_are_compiled_leave_the_head_fused():
    torch.compiler.reset()
    stock = make_model("llama")
    model = fuse_lm_head(copy.deepcopy(stock))
    model.model.layers[0].compile(backend="eager")
    assert_same_step(fuse_lm_head, model, stock, make_batch(), use_cache=False)


def test_lora_on_the_head_with_few_tokens_takes_no_more_than_stock():
    settings = peft.LoraConfig(target_modules=["q_proj", "lm_head"], r=2, init_lora_weights=False)
    base = make_model("llama", vocab_size=8000, hidden_size=128, initializer_range=0.05)
    stock = peft.get_peft_model(base, settings)
    model, batch = fuse_lm_head(copy.deepcopy(stock)), make_batch(1)
    assert_falls_back(model, stock, batch, "smaller than its head")
    ours, theirs = (
        peak_bytes(lambda each=each: each(**batch).loss.backward(), stock.device)
        for each in (model, stock)
    )
    assert ours <= theirs + 2 * 9 * 128 * 4  # and its copy of the hidden states


def test_a_head_is_judged_by_its_weight():
    settings = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
    )
    stock = peft.get_peft_model(make_model("llama", tie_word_embeddings=True), settings)
    assert_same_step(fuse_lm_head, fuse_lm_head(copy.deepcopy(stock)), stock, make_batch())


@both
def test_an_adapter_that_computes_its_own_loss_from_the_logits(fuse):
    prefix = {"cpt_token_ids": [3, 4], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 4]}
    stock = peft.get_peft_model(
        make_model("llama"), peft.CPTConfig(task_type="CAUSAL_LM", **prefix)
    )
    batch = make_batch() | {"attention_mask": torch.ones(3, 9, dtype=torch.int64)}
    with pytest.warns(UserWarning, match="a loss of its own"):
        model = fuse(copy.deepcopy(stock))
    assert torch.equal(model(**batch).loss, stock(**batch).loss)
    with pytest.raises(NotImplementedError, match="a loss of its own"):
        fuse(model, label_smoothing=0.1)


def test_the_loss_function_says_why_it_has_no_logits():
    model, batch = fuse_lm_head(make_model("llama")), make_batch()
    with pytest.raises(TypeError, match="as fuse_lm_head leaves them"):
        model.loss_function(model(**batch).logits, batch["labels"], 101)


@both
def test_options_that_are_tensors(fuse):
    options = {"label_smoothing": torch.tensor(0.25), "ignore_index": torch.tensor(-100)}
    stock = with_loss(functools.partial(flat, **options))
    assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch())
    stock = make_model("llama")
    extra = {"ignore_index": options["ignore_index"]}
    assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch(), **extra)


ZERO_3 = """
class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, output: output.detach())
    backward = staticmethod(lambda ctx, gradient: gradient)

def hook(module, args, output):
    return Identity.apply(output)
"""


@pytest.mark.parametrize("package", ["deepspeed.runtime.zero", "trainer"])
def test_only_zero_3s_own_identity_is_passed_through(package):
    """DeepSpeed puts an autograd function, which returns `detach()`, on each module's output."""
    module = types.ModuleType(package)
    module.torch = torch
    exec(ZERO_3, vars(module))
    stock = with_loss(lambda z, t: flat(module.hook(None, (), z), t))
    model = fuse_lm_head(copy.deepcopy(stock))
    model.ds_id = 0
    if package == "trainer":
        return assert_falls_back(model, stock, make_batch(), "autograd function")
    assert_same_step(fuse_lm_head, model, stock, make_batch())
