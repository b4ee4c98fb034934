"""What nvcc makes of the CUDA kernels. None of this needs a GPU."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

pytest.importorskip("triton")

from ..support import sass
from ..support.backends import skip_unless_cuda_can_be_built

pytestmark = pytest.mark.xdist_group("machine_code")
CSRC = sass.LIBRARY.parents[1] / "csrc"


@pytest.fixture(params=["sm_80", "sm_90"])
def architecture(request):
    skip_unless_cuda_can_be_built()
    narrowed = torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST")
    if narrowed and request.param not in sass.architectures():
        pytest.skip("the library was built for other GPUs")
    return request.param


def test_row_loops_move_16_bytes_at_a_time(architecture):
    kernels = sass.by_variant(sass.kernels(architecture))
    assert len(kernels) == 3 * (6 + 6 + 3)
    for (kind, dtype, pass_), code in kernels.items():
        bodies, vectors = sass.vector_loops(code), sass.vectors_in_flight(kind, pass_)
        assert len(bodies) == (2 if pass_ == "two-pass" else 1), (kind, dtype, pass_)
        for body in bodies:
            # Only a second operand that is narrower than the logits may need narrower loads.
            if dtype != "float32" or kind in sass.ALONE:
                assert sass.count(body, "LDG") == sass.count(body, r"LDG.*\.128") >= vectors
            assert not sass.count(body, "BAR|SHFL")
        stores = 0 if pass_ == "forward" else vectors
        assert sass.count(bodies[-1], "STG") == sass.count(bodies[-1], r"STG.*\.128") == stores


def test_nothing_spills_and_static_shared_memory_fits_its_allowance(architecture):
    assert len(sass.resources(architecture)) >= len(sass.kernels(architecture)) > 60
    shape = (CSRC / "cuda/shape.h").read_text()
    allowance = int(re.search(r"kStaticShared = (\d+)", shape)[1])
    for name, used in sass.resources(architecture).items():
        assert used["STACK"] == used["LOCAL"] == 0, name
        assert used["SHARED"] <= allowance, name


TURING_KERNELS = """
#include "cuda/rows.cuh"
using namespace fused_ce;
using namespace fused_ce::cuda;
template <Kind K, Pass P>
constexpr auto kernel = rows_kernel<K, Half, P, true>;
auto tightest(int i) {
  const auto all = {kernel<Kind::kPlain, Pass::kTwoPass>, kernel<Kind::kGeneral, Pass::kTwoPass>,
                    kernel<Kind::kGeneral, Pass::kForward>, kernel<Kind::kToken, Pass::kForward>};
  return all.begin()[i];
}
"""


def test_nothing_spills_on_turing(tmp_path):
    """Compiles just the kernels that need all their registers, in the dtype that a T4 trains in."""
    skip_unless_cuda_can_be_built()
    source, binary = tmp_path / "turing.cu", tmp_path / "turing.cubin"
    source.write_text(TURING_KERNELS)
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", "-arch=sm_75", "-cubin"]
    subprocess.run([Path(CUDA_HOME, "bin/nvcc"), *flags, source, "-o", binary], check=True)
    kernels = sass.by_variant(sass.resources("sm_75", binary))
    assert len(kernels) == 4
    for variant, used in kernels.items():
        assert used["STACK"] == used["LOCAL"] == 0, variant


def test_two_blocks_have_registers_enough_to_share_a_multiprocessor(architecture):
    for (kind, dtype, pass_), used in sass.by_variant(sass.resources(architecture)).items():
        threads = 512 if kind in sass.ALONE else 256
        assert 2 * threads * used["REG"] <= 65536, (kind, dtype, pass_)


@pytest.mark.parametrize("kind", ["plain", "general", "soft", "token", "divergence"])
@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_the_instruction_budget(architecture, kind, pass_):
    """An H100 issues about 20 instructions in the time that it moves one bfloat16 element."""
    moved = 1 + (kind == "divergence") + (pass_ == "backward")
    usual, most = sass.instructions_per_element(architecture, kind, pass_)
    assert 4 < (most if kind == "plain" else usual) <= 20 * moved


@pytest.mark.parametrize(("pass_", "moved"), [("forward", 1), ("backward", 2), ("two-pass", 2)])
def test_the_soft_cap_is_within_the_budget_too(architecture, pass_, moved):
    uncapped, _ = sass.instructions_per_element(architecture, "general", pass_)
    capped, _ = sass.instructions_per_element(architecture, "general", pass_, capped=True)
    assert uncapped < capped <= 20 * moved


def test_a_row_waits_only_for_its_target_before_its_first_vector(architecture):
    for (kind, dtype, pass_), code in sass.by_variant(sass.kernels(architecture)).items():
        if pass_ != "backward" and kind != "mixture":  # those start from saved statistics
            start = itertools.takewhile(lambda i: not re.match(r"LDG.*\.128", i.opcode), code)
            loads = [i.opcode for i in start if i.opcode.startswith("LDG")]
            assert loads == ["LDG.E.64"], (kind, dtype, pass_)


@pytest.mark.parametrize("kind", ["plain", "general"])
def test_two_pass_reads_its_upstream_gradient_before_the_barrier(architecture, kind):
    code = sass.by_variant(sass.kernels(architecture))[kind, "bfloat16", "two-pass"]
    before = list(itertools.takewhile(lambda i: not i.opcode.startswith("BAR"), code))
    assert sass.count(code, r"LDG\.E$") == sass.count(before, r"LDG\.E$") > 0


def test_staged_copies_and_the_last_sum_keep_several_loads_in_flight(architecture):
    kernels = sass.kernels(architecture)
    for variant, code in sass.by_variant(kernels, "walks").items():
        (copy,) = sass.vector_loops(code)
        assert sass.loads_in_flight(copy) == 4, variant
        assert variant[2] == "forward" or sass.count(code, r"STG.*\.128"), variant
    totals = next(code for name, code in kernels.items() if "sum_totals" in name)
    assert max(map(sass.loads_in_flight, sass.loops(totals))) >= 4
