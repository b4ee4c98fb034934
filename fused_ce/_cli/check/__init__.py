"""Runs every kernel on this machine's devices, against float64."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ... import use_backend
from ..backends import Backend, gpus, known_name, select
from .cases import Case, plan
from .compare import mismatch

# A kernel that faults takes the GPU's context with it, and every later case would fail too.
_MOST_FAILURES = 10


@contextlib.contextmanager
def _one_rank(device: torch.device) -> Iterator[None]:
    transport = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(transport, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _failures(backend: Backend, cases: list[Case]) -> Iterator[str]:
    """Prints its progress, with a line for each loss."""
    done = 0
    for loss, group in itertools.groupby(cases, lambda case: case.loss):
        print(f"  [{done}/{len(cases)}] {loss.name}", flush=True)
        with _one_rank(backend.device) if loss.sharded else contextlib.nullcontext():
            for case in group:
                done += 1
                if cause := mismatch(case, backend.device):
                    yield f"{case.name}: {cause}"


def _advice(backend: Backend) -> str:
    if backend.name == "torch":
        return "That backend is the last resort, so use torch's own loss here."
    advice = "To avoid that backend, set FUSED_CE_BACKEND=torch."
    if backend.name == "cuda":
        advice += ' If triton passes, `with fused_ce.use_backend("triton")` is faster.'
    if (loaded := backend.launch_tables()) and loaded.source:
        advice += f" First try without the tuned launch table: delete {loaded.source}."
    return advice


def _check(backend: Backend, cases: list[Case]) -> bool:
    print(f"{backend.name} on {backend.place()}", flush=True)
    failed = False
    with use_backend(backend.name):
        for failure in itertools.islice(_failures(backend, cases), _MOST_FAILURES):
            print(f"  FAILED {failure}", flush=True)
            failed = True
    verdict = f"WRONG. {_advice(backend)}" if failed else f"ok in {len(cases)} cases"
    print(f"{backend.name:7} {verdict}", flush=True)
    return not failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", nargs="+", type=known_name, help="default: all that run here")
    parser.add_argument("--match", default="", help="only cases whose name holds this")
    parser.add_argument("--skip", help="no case whose name holds this")
    amount = parser.add_mutually_exclusive_group()
    quick = "each loss, layout, dtype and launch at least once; the default for triton and torch"
    amount.add_argument("--quick", action="store_true", help=quick)
    amount.add_argument("--full", action="store_true", help="every combination, on every backend")


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    one_of_each_model: dict[str, torch.device] = {}
    for gpu in gpus():
        one_of_each_model.setdefault(torch.cuda.get_device_name(gpu), gpu)
    passed = True
    for backend in select(options.backend, list(one_of_each_model.values())):
        if cause := backend.why_missing():
            print(f"{backend.name:7} missing on {backend.device}: {cause}")
            passed &= not options.backend
            continue
        # Triton compiles each combination when it first meets it, and torch has no kernels of ours.
        sparing = backend.name in ("triton", "torch") and not (options.full or options.match)
        cases = [
            case for case in plan(backend, options.quick or sparing) if options.match in case.name
        ]
        cases = [case for case in cases if not (options.skip and options.skip in case.name)]
        if not cases:
            parser.error(f"no case of the {backend.name} backend matches")
        passed &= _check(backend, cases)
    return 0 if passed else 1
