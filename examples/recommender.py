"""Trains and evaluates a recommender over a million synthetic items, with no logits.

python -m examples.recommender
"""

import argparse
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_ce
from fused_ce._bench.measure import peak_bytes

FEATURES, SEEN, TASTES, LIKED, K, SCALE = 32, 10, 64, 40, 10, 4.0


class Batch(NamedTuple):
    seen: Tensor  # (users, SEEN)
    target: Tensor  # the item that each took next


def make_batches(items: int, users: int, count: int) -> list[Batch]:
    """Each user has one of a few tastes, and takes different items from those that it likes."""
    liked = torch.randperm(items)[: TASTES * LIKED].view(TASTES, LIKED)
    picks = torch.rand(count, users, LIKED).argsort()[..., : SEEN + 1]
    taken = liked[torch.randint(TASTES, (count, users))].gather(2, picks)
    return [Batch(each[:, :SEEN], each[:, SEEN]) for each in taken]


def scores(users: Tensor, items: Tensor, batch: Batch) -> Tensor:
    return (users @ items.T).scatter(1, batch.seen, -torch.inf)


def loss_of(users: Tensor, items: Tensor, batch: Batch, fused: bool) -> Tensor:
    if not fused:
        return F.cross_entropy(SCALE * scores(users, items, batch), batch.target)
    return fused_ce.linear_cross_entropy(
        users, items, batch.target, exclude=batch.seen, logit_scale=SCALE
    )


def rank_of(users: Tensor, items: Tensor, batch: Batch, fused: bool) -> Tensor:
    if not fused:
        found = scores(users, items, batch)
        return (found > found.gather(1, batch.target[:, None])).sum(1)
    top = fused_ce.linear_top_k(users, items, K, target=batch.target, exclude=batch.seen)
    assert top.rank is not None
    return top.rank


def run(count: int, fused: bool, steps: int, users: int = 256) -> dict[str, float]:
    torch.manual_seed(0)
    *batches, held_out = make_batches(count, users, steps + 1)
    history = torch.nn.EmbeddingBag(count, FEATURES, sparse=True)
    items = torch.zeros(count, FEATURES).normal_(0, 0.01).requires_grad_()
    optimizers = torch.optim.SparseAdam(history.parameters(), 0.1), torch.optim.Adam([items], 0.05)

    def backward(batch: Batch) -> None:
        loss_of(history(batch.seen), items, batch, fused).backward()

    start = time.perf_counter()
    for batch in batches:
        backward(batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        rank = rank_of(history(held_out.seen), items, held_out, fused)
    return {
        f"Recall@{K}": (rank < K).float().mean().item(),
        f"NDCG@{K}": ((rank < K) / torch.log2(rank + 2)).mean().item(),
        "MRR": (1 / (rank + 1)).mean().item(),
        "seconds": time.perf_counter() - start,
        "step MiB": peak_bytes(lambda: backward(held_out), items.device) / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    small = max(TASTES * LIKED, options.items // 10)
    for count, fused in ((small, False), (small, True), (options.items, True)):
        figures = ", ".join(f"{k} {x:.3g}" for k, x in run(count, fused, options.steps).items())
        print(f"{'fused_ce' if fused else 'torch':8} {count:>9,} items: {figures}", flush=True)


if __name__ == "__main__":
    main()
