"""Compares a fused head with stock on random chains of operations, hooks and in-place changes.

    python -m tests.support.chains 3000

A chain is all that a model does from its head to its loss, and after it.
"""

import collections
import contextlib
import copy
import functools
import random
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutput

from fused_ce.integrations.transformers import _foreign, fuse_lm_head

CLASSES, FEATURES = 13, 6


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


def ramp(z):
    return torch.linspace(0.5, 2, z.shape[-1])


def rule_out(z, t):
    z[..., 0] = -30.0
    return z, t


def changed_bias(z, t):
    bias = ramp(z)
    z = z + bias
    bias *= 3
    return z, t


def rebuilt(z, t):
    wider = torch.full((*t.shape[:-1], t.shape[-1] + 1), -100)
    wider[..., 1:] = t
    return z, wider[..., 1:].contiguous()


def under(mode):
    def look(z, t):
        with mode():
            z.argmax(-1)
        return z, t

    return look


def halve_gradient(z, t):
    assert z.grad_fn is not None  # brings a stale view up to date, or torch crashes on the hook
    z.register_hook(lambda gradient: gradient / 2)
    return z, t


# Each takes logits with the classes last, and their targets.
FOLLOWED = {
    "scale": lambda z, t: (z * 0.7, t),
    "divide": lambda z, t: (z / 3, t),
    "cap": lambda z, t: (4 * torch.tanh(z / 4), t),
    "bias": lambda z, t: (ramp(z) + z, t),
    "changed bias": changed_bias,
    "factor for each class": lambda z, t: (z * ramp(z), t),
    "tensor factor": lambda z, t: (z * torch.tensor(-1.5), t),
    "scale in place": lambda z, t: (z.mul_(0.5), t),
    "divide in place": lambda z, t: (z.__itruediv__(4), t),
    "bias in place": lambda z, t: (z.add_(ramp(z)), t),
    "rule out": rule_out,
    "float": lambda z, t: (z.float(), t),
    "contiguous": lambda z, t: (z.contiguous(), t),
    "shift": lambda z, t: (z[..., :-1, :], t[..., 1:]) if t.shape[-1] > 2 else (z, t),
    "mask": lambda z, t: (z[t != 3], t[t != 3]),
    "flatten": lambda z, t: (z.reshape(-1, z.shape[-1]), t.reshape(-1)),
    "unsqueeze": lambda z, t: (z[None].unsqueeze(0).squeeze(1), t[None]),
    "transpose": lambda z, t: (z.transpose(0, -2), t.transpose(0, -1)),
    "fewer classes": lambda z, t: (z[..., :-1], t.clamp(max=z.shape[-1] - 2)),
    "rebuilt labels": rebuilt,
    "if a tensor": lambda z, t: (z * 0.5 if isinstance(z, torch.Tensor) else z, t),
    "if contiguous": lambda z, t: (z * 0.5 if z.is_contiguous() else z, t),
}
OTHERS = {
    "clamp": lambda z, t: (z.clamp(-2, 2), t),
    "clamp in place": lambda z, t: (z.clamp_(-2, 2), t),
    "negate": lambda z, t: (1 - z, t),
    "twice": lambda z, t: (z + z, t),
    "clone": lambda z, t: (z.clone(), t),
    "split": lambda z, t: (z.chunk(1, -1)[0], t),
    "dropout": lambda z, t: (F.dropout(z, 0.3), t),
    "bias for each position": lambda z, t: (z + torch.rand(z.shape), t),
    "change the data": lambda z, t: (z.data.mul_(0.5), z, t)[1:],
    "look without gradients": under(torch.no_grad),
    "look in inference mode": under(torch.inference_mode),
    "autograd function": lambda z, t: (Reverse.apply(z), t),
    "vmap": lambda z, t: (torch.vmap(torch.sin)(z), t),
    "converted in C++": lambda z, t: (torch.as_tensor(z, dtype=torch.float64).float(), t),
    "gradient hook": halve_gradient,
    "checkpoint": lambda z, t: (checkpoint(lambda x: x.mul(2).tanh(), z, use_reentrant=False), t),
    "reentrant checkpoint": lambda z, t: (checkpoint(torch.tanh, z, use_reentrant=True), t),
}
OPERATIONS = FOLLOWED | OTHERS
LOSSES = {
    "flat": lambda z, t: F.cross_entropy(z.reshape(-1, z.shape[-1]), t.reshape(-1)),
    "classes second": lambda z, t: F.cross_entropy(
        z[None].transpose(1, -1), t[None].movedim(1, -1)
    ),
    "per token": lambda z, t: (
        F.cross_entropy(z.flatten(0, -2), t.flatten(), ramp(z), reduction="none").square().mean()
    ),
    "the model's": None,
    "nll": lambda z, t: F.nll_loss(z.log_softmax(-1).flatten(0, -2), t.flatten()),
}
HOOKS = {
    "forward hook": lambda head: head.register_forward_hook(
        lambda module, args, z: z * 0.5 if isinstance(z, torch.Tensor) else z
    ),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "backward hook": lambda head: head.register_full_backward_hook(
        lambda module, inputs, outputs: (inputs[0] * 3,)
    ),
}


