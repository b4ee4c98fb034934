"""Trains a head that is split by vocabulary, and checks its curve against one process's.

torchrun --standalone --nproc-per-node 2 -m examples.tensor_parallel
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fused_ce.distributed import vocab_parallel_linear_cross_entropy

VOCABULARY, WIDTH, TOKENS, STEPS = 1001, 32, 256, 20
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def train(rows: slice, loss_of: Loss, device: torch.device) -> list[float]:
    """Learns each token's successor. Every rank has the whole body, and `rows` of the head."""
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (TOKENS,)).to(device)
    body = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)).to(device)
    head = nn.Parameter((0.1 * torch.randn(VOCABULARY, WIDTH))[rows].to(device))
    optimizer, curve = torch.optim.SGD([*body.parameters(), head], 2.0, momentum=0.9), []
    for _ in range(STEPS):
        loss = loss_of(body(tokens), head, (tokens + 1) % VOCABULARY)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def main() -> None:
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    dist.init_process_group("nccl" if gpus else "gloo", device_id=device if gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, end = (VOCABULARY * r // ranks for r in (rank, rank + 1))

    def split_loss(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        return vocab_parallel_linear_cross_entropy(
            hidden, head, target, vocab_start=start, vocab_size=VOCABULARY
        )

    split = train(slice(start, end), split_loss, device)
    dist.destroy_process_group()
    whole = train(slice(None), lambda x, head, y: F.cross_entropy(x @ head.T, y), device)
    torch.testing.assert_close(split, whole, rtol=1e-4, atol=1e-5)
    if rank == 0:
        print(f"step  {ranks} ranks  one process")
        for step in range(0, STEPS, 4):
            print(f"{step:4}{split[step]:9.5f}{whole[step]:13.5f}")
        print("The curves match.")


if __name__ == "__main__":
    main()
