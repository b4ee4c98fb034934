"""Checks, times and weighs the contenders of one case."""

import dataclasses
import itertools
import math
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .machine import Action, Machine, kernel_seconds, seconds

Inputs = tuple[Tensor, ...]
Loss = Callable[..., Any]
Record = dict[str, Any]  # JSON
_CACHE_BYTES = 128 << 20
_SAMPLE_SECONDS = 0.02
_SLOW_SECONDS = 0.5
_ONE_SAMPLE_SECONDS = 10
_BURST_CALLS = 50


class Step(NamedTuple):
    loss: Tensor
    gradient: Tensor  # of the first input, or of its first rows; in an evaluation, the loss again


@dataclasses.dataclass
class Contender:
    load: Callable[[], Loss]  # imports or compiles the loss function
    passes: int = 3  # over the logits' bytes, for the bandwidth figure
    overwrites: bool = False  # so it gets inputs of its own
    compiles: bool = False  # so its first step is not weighed
    is_floor: bool = False  # bare work to compare with: no loss, and no backward
    timed: bool = True  # otherwise it runs once, for its memory


@dataclasses.dataclass
class Case:
    suite: str
    name: str
    positions: int
    make_inputs: Callable[[], Inputs]  # those that require grad get one
    expected: Callable[[Inputs], Step]
    contenders: dict[str, Contender]
    bound_by_memory: bool = True
    in_lockstep: bool = False  # ranks must make the same calls, so nothing adapts to the clock
    bursts: int = 0  # for steps of microseconds: the contenders take this many turns in a round


class _Timer(NamedTuple):
    action: Action
    calls: int
    every: int  # it takes part in one of this many rounds, or with 0 in none
    samples: list[float]


def label(shape: tuple[int, ...], dtype: torch.dtype, note: str = "") -> str:
    return f"{'×'.join(map(str, shape))} {str(dtype).removeprefix('torch.')} {note}".strip()


def in_float64(function: Loss, inputs: Inputs, whole: tuple[int, ...] = ()) -> Step:
    """A mean over equal groups of rows, so that it fits in memory. Inputs in `whole` are shared."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.detach().double() if tensor.is_floating_point() else tensor

    size = math.gcd(len(inputs[0]), 128)
    groups, shared = len(inputs[0]) // size, {i: widen(inputs[i]) for i in whole}
    total, first = inputs[0].new_zeros((), dtype=torch.float64), None
    for group in range(groups):
        rows = slice(group * size, (group + 1) * size)
        parts = [shared[i] if i in whole else widen(t[rows]) for i, t in enumerate(inputs)]
        wanted = first is None and inputs[0].requires_grad
        loss = function(parts[0].requires_grad_(wanted), *parts[1:]) / groups
        first = torch.autograd.grad(loss, parts[0])[0] if wanted else first
        total += loss.detach()
    return Step(total, total[None] if first is None else first)


def peak_bytes(action: Action, device: torch.device) -> int:
    """The most that torch's allocator holds during the action, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    assert profile.kineto_results is not None
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


def _clone(inputs: Inputs) -> Inputs:
    return tuple(t.detach().clone().requires_grad_(t.requires_grad) for t in inputs)


class _Runner:
    def __init__(self, contender: Contender, copies: list[Inputs]) -> None:
        self.contender, self.function = contender, contender.load()
        copies = [_clone(inputs) for inputs in copies] if contender.overwrites else copies
        self.turns = itertools.cycle([(x, [t for t in x if t.requires_grad]) for x in copies])

    def forward(self) -> object:
        return self.function(*next(self.turns)[0])

    def step(self) -> Step | None:
        inputs, leaves = next(self.turns)
        loss = self.function(*inputs)
        if self.contender.is_floor:
            return None
        return Step(loss, torch.autograd.grad(loss, leaves)[0] if leaves else loss[None])


def _verify(found: Step | None, expected: Step) -> float | None:
    if found is None:
        return None
    loss, gradient = found.loss.detach(), found.gradient[: len(expected.gradient)]
    pairs = zip((loss, gradient), expected, strict=True)
    error = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
    # Loose enough for stock 16-bit results: this catches a contender that computes something else.
    if not error < (0.1 if gradient.element_size() == 2 else 1e-3):
        raise ArithmeticError(f"relative error {error:.2g} against float64")
    return error


