"""Fused transformers models under FSDP2 and DDP, on two gloo ranks."""

import copy
import datetime
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss

from ..support.trainers import (
    assert_metrics,
    assert_same_gradients,
    flat,
    fusion_of,
    make_batch,
    make_model,
    with_loss,
)

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def head_alone(model):
    tied = model.config.tie_word_embeddings
    return [[model.model.embed_tokens, model.lm_head] if tied else model.lm_head]


def as_accelerate_does(model):
    norm, embedding = model.model.final_layernorm, model.model.embed_tokens
    if model.config.tie_word_embeddings:
        return [*model.model.layers, [norm, embedding, model.lm_head]]
    return [*model.model.layers, embedding, [norm, model.lm_head]]


def adapted():
    settings = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(make_model("phi"), settings)


def cases():
    """A name, a model, its units, and the options of each unit."""
    for reshard in (True, False):
        options = {"reshard_after_forward": reshard}
        for tied, units in itertools.product((False, True), (head_alone, as_accelerate_does)):
            model = make_model("phi", tie_word_embeddings=tied)
            yield f"{units.__name__}, {tied=}, {reshard=}", model, units, options
    yield "head in the root", make_model("gemma2"), lambda m: m.model.layers, {}
    untied = make_model("bert", tie_word_embeddings=False)
    yield "head inside a unit", untied, lambda m: [m.bert, m.cls], {}
    frozen = make_model("phi")
    frozen.lm_head.requires_grad_(False)
    yield "frozen head", frozen, as_accelerate_does, {}
    frozen = make_model("phi")
    frozen.model.requires_grad_(False)
    yield "frozen body", frozen, head_alone, {}
    yield "LoRA", adapted(), lambda m: [m.lm_head], {}
    yield "LoRA in parts", adapted(), lambda m: [m.lm_head.base_layer, m.lm_head.lora_B.default], {}


def shard(model, units, mesh, **options):
    for unit in (*units(model), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step, batch in enumerate(batches):
        loss = model(**batch).loss
        loss.backward()
        losses.append(loss.detach())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses, {name: p.full_tensor() for name, p in model.named_parameters()}


def run_cases(mesh):
    torch.manual_seed(dist.get_rank())
    batches = [make_batch() for _ in range(6)]
    torch.manual_seed(7)
    for number, (name, original, units, options) in enumerate(cases()):
        expected = train(shard(copy.deepcopy(original), units, mesh, **options), batches)
        for fuse, first in ((fuse_lm_head, number % 3 > 0), (fuse_loss, number % 3 == 0)):
            model = copy.deepcopy(original)
            model = shard(fuse(model) if first else model, units, mesh, **options)
            model = model if first else fuse(model)
            assert_close(
                train(model, batches), expected, rtol=1e-4, atol=1e-5,
                msg=lambda text, case=(name, fuse.__name__, first): f"{case}: {text}",
            )  # fmt: skip
            with fusion_of() as fusion, torch.no_grad():
                model(**batches[0])
            assert fusion == [fuse.__name__], name

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    original = make_model("phi")
    results = [
        train(shard(fuse(copy.deepcopy(original)), head_alone, mesh, mp_policy=policy), batches)
        for fuse in (fuse_lm_head, lambda model: model)
    ]
    assert_close(*results, rtol=2e-2, atol=5e-3)


def run_metrics(mesh):
    torch.manual_seed(7)
    stock = make_model("phi")
    torch.manual_seed(dist.get_rank())
    batch = make_batch()
    logits, policy = stock(**batch).logits[:, :-1], MixedPrecisionPolicy(output_dtype=torch.float32)
    sharded = shard(
        fuse_lm_head(copy.deepcopy(stock), metrics=True), head_alone, mesh, mp_policy=policy
    )
    replicated = [
        DistributedDataParallel(model, static_graph=True)  # which rebuilds the output
        for model in (fuse_lm_head(copy.deepcopy(stock), metrics=True), stock)
    ]
    for model in (sharded, *replicated):
        output = model(**batch)
        output.loss.backward()
        if model is not replicated[-1]:
            assert output[1] is None
            assert_metrics(output, logits, batch["labels"])
    assert_same_gradients(*replicated)


def run_fallback(mesh):
    """The logits are computed when the head's unit has freed its weight."""
    torch.manual_seed(7)
    stock, batches = with_loss(lambda z, t: flat(z.clamp(-2, 2), t)), [make_batch()] * 2
    with pytest.warns(UserWarning, match="applies clamp"):
        found = train(shard(fuse_lm_head(copy.deepcopy(stock)), head_alone, mesh), batches)
    assert_close(found, train(shard(stock, head_alone, mesh), batches), rtol=1e-4, atol=1e-5)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "fuse_")
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for run in (run_cases, run_metrics, run_fallback):
        run(mesh)
    dist.destroy_process_group()


def test_the_weights_after_three_accumulated_steps_are_stock(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
