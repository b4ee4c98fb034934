"""Fine-tunes distilgpt2 three ways: with the stock loss, the fused loss, and the fused head."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_ce._bench.measure import peak_bytes
from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss

WAYS = ("stock", "fused loss", "fused head")


class Report(NamedTuple):
    curve: list[float]
    seconds: dict[str, float]
    peak_bytes: int
    accuracy: float
    perplexity: float


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_what_follows(module: nn.Module, samples: list[float]) -> None:
    """From the module's output to that output's gradient: all later layers, there and back."""

    def start(module: nn.Module, inputs: Any, output: Any) -> None:
        if output.requires_grad:
            began = now()
            output.register_hook(lambda _: samples.append(now() - began))

    module.register_forward_hook(start)


@torch.no_grad()
def evaluate(model: Any, batch: Tensor) -> tuple[float, float]:
    """Token accuracy and perplexity."""
    output = model.eval()(batch, labels=batch)
    if output.logits is None:  # each entry describes its own label, and the first has none
        predicted = output.prediction >= 0
        correct, log_prob = (output.prediction == batch)[predicted], output.log_prob[predicted]
    else:
        logits, labels = output.logits[:, :-1], batch[:, 1:]
        correct = logits.argmax(-1) == labels
        log_prob = logits.log_softmax(-1).gather(-1, labels[..., None])
    return correct.float().mean().item(), log_prob.mean().neg().exp().item()


def train(model: Any, way: str, batches: list[Tensor]) -> Report:
    if way == "fused loss":
        fuse_loss(model)
    elif way == "fused head":
        fuse_lm_head(model, evaluation=True)
    samples: dict[str, list[float]] = {"loss": [], "head and loss": [], "step": []}
    if way != "fused head":  # a hook on the head would have to be given the logits
        time_what_follows(model.lm_head, samples["loss"])
    time_what_follows(model.transformer.ln_f, samples["head and loss"])
    optimizer, curve = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True), []
    torch.manual_seed(0)  # the same dropout each way

    def step(batch: Tensor) -> None:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())

    for batch in batches[:-1]:
        began = now()
        step(batch)
        samples["step"].append(now() - began)
    peak = peak_bytes(lambda: step(batches[-1]), model.device)
    seconds = {part: statistics.median(times) for part, times in samples.items() if times}
    return Report(curve, seconds, peak, *evaluate(model, batches[0]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.distilgpt2", description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="at least 2")
    parser.add_argument("--batch", type=int, default=8, help="sequences of 128 tokens in a step")
    options = parser.parse_args()
    if options.steps < 2 or options.batch < 1:
        parser.error("--steps must be at least 2, and --batch at least 1")
    name, device = "distilbert/distilgpt2", "cuda" if torch.cuda.is_available() else "cpu"
    text = Path(__file__).with_name("text.txt").read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(text), device=device)
    windows = tokens.unfold(0, 128, 1)
    torch.manual_seed(0)
    batches = list(windows[torch.randint(len(windows), (options.steps, options.batch))])

    reports = []
    for way in WAYS:
        print(f"Training: {way}", flush=True)
        reports.append(train(AutoModelForCausalLM.from_pretrained(name).to(device), way, batches))
    rows = {"": list(WAYS)}
    for step in range(options.steps):
        rows[f"loss at step {step}"] = [f"{r.curve[step]:.5f}" for r in reports]
    rows["token accuracy"] = [f"{r.accuracy:.4f}" for r in reports]
    rows["perplexity"] = [f"{r.perplexity:.3f}" for r in reports]
    for part in reports[0].seconds:
        times = [r.seconds.get(part) for r in reports]
        rows[f"ms in {part}"] = [f"{1000 * t:.1f}" if t else "-" for t in times]
    rows["peak MiB of a step"] = [f"{r.peak_bytes / 2**20:.0f}" for r in reports]
    for title, cells in rows.items():
        print(f"{title:20}" + "".join(f"{cell:>12}" for cell in cells))


if __name__ == "__main__":
    main()