def _check_and_weigh(runner: _Runner, expected: Step, machine: Machine) -> tuple[Record, float]:
    """Also returns the seconds that the weighed step took."""
    steps: list[Step | None] = []
    times: list[float] = []

    def step() -> None:
        times.append(seconds(lambda: steps.append(runner.step()), 1, machine.device))

    if runner.contender.compiles or machine.gpu:  # there, any first step may compile
        step()
        # At once, since the next step may write where this one left its gradient.
        error = _verify(steps.pop(), expected)
        peak = peak_bytes(step, machine.device)
    else:
        peak = peak_bytes(step, machine.device)
        error = _verify(steps.pop(), expected)
    result = {"status": "ok", "error": error, "passes": runner.contender.passes, "peak_bytes": peak}
    return result, times[-1]


def _timer(action: Action, case: Case, machine: Machine, weighed: float = 0) -> _Timer:
    """`weighed` is the time that the action has already taken once."""
    if case.in_lockstep:
        return _Timer(action, 1, 1, [])
    if case.bursts:
        return _Timer(action, _BURST_CALLS, 1, [])
    if weighed > _ONE_SAMPLE_SECONDS:
        return _Timer(action, 1, 0, [weighed])
    if (once := weighed or seconds(action, 1, machine.device)) > _SLOW_SECONDS:
        return _Timer(action, 1, 3, [])
    once = min(once, seconds(action, 1, machine.device))
    return _Timer(action, min(int(_SAMPLE_SECONDS / once) + 1, 500), 1, [])


def _take_turns(timers: list[_Timer], bursts: int, device: torch.device) -> None:
    """Adds a sample to each. The median of short bursts leaves out those that were disturbed."""
    times = [[seconds(t.action, t.calls, device) for t in timers] for _ in range(bursts)]
    for timer, own in zip(timers, zip(*times, strict=True), strict=True):
        timer.samples.append(statistics.median(own))


def _fresh_inputs(case: Case, machine: Machine) -> list[Inputs]:
    """Inputs that would stay in cache take turns with copies."""
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = case.make_inputs()
    count = min(256 if machine.gpu else 64, -(-_CACHE_BYTES // inputs[0].nbytes))
    # A rehearsal's inputs stand for those of a GPU, most of which are too large to need copies.
    rotates = case.bound_by_memory and not case.in_lockstep and not machine.rehearsal
    return [inputs, *(_clone(inputs) for _ in range(count - 1 if rotates else 0))]


def trace_case(case: Case, machine: Machine, record: Record) -> None:
    """Adds the kernels' own times to the record of `run_case`."""
    copies = _fresh_inputs(case, machine)
    for name, result in record["results"].items():
        if timed := [what for what in ("step", "forward") if f"{what}_ms" in result]:
            runner = _Runner(case.contenders[name], copies)
            for what in timed:
                action = getattr(runner, what)
                action()  # it may compile
                if busy := kernel_seconds(action, 3, machine.device):
                    result[f"{what}_kernel_ms"] = round(1000 * busy, 5)


def run_case(case: Case, machine: Machine, rounds: int) -> Record:
    inputs, *_ = copies = _fresh_inputs(case, machine)
    expected = case.expected(inputs)
    results: dict[str, Record] = {}
    timers: dict[tuple[str, str], _Timer] = {}
    for name, contender in case.contenders.items():
        try:
            runner = _Runner(contender, copies)
            results[name], weighed = _check_and_weigh(runner, expected, machine)
        except ImportError as cause:
            results[name] = {"status": f"missing: {cause}"}
        except torch.OutOfMemoryError:
            results[name] = {"status": "out of memory"}
        except Exception as cause:  # one broken contender must not end the run
            results[name] = {"status": f"failed: {type(cause).__name__}: {cause}"[:200]}
        else:
            if contender.timed:
                timers[name, "step"] = _timer(runner.step, case, machine, weighed)
            if case.bound_by_memory and contender.passes == 3 and not contender.is_floor:
                timers[name, "forward"] = _timer(runner.forward, case, machine)

    for turn in range(rounds):
        due = [timer for timer in timers.values() if timer.every and turn % timer.every == 0]
        _take_turns(due, case.bursts or 1, machine.device)
    for (name, what), timer in timers.items():
        results[name][f"{what}_ms"] = [round(1000 * sample, 5) for sample in timer.samples]
    floors = [name for name, contender in case.contenders.items() if contender.is_floor]
    return {
        "suite": case.suite,
        "name": case.name,
        "positions": case.positions,
        "logits_bytes": inputs[0].nbytes if case.bound_by_memory else 0,
        # A second operand of the logits' shape is read in forward and again in backward.
        "other_bytes": sum(t.nbytes for t in inputs[1:] if t.shape == inputs[0].shape),
        "floor": floors[0] if floors else None,
        "results": results,
    }
