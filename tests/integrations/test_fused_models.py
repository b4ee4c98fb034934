"""A fused model as an object: its class, its state in threads and replays, and unfusing it."""

import collections
import copy
import dataclasses
import functools
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_ce import _compat
from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss, unfuse

from ..support.trainers import (
    assert_falls_back,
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


@both
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_unfuse_leaves_no_trace(fuse, kind):
    stock, batch = make_model(kind), make_batch()
    model = fuse(copy.deepcopy(stock), z_loss=0.5)
    assert f"{fuse.__name__}(z_loss=0.5)" in repr(model)
    model(**batch)
    assert unfuse(unfuse(model)) is model
    assert_unfused(model)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(model(**batch).loss, stock(**batch).loss)
    assert_same_step(fuse, fuse(model), stock, batch)


def test_unfuse_keeps_a_class_that_another_tool_has_added():
    class Tool:
        pass

    model = fuse_lm_head(make_model("llama"))
    model.__class__ = type("ToolLlama", (Tool, type(model)), {})
    assert type(unfuse(model)).__bases__ == (Tool, transformers.LlamaForCausalLM)
    assert model(**make_batch()).logits is not None


@both
def test_a_new_model_of_the_same_class_is_not_fused(tmp_path, fuse):
    model = fuse(make_model("llama"))
    model.save_pretrained(tmp_path)
    for new in (type(model).from_pretrained(tmp_path), type(model)(model.config)):
        assert type(new) is transformers.LlamaForCausalLM
        assert_unfused(new)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantiser_finds_the_head():
    stock, tokens = make_model("llama").eval(), make_batch()["input_ids"]
    models = (fuse_lm_head(copy.deepcopy(stock)), stock)
    quantized = [torch.ao.quantization.quantize_dynamic(each, {nn.Linear}) for each in models]
    assert torch.equal(*[each(tokens).logits for each in quantized])


def test_another_tool_may_change_the_class_of_the_head():
    stock = make_model("llama")
    model = fuse_lm_head(copy.deepcopy(stock))
    for each in (model, stock):
        parametrize.register_parametrization(each.lm_head, "weight", nn.Tanh())
    assert_same_step(fuse_lm_head, fuse_lm_head(model), stock, make_batch())
    for each in (model, stock):
        parametrize.remove_parametrizations(each.lm_head, "weight")
    assert type(model.lm_head) is nn.Linear
    assert_same_step(fuse_lm_head, model, stock, make_batch())


class OwnLoss(transformers.LlamaForCausalLM):
    def loss_function(self, logits, labels, **_):
        return flat(logits * 0.5, labels)


class PassesOn(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@both
@pytest.mark.parametrize("kind", [OwnLoss, PassesOn])
def test_a_subclass(fuse, kind):
    stock = kind(make_model("llama").config)
    assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch())


def returning(finish):
    """A model whose forward returns `finish(output, labels)`."""

    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return finish(super().forward(input_ids, labels=labels), labels)

    return Model(make_model("llama").config)


def test_an_output_of_the_users_own_keeps_its_fields_and_attributes():
    @dataclasses.dataclass
    class Output(transformers.utils.ModelOutput):
        logits: torch.Tensor
        loss: torch.Tensor = None

    def finish(output, labels):
        output = Output(output.logits, output.loss)
        output.doubled = 2 * output.loss
        return output

    output = fuse_lm_head(returning(finish))(**make_batch())
    assert output.logits is None and output.doubled == 2 * output.loss


def test_an_output_with_no_place_for_the_metrics_is_reported():
    Output = collections.namedtuple("Output", "loss logits")
    model = returning(lambda output, _: Output(output.loss, {0: output.logits}))
    with pytest.warns(UserWarning, match="no place for the metrics in the Output"):
        assert fuse_lm_head(model, metrics=True)(**make_batch()).logits == {0: None}


@both
def test_labels_that_outlive_their_step_are_plain_labels(fuse):
    stock = returning(lambda output, labels: (output.loss, copy.deepcopy([labels, labels[1:]])[0]))
    model, batch, logits = fuse(stock, z_loss=0.5), make_batch(), torch.randn(3, 9, 101)
    loss, labels = model(**batch)
    assert torch.equal(flat(logits, labels), flat(logits, batch["labels"]))
    with fusion_of() as fusion:
        assert torch.equal(model(batch["input_ids"], labels)[0], loss)
    assert fusion == [fuse.__name__]


def test_a_loss_function_that_is_compiled_by_itself():
    torch.compiler.reset()
    stock = with_loss(torch.compile(lambda z, t: flat(z * 2, t), backend="eager"))
    model = fuse_lm_head(copy.deepcopy(stock))  # the compiler inspects its stand-in
    assert_falls_back(model, stock, make_batch(), "torch.compile")


@both
def test_a_forward_that_was_set_on_the_instance(fuse):
    stock = make_model("llama")
    model = copy.deepcopy(stock)
    model.forward = forward = functools.partial(model.forward, use_cache=False)
    assert_same_step(fuse, fuse(fuse(model)), stock, make_batch())
    assert unfuse(model).forward is forward


@both
def test_fusing_after_a_trainer_has_wrapped_the_model_in_autocast(tmp_path, fuse):
    stock = make_model("llama")
    model, losses = copy.deepcopy(stock), []
    for each in (stock, model):
        trainer = make_trainer(each, tmp_path, bf16=True)
        trainer.evaluate()
        trainer.accelerator.prepare_model(each, evaluation_mode=True)
        assert "forward" in vars(each)
        if each is model:
            fuse(model)
        with fusion_of() as fusion:
            losses.append(trainer.train().training_loss)
    assert fusion == [fuse.__name__]
    assert losses[0] == pytest.approx(losses[1], rel=3e-2)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_same_step(fuse, model, unfuse(copy.deepcopy(model)), make_batch())


@both
def test_other_threads_use_the_model_during_a_step(fuse):
    stock, batch, other = make_model("llama"), make_batch(), make_batch(2)
    model, this, found = fuse(copy.deepcopy(stock)), threading.current_thread(), []

    def elsewhere():
        with torch.no_grad():
            return model(other["input_ids"]).logits, model(**other).loss

    def meanwhile(*_):
        if threading.current_thread() is this:
            with ThreadPoolExecutor() as pool:
                found.append(pool.submit(elsewhere).result())

    model.lm_head.register_forward_pre_hook(meanwhile)
    assert_same_step(fuse, model, stock, batch)
    assert_close(found, [(stock(other["input_ids"]).logits, stock(**other).loss)])


class Checkpointed(transformers.LlamaForCausalLM):
    reentrant = False

    def forward(self, input_ids, labels=None):
        def head_and_loss(hidden):
            logits = self.lm_head(hidden.tanh()).tanh()
            return logits.mean() if labels is None else self.loss_function(logits, labels, 101)

        return checkpoint(head_and_loss, self.model(input_ids)[0], use_reentrant=self.reentrant)


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_replays_the_head_and_loss_of_each_step_as_they_ran(fuse, reentrant):
    stock, batches = Checkpointed(make_model("llama").config), [make_batch(), make_batch(2)]
    stock.reentrant = reentrant
    model = fuse(copy.deepcopy(stock), label_smoothing=0.3)
    stock.loss_function = lambda z, t, _: flat(z[:, :-1], t[:, 1:], label_smoothing=0.3)
    if reentrant:  # its forward has no gradients, so there the head falls back
        warnings.filterwarnings("ignore", "fuse_lm_head computes .* gradients switched on or off")
    for each in (stock, model):
        losses = [each(**batches[0]), each(batches[0]["input_ids"]), each(**batches[1])]

        def backward(losses=losses):
            with fusion_of() as fusion:
                sum(losses).backward()
            return fusion

        with ThreadPoolExecutor() as pool:  # as on a GPU
            fusion = pool.submit(backward).result()
    assert fusion == ["fuse_loss" if reentrant else fuse.__name__]
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_step_after_torch_has_lost_a_private_name(monkeypatch, reentrant):
    monkeypatch.setattr(_compat, "MISSING", ["torch._C._current_autograd_node"])
    monkeypatch.setattr(_compat, "_current_node", lambda: None)
    stock, batch = Checkpointed(make_model("llama").config), make_batch()
    stock.reentrant = reentrant
    model = fuse_lm_head(copy.deepcopy(stock), label_smoothing=0.3)
    stock.loss_function = lambda z, t, _: flat(z[:, :-1], t[:, 1:], label_smoothing=0.3)
    with pytest.warns(UserWarning, match="lacks torch._C._current_autograd_node"):
        (model(**batch) + stock(**batch)).backward()
    assert_same_gradients(model, stock)


def test_the_class_can_be_pickled_and_the_source_file_is_restored():
    from transformers.models.electra import modeling_electra as source

    config = source.ElectraConfig(
        vocab_size=9, hidden_size=4, num_attention_heads=1, num_hidden_layers=1
    )
    first, second = (fuse_loss(source.ElectraForMaskedLM(config)) for _ in range(2))
    assert pickle.loads(pickle.dumps(type(first))) is type(first)
    unfuse(first)
    assert source.CrossEntropyLoss is not nn.CrossEntropyLoss
    unfuse(second)
    assert source.CrossEntropyLoss is nn.CrossEntropyLoss
