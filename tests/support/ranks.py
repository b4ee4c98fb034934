"""Real processes over gloo on loopback, and the ways to split a vocabulary among them."""

import datetime
import os
import warnings

import torch
import torch.distributed as dist

from fused_ce._kernels import operators
from fused_ce._kernels.arguments import Inputs
from fused_ce._parallel.exchange import no_statistics


def join(rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)


def on_rank(function, *arguments):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="fused_ce")
        warnings.filterwarnings("error", ".*all_gather", FutureWarning)
        function(*arguments)


# name: (vocabulary size, cuts for 2 ranks, cuts for 3). Cuts past the size make padding.
SPLITS = {
    "even": (10, [0, 5, 10], [0, 4, 8, 10]),
    "tiny": (301, [0, 1, 301], [0, 299, 300, 301]),
    "empty": (10, [0, 0, 10], [0, 6, 6, 10]),
    "padded": (101, [0, 64, 128], [0, 64, 128, 192]),
}


def my_share(split):
    size, *cuts = SPLITS[split]
    cuts = cuts[dist.get_world_size() - 2]
    mine = slice(*cuts[dist.get_rank() :][:2])
    return size, cuts[-1], mine, {"vocab_start": mine.start, "vocab_size": size}


def assert_same_bits_everywhere(tensor):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, tensor.detach())
    assert all(torch.equal(copy, tensor) for copy in copies)


def collectives(action):
    with torch.autograd.profiler.profile() as profile:
        result = action()
    return result, [e.name for e in profile.function_events if e.name.startswith("gloo:")]


def local_statistics(backend, inputs, options):
    """Of one rank's shard, which may have no classes."""
    if not inputs.logits.numel():
        return no_statistics(inputs.logits, inputs.target.numel())
    return operators.forward(backend, Inputs(*inputs[:4]), options).stats
