"""What Triton makes of its kernels, held to the tests of the CUDA kernels. No GPU is needed."""

import functools
import json
import re
import sys

import pytest
import torch

pytest.importorskip("triton")

from ..support import sass
from ..support.commands import succeed
from ..support.triton_aot import CALLS, Kernel

pytestmark = pytest.mark.xdist_group("triton_code")

# Calls with long rows, by the operands that they read.
PLAIN = ("aligned", "odd", "misaligned", "padded", "float32")
ALONE = (*PLAIN, "smoothing", "soft cap", "token")
PAIRED = ("probabilities", "forward KL", "reverse KL", "Jensen-Shannon")
BUDGETED = (*PLAIN, "smoothing", "token", "probabilities", "forward KL", "reverse KL", "planes")
FOR_AMD = ("odd", "padded", "token", "Jensen-Shannon", "odd planes", "sliced", "extras")


@functools.cache
def compiled(target):
    names = CALLS if target == "sm_90" else FOR_AMD
    printed = succeed(sys.executable, "-m", "tests.support.triton_aot", "--json", target, *names)
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    return {name: [Kernel(*each) for each in kernels] for name, kernels in found.items()}


def row_kernels(name, target="sm_90"):
    found = [k for k in compiled(target)[name] if k.name in ("statistics", "gradient", "two_pass")]
    assert found
    return found


@pytest.mark.parametrize("name", [*ALONE, *PAIRED, "planes"])
def test_row_loops_move_16_bytes_at_a_time(name):
    for kernel in row_kernels(name):
        bodies = kernel.loops()
        assert len(bodies) == (2 if kernel.name == "two_pass" else 1)
        for body in bodies:
            assert sass.count(body, "LDG") == sass.count(body, r"LDG.*\.128")
            assert sass.loads_in_flight(body) >= 2 or name not in PLAIN
        stores = sass.count(bodies[-1], r"STG.*\.128")
        assert sass.count(bodies[-1], "STG") == stores
        assert bool(stores) == (kernel.name != "statistics")


@pytest.mark.parametrize("name", [*ALONE, *PAIRED, "planes", "odd planes", "tiny planes"])
def test_threads_do_not_meet_inside_a_loop(name):
    for kernel in row_kernels(name):
        assert not any(sass.count(body, "BAR|SHFL") for body in kernel.loops()), kernel.name


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_nothing_spills(target):
    for name, kernels in compiled(target).items():
        assert kernels, name
        assert not [kernel.name for kernel in kernels if kernel.spilled], name


@pytest.mark.parametrize("name", [*ALONE, *PAIRED])
def test_several_programs_have_registers_enough_to_share_a_multiprocessor(name):
    assert max(k.registers for k in row_kernels(name)) <= (64 if name in PLAIN else 128)


@pytest.mark.parametrize("name", BUDGETED)
def test_the_instruction_budget(name):
    """An H100 issues about 20 instructions in the time that it moves one bfloat16 element."""
    for kernel in row_kernels(name):
        moved = 1 + (name in PAIRED) + (kernel.name != "statistics")
        assert 4 < kernel.instructions_per_element() <= 20 * moved, kernel.name


def test_a_soft_cap_adds_at_most_13_instructions_to_each_pass():
    """That leaves its forward at the budget's edge, and its two-pass mode over it."""
    for capped, plain in zip(row_kernels("soft cap"), row_kernels("odd"), strict=True):
        added = capped.instructions_per_element() - plain.instructions_per_element()
        assert 0 < added <= 13 * len(capped.loops()), capped.name


def test_the_assertions_are_compiled_in():
    """So the self-check meets them too: on ROCm without PCIe atomics, only those kernels fail."""
    assert all(kernel.asserts for kernel in row_kernels("odd") if kernel.name != "gradient")


@pytest.mark.parametrize("name", ["odd", "padded", "token", "Jensen-Shannon"])
def test_amd_gets_wide_accesses_too(name):
    for kernel in row_kernels(name, "gfx942"):
        assert re.search("_load_dwordx4", kernel.code)
        assert kernel.name == "statistics" or re.search("_store_dwordx4", kernel.code)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests use the real driver")
def test_tritons_own_launcher_takes_every_kernels_arguments():
    expected = {name: len(kernels) for name, kernels in compiled("sm_90").items()}
    printed = succeed(sys.executable, "-m", "tests.support.triton_launcher", *expected).splitlines()
    assert all(f"{name}: {count}" in printed for name, count in expected.items()), printed
