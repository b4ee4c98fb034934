"""Prints the versions, and each backend or why it is missing."""

import argparse
import contextlib
import importlib.metadata
import platform

import torch

from .. import __version__, use_backend
from .._kernels import native
from .backends import Backend, gpus, known_name, select
from .check.cases import Case
from .check.compare import mismatch
from .check.inputs import Layout
from .check.losses import PLAIN


def report(backend: Backend) -> bool:
    """Returns False if the backend runs and is wrong."""
    name, device = backend
    if cause := backend.why_missing():
        print(f"{name:7} missing on {device}: {cause}")
        return True
    with use_backend(name):
        error = mismatch(Case(PLAIN, Layout("odd rows", (16, 1003)), "float32"), device)
    verdict = f"WRONG on {backend.place()}: {error}" if error else f"ok on {backend.place()}"
    print(f"{name:7} {verdict}")
    if loaded := backend.launch_tables():
        advice = loaded.refusal or "`fused-ce tune` measures one for this GPU."
        table = f"tuned, from {loaded.source}" if loaded.source else f"built in. {advice}"
        print(f"{'':7} launch table: {table}")
    return error is None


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
