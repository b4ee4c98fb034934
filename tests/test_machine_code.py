"""What the compilers make of the GPU kernels. None of this needs a GPU."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from . import sass
from .backends import skip_unless_cuda_can_be_built

pytestmark = pytest.mark.xdist_group("machine_code")


@pytest.fixture(params=["sm_80", "sm_90"])
def architecture(request):
    skip_unless_cuda_can_be_built()
    narrowed = torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST")
    if narrowed and request.param not in sass.architectures():
        pytest.skip("the library was built for other GPUs")
    return request.param


def test_row_loops_move_16_bytes_at_a_time(architecture):
    kernels = sass.row_kernels(architecture)
    assert len(kernels) == 3 * (4 + 4 + 2)
    for (kind, dtype, pass_), code in kernels.items():
        bodies = sass.vector_loops(code)
        assert len(bodies) == (2 if pass_ == "two-pass" else 1), (kind, dtype, pass_)
        for body in bodies:
            # Only a second operand that is narrower than the logits may need narrower loads.
            if dtype != "float32" or kind in ("plain", "token"):
                assert sass.count(body, "LDG") == sass.count(body, r"LDG.*\.128") >= 4
            assert not sass.count(body, "BAR|SHFL")
        stores = 0 if pass_ == "forward" else 4
        assert sass.count(bodies[-1], "STG") == sass.count(bodies[-1], r"STG.*\.128") == stores


def test_nothing_spills_and_static_shared_memory_fits_its_allowance(architecture):
    usage = sass.dump("-res-usage", "-arch", architecture, sass.LIBRARY)
    figures = re.findall(r"STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", usage)
    assert len(figures) >= len(sass.kernels(architecture)) > 60
    shape = (sass.LIBRARY.parents[2] / "csrc/cuda/shape.h").read_text()
    allowance = int(re.search(r"kStaticShared = (\d+)", shape)[1])
    for stack, shared, local in figures:
        assert stack == local == "0"
        assert int(shared) <= allowance


@pytest.mark.parametrize("kind", sass.KINDS)
@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_the_instruction_budget(architecture, kind, pass_):
    """An H100 issues about 20 instructions in the time that it moves one bfloat16 element."""
    moved = 1 + (kind == "divergence") + (pass_ == "backward")
    usual, most = sass.instructions_per_element(architecture, kind, pass_)
    assert 4 < (most if kind == "plain" else usual) <= 20 * moved


@pytest.mark.parametrize(
    ("target", "load", "store", "spill"),
    [
        ("sm_90", r"LDG\S*\.128", r"STG\S*\.128", r"\bSTL\b"),
        ("gfx942", r"_load_dwordx4", r"_store_dwordx4", r"spill_count:\s+[1-9]"),
    ],
    ids=["sm_90", "gfx942"],
)
def test_triton_compiles_with_wide_accesses(target, load, store, spill):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_aot", target]
    compiled = json.loads(subprocess.check_output(command, env=environment))
    assert all(compiled.values())
    for name in ("aligned", "odd", "two-pass", "token", "divergence"):
        assert re.search(load, compiled[name][0]), name
        assert re.search(store, compiled[name][-1]), name
    for name in ("aligned", "odd", "two-pass"):
        assert not any(re.search(spill, code) for code in compiled[name]), name
