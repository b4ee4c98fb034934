"""Runs every kernel on this machine's devices, against float64."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from ... import use_backend
from ..._bench.machine import is_out_of_memory
from ..._kernels.backends import BACKENDS
from ..backends import Backend, as_if_large, gpus, known_name, select
from .cases import Case, plan
from .compare import mismatch

# A kernel that faults takes the GPU's context with it, and every later case would fail too.
_MOST_FAILURES = 10


class Verdict(NamedTuple):
    passed: bool
    text: str


@contextlib.contextmanager
def _one_rank(device: torch.device) -> Iterator[None]:
    transport = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(transport, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _failures(backend: Backend, cases: list[Case]) -> Iterator[str]:
    tenth = -(-len(cases) // 10)
    for sharded, group in itertools.groupby(
        enumerate(cases, 1), lambda c: c[1].loss.has("sharded")
    ):
        with _one_rank(backend.device) if sharded else contextlib.nullcontext():
            for number, case in group:
                if (number - 1) % tenth == 0:
                    print(f"  [{number}/{len(cases)}] {case.name}", flush=True)
                if cause := mismatch(case, backend.device):
                    yield f"{case.name}: {cause}"


def _advice(backend: Backend) -> str:
    if not BACKENDS[backend.name].has_kernels:
        return "That backend is the last resort, so use torch's own loss here."
    advice = "To avoid that backend, set FUSED_CE_BACKEND=torch."
    if backend.name == "cuda":
        advice += ' If triton passes, `with fused_ce.use_backend("triton")` is faster.'
    if (loaded := backend.launch_tables()) and loaded.source:
        advice += f" First try without the tuned launch table: delete {loaded.source}."
    return advice


def _cases(backend: Backend, options: argparse.Namespace) -> list[Case]:
    # Triton compiles each combination when it first meets it, and torch has no kernels of ours.
    sparing = backend.name in ("triton", "torch") and not (options.full or options.match)
    cases = plan(backend, options.quick or sparing, options.few_rows)
    wanted = [case for case in cases if options.match in case.name]
    return [case for case in wanted if not (options.skip and options.skip in case.name)]


def _check(
    backend: Backend, options: argparse.Namespace, parser: argparse.ArgumentParser
) -> Verdict:
    wrong = False
    try:
        if cause := backend.why_missing():
            return Verdict(not options.backend, f"missing on {backend.device}: {cause}")
        if not (cases := _cases(backend, options)):
            parser.error(f"no case of the {backend.name} backend matches")
        print(f"{backend.name} on {backend.place()}", flush=True)
        with use_backend(backend.name), as_if_large():
            for failure in itertools.islice(_failures(backend, cases), _MOST_FAILURES):
                print(f"  FAILED {failure}", flush=True)
                wrong = True
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if not wrong:
            cure = "Free some, or pass --few-rows."
            return Verdict(False, f"not checked: out of memory on {backend.device}. {cure}")
    if wrong:
        return Verdict(False, f"WRONG. {_advice(backend)}")
    return Verdict(True, f"ok in {len(cases)} cases on {backend.device}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", nargs="+", type=known_name, help="default: all that run here")
    parser.add_argument("--match", default="", help="only cases whose name holds this")
    parser.add_argument("--skip", help="no case whose name holds this")
    few = "smaller batches, for a sanitizer or a GPU with little free memory"
    parser.add_argument("--few-rows", action="store_true", help=few)
    amount = parser.add_mutually_exclusive_group()
    quick = "each loss, layout, dtype and launch at least once; the default for triton and torch"
    amount.add_argument("--quick", action="store_true", help=quick)
    amount.add_argument("--full", action="store_true", help="every combination, on every backend")


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    one_of_each_model: dict[str, torch.device] = {}
    for gpu in gpus():
        one_of_each_model.setdefault(torch.cuda.get_device_name(gpu), gpu)
    backends = select(options.backend, list(one_of_each_model.values()))
    verdicts = [_check(backend, options, parser) for backend in backends]
    print()
    for backend, verdict in zip(backends, verdicts, strict=True):
        print(f"{backend.name:7} {verdict.text}")
    return 0 if all(verdict.passed for verdict in verdicts) else 1
