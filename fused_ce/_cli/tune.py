"""Measures the CUDA kernels' launch shapes on this GPU, and saves the best for later runs."""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import cross_entropy, use_backend
from .._bench.command import positive
from .._bench.machine import Action, default_device, is_out_of_memory, seconds
from .._kernels import tuning
from .._kernels.tuning import Row, Table
from .backends import Backend, as_if_large, known_name
from .check.cases import Case, launch_layout, row_sizes
from .check.compare import mismatch
from .check.losses import EACH_KERNEL

LOGITS_BYTES = 1 << 29  # far more than any cache
# None, then the most that lets 28, 7, 4, 3, 2 and 1 blocks share a Hopper multiprocessor.
SHARED_KIB = (0, 5, 28, 54, 72, 110, 224)
_SAMPLE_SECONDS = 0.003
_WORTHWHILE = 1.02  # a smaller gain over the built-in launch may be noise


class Pass(NamedTuple):
    name: str
    columns: tuple[str, ...]
    crossings: int  # of the logits' bytes


FORWARD = Pass("forward", ("forward_threads",), 1)
BACKWARD = Pass("backward", ("backward_threads",), 2)
TWO_PASS = Pass("two-pass", ("two_pass_threads", "two_pass_shared_kib"), 2)


class Trial(NamedTuple):
    row: Row
    seconds: float


class NoRightLaunch(Exception):
    pass


def _choices(column: str, row_bytes: int) -> list[int]:
    """For threads, from one 16-byte vector each to 256 of them."""
    if column.endswith("_threads"):
        return [2**n for n in range(11) if row_bytes / 4096 <= 2**n <= row_bytes / 16]
    return list({"two_pass_shared_kib": SHARED_KIB}[column])


