"""Minimising cross-entropy is maximum likelihood: 7 heads in 10 tosses give P(heads) = 0.7."""

import torch

import fused_ce


def estimate_heads(heads: int, tosses: int) -> float:
    outcomes = (torch.arange(tosses) < heads).long()  # class 1 is heads
    logits = torch.zeros(2, requires_grad=True)
    for _ in range(100):
        loss = fused_ce.cross_entropy(logits.expand(tosses, 2), outcomes)
        (gradient,) = torch.autograd.grad(loss, logits)
        logits = logits - gradient
    return logits.softmax(0)[1].item()


if __name__ == "__main__":
    print(f"7 heads in 10 tosses: the loss is least at P(heads) = {estimate_heads(7, 10):.4f}")
