"""Checks, times and weighs the contenders of one case."""

import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]
_CACHE_BYTES = 128 << 20
_SAMPLE_SECONDS = 0.02


@dataclasses.dataclass
class Contender:
    load: Callable[[], Callable[..., Any]]  # imports or compiles the loss function
    passes: int = 3  # over the logits' bytes, for the bandwidth figure
    overwrites: bool = False  # so it gets inputs of its own
    is_floor: bool = False  # bare work to compare with: no loss, and no backward


@dataclasses.dataclass
class Case:
    suite: str
    name: str
    positions: int
    make_inputs: Callable[[], Inputs]  # those that require grad get one
    expected: Callable[[Inputs], tuple[Tensor, Tensor]]  # float64 loss, and first gradient rows
    contenders: dict[str, Contender]
    bound_by_memory: bool = True
    in_lockstep: bool = False  # ranks must make the same calls, so nothing adapts to the clock


def seconds(
    action: Callable[[], Any], calls: int, device: torch.device, head_start: bool = True
) -> float:
    """Per call. With a head start for the host, a GPU's time leaves out Python's."""
    if device.type == "cpu":
        start = time.perf_counter()
        for _ in range(calls):
            action()
        return (time.perf_counter() - start) / calls
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000 * calls * head_start)
    begin.record()
    for _ in range(calls):
        action()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1000 / calls


def peak_bytes(action: Callable[[], Any], device: torch.device) -> int:
    """The most that torch's allocator holds during the action, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    assert profile.kineto_results is not None
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, between two warm buffers too large to cache."""
    source = torch.ones((1 if device.type == "cpu" else 4) << 26, device=device)
    sink = source.clone()
    times = [seconds(lambda: sink.copy_(source), 2, device) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(times)


def _clone(inputs: Inputs) -> Inputs:
    return tuple(t.detach().clone().requires_grad_(t.requires_grad) for t in inputs)


class _Runner:
    def __init__(self, contender: Contender, copies: list[Inputs]) -> None:
        self.contender, self.function = contender, contender.load()
        copies = [_clone(inputs) for inputs in copies] if contender.overwrites else copies
        self.turns = itertools.cycle([(x, [t for t in x if t.requires_grad]) for x in copies])

    def forward(self) -> Any:
        return self.function(*next(self.turns)[0])

    def step(self) -> Any:
        inputs, learners = next(self.turns)
        loss = self.function(*inputs)
        return None if self.contender.is_floor else (loss, torch.autograd.grad(loss, learners)[0])


def _verify(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> float:
    loss, gradient = found[0].detach(), found[1][: len(expected[1])]
    pairs = zip((loss, gradient), expected, strict=True)
    error = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
    # Loose enough for stock 16-bit results: this catches a contender that computes something else.
    if not error < (1e-3 if gradient.dtype == torch.float32 else 0.1):
        raise ArithmeticError(f"relative error {error:.2g} against float64")
    return error


def run_case(case: Case, device: torch.device, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = case.make_inputs()
    expected = case.expected(inputs)
    # Inputs that would stay in cache take turns with copies.
    most = 64 if device.type == "cpu" else 256
    count = min(most, -(-_CACHE_BYTES // inputs[0].nbytes)) if case.bound_by_memory else 1
    copies = [inputs, *(_clone(inputs) for _ in range(0 if case.in_lockstep else count - 1))]
    results: dict[str, dict[str, Any]] = {}
    timed = []
    for name, contender in case.contenders.items():
        try:
            runner = _Runner(contender, copies)
            error = None if contender.is_floor else _verify(runner.step(), expected)
            peak = peak_bytes(runner.step, device)
        except ImportError as cause:
            results[name] = {"status": f"missing: {cause}"}
        except Exception as cause:  # one broken contender must not end the run
            results[name] = {"status": f"failed: {type(cause).__name__}: {cause}"[:200]}
        else:
            results[name] = {"status": "ok", "error": error, "passes": contender.passes}
            results[name]["peak_bytes"] = peak
            actions = {"step_ms": runner.step}
            if case.bound_by_memory and contender.passes == 3 and not contender.is_floor:
                actions["forward_ms"] = runner.forward
            if device.type == "cuda":
                actions["wall_ms"] = runner.step
            for key, action in actions.items():
                calls = 1
                if case.bound_by_memory and not case.in_lockstep:
                    once = min(seconds(action, 1, device) for _ in range(2))
                    calls = min(
                        int(_SAMPLE_SECONDS / once) + 1, 500 if device.type == "cpu" else 10
                    )
                timed.append((results[name].setdefault(key, []), action, calls, key != "wall_ms"))
    for _ in range(rounds if case.bound_by_memory else (rounds + 2) // 3):
        for samples, action, calls, head_start in timed:
            samples.append(round(1000 * seconds(action, calls, device, head_start), 5))
    # A second operand of the logits' shape is read in forward and again in backward.
    others = sum(t.nbytes for t in inputs[1:] if t.shape == inputs[0].shape)
    sizes = {"logits_bytes": inputs[0].nbytes if case.bound_by_memory else 0, "other_bytes": others}
    return {
        "suite": case.suite,
        "name": case.name,
        "positions": case.positions,
        **sizes,
        "results": results,
    }