class Chain:
    """Each action works on one of the logits made so far, so that views and copies meet."""

    def __init__(self, seed):
        draw = random.Random(seed)

        def action(kinds):
            kind = draw.choice(kinds)
            names = LOSSES if kind == "loss" else OTHERS if draw.random() < 0.2 else FOLLOWED
            return kind, draw.choice(list(names)), draw.choice([-1, -1, -1, draw.randrange(9)])

        before = ["operation"] * 10 + ["change the hidden states"]
        after = [*before, "loss", "loss", "loss", "z-loss", "keep"]
        self.actions = [action(before) for _ in range(draw.randrange(6))] + [action(["loss"])]
        self.actions += [action(after) for _ in range(draw.choice([0, 0, 1, 3]))]
        self.hooks = [name for name in HOOKS if draw.random() < 0.05]
        self.frozen_head, self.checkpointed = draw.random() < 0.3, draw.random() < 0.15
        self.replaces_the_loss, self.compiles_the_head = draw.random() < 0.2, draw.random() < 0.03
        # As a model of transformers', for which nothing is copied. Those change no operand.
        changes = any(kind == "change the hidden states" for kind, *_ in self.actions)
        self.is_known = draw.random() < 0.4 and not changes

    def __repr__(self):
        return str(vars(self))

    def run(self, model, hidden, labels):
        hidden = hidden * 1
        made, loss = [(model.head(hidden), labels)], 0
        for kind, name, which in self.actions:
            z, t = made[which % len(made)]
            if kind == "operation":
                made.append(OPERATIONS[name](z, t))
            elif kind == "loss":
                own = functools.partial(model.loss_function, vocab_size=z.shape[-1])
                loss = loss + (LOSSES[name] or own)(z.contiguous() if not LOSSES[name] else z, t)
            elif kind == "z-loss":
                loss = loss + 0.1 * z.logsumexp(-1).square().mean()
            elif kind == "keep":
                model.kept = z
            else:
                hidden *= 2
        return loss, made[0][0]


class Model(transformers.PreTrainedModel):
    config_class = transformers.PretrainedConfig

    def __init__(self, chain):
        super().__init__(transformers.PretrainedConfig(vocab_size=CLASSES))
        self.loss_type = "ForCausalLM"
        self.chain, self.checkpointed, self.kept = chain, chain.checkpointed, None
        self.body, self.head = nn.Embedding(CLASSES, FEATURES), nn.Linear(FEATURES, CLASSES)
        self.head.requires_grad_(not chain.frozen_head)
        for name in chain.hooks:
            HOOKS[name](self.head)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        arguments = (self, self.body(input_ids), labels)
        if self.checkpointed:
            return CausalLMOutput(*checkpoint(self.chain.run, *arguments, use_reentrant=False))
        return CausalLMOutput(*self.chain.run(*arguments))


def step(model, tokens, labels):
    """The loss, the gradients, and logits that were kept until the weight had changed."""
    torch.manual_seed(0)
    model.zero_grad()
    loss = model(tokens, labels=labels.clone()).loss
    loss.backward()
    model.head.weight.data.mul_(0.9)
    kept = None if model.kept is None else model.kept.detach()
    return loss, [parameter.grad for parameter in model.parameters()], kept


def verdict(seed):
    """A word or two if all is well. Otherwise what went wrong, a colon, and the chain."""
    chain, helper = Chain(seed), loss_utils.fixed_cross_entropy
    with contextlib.ExitStack() as stack:
        if chain.replaces_the_loss:
            squared = functools.wraps(helper)(lambda *args, **k: helper(*args, **k).square())
            stack.enter_context(mock.patch.object(loss_utils, "fixed_cross_entropy", squared))
        if chain.is_known:
            stack.enter_context(mock.patch.object(_foreign, "_is_foreign_class", lambda _: False))
        return _verdict(seed)


def _verdict(seed):
    torch.manual_seed(seed)
    stock = Model(Chain(seed)).train()
    model = fuse_lm_head(copy.deepcopy(stock))
    if stock.chain.compiles_the_head:
        torch.compiler.reset()
        model.head.compile(backend="eager")
    stock.checkpointed = False  # which would hide stock's own errors, and give a wrong gradient
    tokens, labels = torch.randint(1, CLASSES, (2, 3, 5))
    labels[0, 1] = -100
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # the second step knows what the first one needed
            try:
                expected = step(stock, tokens, labels)
            except RuntimeError:  # as when a saved tensor is changed in place
                return "invalid"
            try:
                found = step(model, tokens, labels)
            except Exception as error:
                hooked = any("gradient hook" in action for action in stock.chain.actions)
                if hooked and "asks for the gradient of logits" in str(error):
                    return "hooked too late"
                return f"raised: {seed}, {stock.chain}: {error!r}"
            try:
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
            except (AssertionError, TypeError) as error:
                return f"wrong: {seed}, {stock.chain}: {error}"
    return (
        "fell back" if any("computes the logits" in str(w.message) for w in caught) else "skipped"
    )


if __name__ == "__main__":
    verdicts = [verdict(seed) for seed in range(int(sys.argv[1]))]
    print(*(each for each in verdicts if ":" in each), sep="\n")
    print(dict(collections.Counter(each.partition(":")[0] for each in verdicts)))
    raise SystemExit(any(":" in each for each in verdicts))
