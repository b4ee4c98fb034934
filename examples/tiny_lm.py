"""Trains a small next-word model through the fused loss. Nothing is downloaded."""

from pathlib import Path

import torch
from torch import nn

import fused_ce

CONTEXT, WIDTH = 3, 64


def train(criterion: nn.Module, steps: int = 60) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    words = Path(__file__).with_name("text.txt").read_text().split()
    vocabulary = {word: i for i, word in enumerate(dict.fromkeys(words))}
    windows = torch.tensor([vocabulary[word] for word in words], device=device).unfold(
        0, CONTEXT + 1, 1
    )
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(len(vocabulary), WIDTH),
        nn.Flatten(),
        nn.Linear(CONTEXT * WIDTH, WIDTH),
        nn.GELU(),
        nn.Linear(WIDTH, len(vocabulary)),
    ).to(device)
    optimizer, curve = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(steps):
        logits = model(windows[:, :-1])
        loss = criterion(logits, windows[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


if __name__ == "__main__":
    fused, stock = train(fused_ce.CrossEntropyLoss()), train(nn.CrossEntropyLoss())
    print("step  fused_ce     torch")
    for step in range(0, len(fused), 10):
        print(f"{step:4}{fused[step]:10.5f}{stock[step]:10.5f}")
