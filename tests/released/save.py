"""Saves what users may have stored with a release. Run it with that release installed.

The files in a folder named after a release's commit are never written again. Beside them lie that
release's benchmark JSON, and a launch table from its `tuning.save`.
"""

import functools
import sys
from pathlib import Path

import peft
import torch
import transformers

import fused_ce
from fused_ce import distributed
from fused_ce.integrations.transformers import causal_lm_loss, fuse_lm_head, fuse_loss

OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 6.0, "z_loss": 0.01}


def other_models(config):
    """Options on the fuse functions, a PEFT wrapper, and a head that is no Linear."""
    llama = functools.partial(transformers.LlamaForCausalLM, config)
    lora = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    options = {"label_smoothing": 0.2, "z_loss": 0.01, "evaluation": True, "metrics": True}
    adapted = fuse_lm_head(peft.get_peft_model(llama(), lora), **options)
    masked = transformers.BertConfig(
        vocab_size=11, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.5, max_position_embeddings=8,
        hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    return {
        "model_fused_loss": fuse_loss(llama(), label_smoothing=0.1, z_loss=0.01).train(),
        "model_peft": adapted.train(),
        "model_masked": fuse_lm_head(transformers.BertForMaskedLM(masked), z_loss=0.01).train(),
    }


def main(folder):
    torch.manual_seed(0)
    logits, hidden, weight = 3 * torch.randn(2, 5, 11), torch.randn(2, 5, 4), torch.rand(11) + 0.5
    target = torch.randint(11, (2, 5))
    target[0, 1] = -100
    config = transformers.LlamaConfig(
        vocab_size=11, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.5,
    )  # fmt: skip
    model = fuse_lm_head(transformers.LlamaForCausalLM(config), label_smoothing=0.2).train()
    loss = fused_ce.CrossEntropyLoss(weight, dim=-1, denominator=7, expected_grad=1.0, **OPTIONS)
    linear = fused_ce.LinearCrossEntropyLoss(
        4, 11, bias=True, weight=weight, chunk_size=3, **OPTIONS
    )
    hook = functools.partial(causal_lm_loss, label_smoothing=0.1, z_loss=0.01, expected_grad=1.0)
    stats = fused_ce.token_stats(logits, target)
    learnt = fused_ce.CrossEntropyLoss(dim=-1, z_loss=0.01, expected_grad="auto")
    learnt(logits.clone().requires_grad_(), target).mul(0.25).backward()
    models = {"model": model, **other_models(config)}

    logits.requires_grad_()
    losses = {
        "loss": (loss(logits, target), logits),
        "linear": (linear(hidden, target), linear.linear.weight),
        "hook": (hook(logits, target), logits),
        "learnt": (learnt(logits, target), logits),
    }
    for name, each in models.items():
        last = [p for p in each.parameters() if p.requires_grad][-1]
        losses[name] = each(input_ids=target.clamp(min=0), labels=target).loss, last
    results = {k: (v.detach(), *torch.autograd.grad(v, x)) for k, (v, x) in losses.items()}
    stored = {"loss": loss, "linear": linear, "hook": hook, "learnt": learnt, **models}
    stored["token_stats"] = stats
    with fused_ce.patch_torch():
        stored["patched"] = torch.nn.functional.cross_entropy
    stored["state_dicts"] = {"loss": loss.state_dict(), "linear": linear.state_dict()}
    stored["results"] = {"inputs": (logits.detach(), hidden, target), **results}
    stored["names"] = {
        name: x for name in fused_ce.__all__ if callable(x := getattr(fused_ce, name))
    }
    stored["names"] |= {name: getattr(distributed, name) for name in distributed.__all__}
    stored["explanation"] = fused_ce.explain(logits, target, dim=-1)
    folder.mkdir(exist_ok=True)
    for name, value in stored.items():
        torch.save(value, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
