"""Prints the versions, and each backend or why it is missing."""

import argparse
import contextlib
import importlib.metadata
import platform

import torch
import torch.nn.functional as F

from .. import __version__, cross_entropy, use_backend
from .._kernels import native
from .backends import Backend, gpus, known_name, select


def parity_error(backend: str, device: torch.device) -> float:
    """The larger relative error of the loss and the gradient, against torch in float64."""
    generator = torch.Generator().manual_seed(0)
    exact = (3 * torch.randn(16, 1003, generator=generator)).double().requires_grad_()
    target = torch.randint(1003, (16,), generator=generator)
    logits = exact.detach().to(device, torch.float32).requires_grad_()
    with use_backend(backend):
        loss = cross_entropy(logits, target.to(device), label_smoothing=0.1)
    expected = F.cross_entropy(exact, target, label_smoothing=0.1)
    found = (loss, *torch.autograd.grad(loss, logits))
    pairs = zip(found, (expected, *torch.autograd.grad(expected, exact)), strict=True)
    return torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()


def report(backend: Backend) -> bool:
    """Returns False if the backend runs and is wrong."""
    name, device = backend
    if cause := backend.why_missing():
        print(f"{name:7} missing on {device}: {cause}")
        return True
    error = parity_error(name, device)
    verdict = "ok" if error < 1e-5 else "WRONG"
    print(f"{name:7} {verdict} on {backend.place()} (relative error {error:.0e} against float64)")
    if loaded := backend.launch_tables():
        advice = loaded.refusal or "`fused-ce tune` measures one for this GPU."
        table = f"tuned, from {loaded.source}" if loaded.source else f"built in. {advice}"
        print(f"{'':7} launch table: {table}")
    return error < 1e-5


def report_without_gpu() -> None:
    if not (torch.version.cuda or torch.version.hip):
        print("cuda    not needed by a CPU-only torch.\ntriton  not needed by a CPU-only torch.")
        return
    library = native.load("cuda") or "it is built and loads."
    print(f"cuda    not checked, as torch sees no GPU. The library: {library}")
    print("triton  not checked, as torch sees no GPU.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", nargs="+", type=known_name, help="default: all")


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    triton = "not installed"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        triton = importlib.metadata.version("triton")
    print(
        f"fused_ce {__version__}, torch {torch.__version__}, Triton {triton}, "
        f"Python {platform.python_version()}"
    )
    passed = [report(backend) for backend in select(options.backend, gpus())]
    if not options.backend and not gpus():
        report_without_gpu()
    return 0 if all(passed) else 1
