"""Trains once with plain torch and once with fused_ce, and prints the two side by side."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from fused_ce._bench.measure import peak_bytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"


class Run(NamedTuple):
    curve: list[float]
    peak_bytes: int  # of the last step, above the weights and the optimiser's state


def parse(module: str, description: str | None, batch: int = 8) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"python -m examples.{module}", description=description)
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    parser.add_argument("--batch", type=int, default=batch, help="sequences in a step, at least 2")
    options = parser.parse_args()
    if min(options.steps, options.batch) < 2:
        parser.error("--steps and --batch must be at least 2")
    return options


def text_batches(steps: int, batch: int, length: int) -> Tensor:
    text = Path(__file__).with_name("text.txt").read_text()
    windows = torch.tensor(AutoTokenizer.from_pretrained(STUDENT).encode(text)).unfold(0, length, 1)
    chosen = torch.randint(len(windows), (steps, batch), generator=torch.manual_seed(0))
    return windows[chosen].to(DEVICE)


def train(model: nn.Module, loss_of: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> Run:
    optimizer, curve = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), []
    torch.manual_seed(0)

    def step(batch: Tensor) -> None:
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())

    *earlier, last = batches
    for batch in earlier:
        step(batch)
    return Run(curve, peak_bytes(lambda: step(last), last.device))


def show(run: Callable[[bool], Run]) -> None:
    """`run` takes whether to fuse."""
    plain, fused = run(False), run(True)
    print(f"{'':20}{'plain torch':>14}{'fused_ce':>14}")
    for step, (a, b) in enumerate(zip(plain.curve, fused.curve, strict=True)):
        print(f"{f'loss at step {step}':20}{a:14.5f}{b:14.5f}")
    print(f"{'peak MiB of a step':20}{plain.peak_bytes >> 20:14}{fused.peak_bytes >> 20:14}")