class RowTuner:
    """Finds the launches for rows of one size and dtype."""

    def __init__(self, backend: Backend, dtype: str, row_bytes: int, shrink: int) -> None:
        self.backend, self.dtype, self.row_bytes = backend, dtype, row_bytes
        element, device = tuning.DTYPES[dtype], backend.device
        shape = (max(2, LOGITS_BYTES // shrink // row_bytes), row_bytes // element.itemsize)
        self.x = torch.empty(shape, dtype=element, device=device).normal_(0, 3).requires_grad_()
        self.target = torch.randint(shape[1], shape[:1], device=device)

    def _action(self, pass_: Pass) -> Action:
        def loss(guess: torch.Tensor | None = None) -> torch.Tensor:
            return cross_entropy(
                self.x, self.target, reduction="sum", out_dtype=torch.float32, expected_grad=guess
            )

        one = torch.ones((), device=self.backend.device)
        if pass_ is BACKWARD:
            saved = loss()
            return lambda: torch.autograd.grad(saved, self.x, one, retain_graph=True)
        return loss if pass_ is FORWARD else lambda: loss(one)

    def _force(self, row: Row) -> None:
        table = [row | {"max_row_bytes": tuning.ANY_BYTES}]
        tuning.set_table(*self.backend, self.dtype, table)

    def _trials(self, pass_: Pass, start: Row) -> Iterator[Trial]:
        """The first is of the launch that `start` already has."""
        self._force(start)
        action, device = self._action(pass_), self.backend.device
        calls = int(_SAMPLE_SECONDS / min(seconds(action, 1, device) for _ in range(2))) + 1
        choices = itertools.product(*(_choices(column, self.row_bytes) for column in pass_.columns))
        others = (start | dict(zip(pass_.columns, values, strict=True)) for values in choices)
        for row in (start, *(other for other in others if other != start)):
            self._force(row)
            try:
                yield Trial(
                    row, statistics.median(seconds(action, calls, device) for _ in range(5))
                )
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                print(f"  dropped {_describe(pass_, row)}: {error}")

    def _fault(self, pass_: Pass, row: Row) -> str | None:
        """The launch will serve every kernel, not only the one that was timed."""
        self._force(row)
        layout = launch_layout(self.row_bytes, self.dtype, self.backend.device)
        for loss in EACH_KERNEL:
            if loss.has("two-pass") == (pass_ is TWO_PASS):
                case = Case(loss, layout, self.dtype)
                if cause := mismatch(case, self.backend.device, backward=pass_ is not FORWARD):
                    return f"{case.name}: {cause}"
        return None

    def improve(self, pass_: Pass, start: Row) -> Row:
        """Changes the pass's columns to the fastest that give right results."""
        trials = list(self._trials(pass_, start))
        ranked = sorted(trials, key=lambda t: t.seconds / (_WORTHWHILE if t.row == start else 1))
        for trial in ranked:
            if fault := self._fault(pass_, trial.row):
                print(f"  dropped {_describe(pass_, trial.row)}, which is WRONG in {fault}")
            else:
                self._report(pass_, trial, ranked, start)
                return trial.row
        raise NoRightLaunch(
            f"no {pass_.name} launch is right for {self.row_bytes}-byte {self.dtype} rows"
        )

    def _report(self, pass_: Pass, best: Trial, ranked: list[Trial], start: Row) -> None:
        shown = {"chosen": [best], "built in": [t for t in ranked if t.row == start]}
        if pass_ is TWO_PASS:
            shown["from L2 alone"] = [t for t in ranked if not t.row["two_pass_shared_kib"]]
        moved = pass_.crossings * self.x.nbytes / 1e9
        rates = [f"{name} {moved / t[0].seconds:.0f}" for name, t in shown.items() if t]
        print(f"  {_describe(pass_, best.row):56} GB/s: {', '.join(rates)}", flush=True)


def _describe(pass_: Pass, row: Row) -> str:
    return ", ".join(f"{column} {row[column]}" for column in pass_.columns)


def measure(backend: Backend, dtype: str, options: argparse.Namespace) -> Table:
    """Starts from the built-in table, and leaves that in force."""
    table = tuning.default_table(backend.name)
    try:
        for index, size in enumerate(row_sizes(table)):
            if size > options.max_row_bytes:
                break
            print(f"[{index + 1}/{len(table)}] {dtype} rows of {size} bytes", flush=True)
            tuner = RowTuner(backend, dtype, size, options.shrink)
            with use_backend(backend.name), as_if_large():
                for pass_ in (FORWARD, BACKWARD, TWO_PASS):
                    table[index] = tuner.improve(pass_, table[index])
    finally:
        tuning.set_table(*backend, dtype, [])
    return table


def add_measuring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", type=known_name, default="cuda", help=argparse.SUPPRESS)
    longer = "longer rows keep their built-in launch"
    add("--max-row-bytes", type=positive, default=tuning.ANY_BYTES, help=longer)
    add("--shrink", type=positive, default=1, help="divide the 512 MiB of logits by this")


def tunable_backend(options: argparse.Namespace, parser: argparse.ArgumentParser) -> Backend:
    backend = Backend(options.backend, default_device())
    if backend.name == "cuda" and backend.device.type != "cuda":
        parser.error("torch sees no GPU, and only the CUDA kernels are tuned")
    if cause := backend.why_missing():
        parser.error(f"the {backend.name} backend is missing: {cause}")
    if not backend.launch_tables():
        parser.error(f"the {backend.name} backend has no launch table")
    return backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    every = list(tuning.DTYPES)
    parser.add_argument(
        "--dtype", nargs="+", choices=every, default=every, help="the others keep their tables"
    )
    add_measuring_arguments(parser)


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    backend = tunable_backend(options, parser)
    tables, file = dict(tuning.load(*backend).tables), tuning.path(backend.device)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)  # before the minutes of work
        for dtype in options.dtype:
            tables[dtype] = measure(backend, dtype, options)
        tuning.save(backend.device, tables)
    except NoRightLaunch as error:
        parser.exit(1, f"Nothing was saved: {error}. Run `fused-ce check`.\n")
    except torch.OutOfMemoryError:
        parser.exit(1, "Nothing was saved: out of memory. Free some, or pass --shrink.\n")
    except OSError as error:
        parser.exit(1, f"Nothing was saved: {error}. XDG_CACHE_HOME can name another folder.\n")
    print(f"Saved {file}, which later runs on this model of GPU will load.")
    return 0
