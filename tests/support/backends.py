"""The ways to run the kernels, and proof that one of them ran."""

import collections
import contextlib
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

import fused_ce
from fused_ce import _device
from fused_ce._kernels import native, self_check
from fused_ce._kernels.backends import BACKENDS
from fused_ce._kernels.choice import why_missing
from fused_ce._logits import route

from . import cuda_host, triton_interpreter

GPU = ["cuda", "triton-gpu"]
REAL = ["cpu-baseline", "cpu-avx2", "cpu-avx512", *GPU]
# With one multiprocessor no row is split over blocks; with many, the few rows of a test are.
KERNELS = [*REAL, "cuda_host-narrow", "cuda_host-wide-reversed", "triton-interpreted"]
EVERY = [*KERNELS, "torch", "torch-whole"]


@contextlib.contextmanager
def rerouted(*patches):
    """Plans are remembered, so a test that changes what they follow from must forget them."""
    with contextlib.ExitStack() as stack:
        stack.callback(route.forget_plans)
        for patch in patches:
            stack.enter_context(patch)
        route.forget_plans()
        yield


def always_in_blocks():
    """The torch backend takes some small logits whole, and most tests' logits are small."""
    policies = {name: each._replace(few_elements=0) for name, each in _device.POLICIES.items()}
    return mock.patch.dict(_device.POLICIES, policies)


def two_pass_at_any_size():
    kernels = {k: x._replace(least_two_pass_bytes=0) for k, x in BACKENDS.items() if x.has_kernels}
    return mock.patch.dict(BACKENDS, kernels)


def without_kernels():
    """As where no library was built, the only case in which float32 logits are taken whole."""
    return mock.patch.object(route, "_lacks_kernels", lambda device: True)


def params(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPU)) for name in names]


def off_the_gpu(fixture, names):
    """Narrows a backend fixture, for tests that only make sense on the host."""
    return pytest.mark.parametrize(fixture, [n for n in names if n not in GPU], indirect=True)


def skip_unless_present(variant):
    """Only for what the machine lacks. A library that should have been built fails the test."""
    if variant in GPU and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if variant == "cuda" and torch.version.hip:
        pytest.skip("the cuda backend is not for ROCm")
    if variant.startswith("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if variant == "triton-interpreted" and torch.cuda.is_available():
        pytest.skip("this process compiles Triton kernels for the GPU")


def skip_unless_cuda_can_be_built():
    can = torch.version.cuda and CUDA_HOME and Path(CUDA_HOME, "bin/nvcc").exists()
    if not can and os.environ.get("FUSED_CE_REQUIRE_CUDA") != "1":
        pytest.skip("needs nvcc and a CUDA build of torch")


@dataclass
class Backend:
    name: str
    device: str
    calls: collections.Counter = field(default_factory=collections.Counter)

    def counting(self):
        """Patches that make its operators count their calls."""

        def counted(name, operator):
            def call(*arguments):
                self.calls[name] += 1
                return operator(*arguments)

            return call

        for name, operator in BACKENDS[self.name].operators._asdict().items():
            yield mock.patch.object(operator, "default", counted(name, operator.default))


@contextlib.contextmanager
def forced(variant):
    """For tests of the kernels, so two-pass mode and the torch backend's blocks run at any size."""
    skip_unless_present(variant)
    name, *details = variant.split("-")
    backend = Backend(name, "cuda" if variant in GPU else "cpu")
    with contextlib.ExitStack() as stack:
        if name == "cpu":
            assert native.load("cpu") is None
            stack.callback(native.instruction_set, native.instruction_set())
            if details and native.instruction_set(details[0]) != details[0]:
                pytest.skip(f"this CPU has no {details[0]}")
        if name == "cuda_host":
            cuda_host.load()
            torch.ops.fused_ce.cuda_host_configure(
                132 if "wide" in details else 1, "reversed" in details
            )
        if variant == "triton-interpreted":
            stack.enter_context(triton_interpreter.adjusted())
            # Interpreted, its check takes half a minute. `make test-slow` runs it.
            stack.enter_context(mock.patch.object(self_check, "CASES", ()))
        # Before the calls are counted, since it checks itself.
        assert why_missing(name, torch.empty(0, device=backend.device).device) is None
        routing = without_kernels() if variant == "torch-whole" else always_in_blocks()
        stack.enter_context(rerouted(routing, two_pass_at_any_size(), *backend.counting()))
        stack.enter_context(fused_ce.use_backend(name))
        yield backend
    assert name == "torch" or backend.calls.total(), f"no {name} kernel ran"


@contextlib.contextmanager
def operators_run():
    """Collects the names of our operators as the dispatcher runs them, compiled or not."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    for event in profile.function_events:
        if match := re.fullmatch(r"fused_ce(?:_(\w+))?::(\w+?)(?:_into)?", event.name):
            names.append("_".join(filter(None, match.groups())))
