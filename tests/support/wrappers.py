"""The features of autograd that replay or hide what forward saves."""

import functools

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def selective(saves):
    def policy(context, operator, *args, **kwargs):
        return saves(operator)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda f, *x: checkpoint(f, *x, use_reentrant=False, context_fn=contexts)


def under(context):
    def run(f, *x):
        with context():
            return f(*x)

    return run


def contiguous_copies():
    return saved_tensors_hooks(
        lambda t: t.clone(memory_format=torch.contiguous_format), lambda t: t
    )


WRAPPERS = {
    "plain": lambda f, *x: f(*x),
    "checkpoint": lambda f, *x: checkpoint(f, *x, use_reentrant=False),
    "reentrant": lambda f, *x: checkpoint(f, *x, use_reentrant=True),
    "saves ours": selective(lambda operator: operator.namespace != "aten"),
    "saves GEMMs": selective(lambda operator: operator is torch.ops.aten.mm.default),
    "aliasing hooks": under(lambda: saved_tensors_hooks(lambda t: t, lambda t: t)),
    "copying hooks": under(contiguous_copies),
    "offloading": under(torch.autograd.graph.save_on_cpu),
}
