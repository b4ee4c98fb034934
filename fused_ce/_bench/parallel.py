"""The vocabulary-parallel loss against torch's `loss_parallel()`, on two CPU ranks."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import _oracle
from ..distributed import vocab_parallel_cross_entropy
from .machine import Machine
from .measure import Case, Contender, Inputs, Record, Step, in_float64, label, run_case

RANKS = 2


def _on_rank(rank: int, store: str, rounds: int, shrink: int) -> Record:
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel

    machine = Machine(torch.device("cpu"), "cpu", shrink)
    rows, classes = machine.fit(1024, 50257)
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    mesh, width = init_device_mesh("cpu", (RANKS,)), -(-classes // RANKS)
    torch.manual_seed(0)
    whole, target = 3 * torch.randn(rows, classes), torch.randint(classes, (rows,))

    def make_inputs() -> Inputs:
        return whole.chunk(RANKS, 1)[rank].contiguous().requires_grad_(), target

    def expected(inputs: Inputs) -> Step:
        leaf = whole.detach().requires_grad_()
        loss, gradient = in_float64(_oracle.cross_entropy, (leaf, target))
        return Step(loss, gradient.chunk(RANKS, 1)[rank])

    def fused(shard: Tensor, target: Tensor) -> Tensor:
        return vocab_parallel_cross_entropy(
            shard, target, vocab_start=rank * width, vocab_size=classes
        )

    def stock(shard: Tensor, target: Tensor) -> Tensor:
        logits = DTensor.from_local(
            shard, mesh, [Shard(1)], shape=whole.shape, stride=whole.stride()
        )
        return F.cross_entropy(logits, target).to_local()  # type: ignore[attr-defined]

    contenders = {"fused": Contender(lambda: fused), "loss_parallel": Contender(lambda: stock)}
    name = f"{label(whole.shape, whole.dtype)} on {RANKS} ranks"
    case = Case("parallel", name, rows, make_inputs, expected, contenders, in_lockstep=True)
    with loss_parallel():
        result = run_case(case, machine, rounds)
    dist.destroy_process_group()
    return result | {"logits_bytes": whole.nbytes}


def run(rounds: int, shrink: int) -> Record:
    """Rank 0's figures."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, spawn) as pool:
        ranks = [
            pool.submit(_on_rank, rank, f"{folder}/store", rounds, shrink) for rank in range(RANKS)
        ]
        return ranks[0].result()
