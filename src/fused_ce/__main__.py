"""`python -m fused_ce`: versions, each backend or why it is missing, and a short parity check."""

import contextlib
import importlib.metadata
import platform
import sys

import torch
import torch.nn.functional as F

from . import __version__, cross_entropy, use_backend
from ._kernels import native
from ._kernels.choice import why_missing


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


def report(backend: str, device: torch.device) -> bool:
    """Prints one line, and returns False if the backend runs and is wrong."""
    if backend != "torch" and (cause := why_missing(backend, device)):
        print(f"{backend:7} missing on {device}: {cause}")
        return True
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if backend == "cpu":
        where += f" with {native.instruction_set()} and {torch.get_num_threads()} threads"
    error = parity_error(backend, device)
    verdict = "ok" if error < 1e-5 else "WRONG"
    print(f"{backend:7} {verdict} on {where} (relative error {error:.0e} against float64)")
    return error < 1e-5


def main() -> int:
    triton = "not installed"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        triton = importlib.metadata.version("triton")
    print(
        f"fused_ce {__version__}, torch {torch.__version__}, Triton {triton}, "
        f"Python {platform.python_version()}"
    )
    cpu = torch.device("cpu")
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    passed = [report("cpu", cpu)]
    passed += [report(backend, gpu) for gpu in gpus for backend in ("cuda", "triton")]
    if not gpus:
        library = native.load("cuda") or "it is built and loads."
        print(f"cuda    not checked, as torch sees no GPU. The library: {library}")
        print("triton  not checked, as torch sees no GPU.")
    passed.append(report("torch", cpu))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
