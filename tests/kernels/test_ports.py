"""The CPU library from another compiler, and for another processor."""

import re
import shutil
import sys

import pytest

import fused_ce
from builder import libraries
from builder.libraries import build_cpu
from builder.toolchain import Torch, find_torch
from fused_ce._kernels import sources

from ..support.commands import FUSED_CE, ROOT, succeed

pytestmark = pytest.mark.slow


@pytest.fixture
def site(tmp_path):
    """The package without its libraries."""
    ignore = shutil.ignore_patterns("*.so", "*.missing")
    shutil.copytree(fused_ce.__path__[0], tmp_path / "fused_ce", ignore=ignore)
    return tmp_path


def test_clang(site, monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    library = site / "fused_ce/_cpu.abi3.so"
    build_cpu(library, find_torch())
    assert b"clang version" in library.read_bytes()
    for build in ("baseline", "avx2", "avx512"):
        check = (*FUSED_CE, "check", "--backend=cpu", "--skip=many")
        assert re.search(
            r"cpu +ok in \d{3,} cases", succeed(*check, cwd=site, FUSED_CE_CPU_ISA=build)
        )


def test_aarch64_under_qemu(site, monkeypatch):
    root = ROOT / "build/arm"
    if not (root / "ready").exists():
        succeed(ROOT / "tests/support/arm_root.sh", root, sys.executable)
    monkeypatch.setenv("CXX", "aarch64-linux-gnu-g++")
    build_cpu(site / "fused_ce/_cpu.abi3.so", Torch(str(root / "site/torch"), "2.10.0", None, []))
    python = ("qemu-aarch64", "-cpu", "cortex-a76", "-L", root, root / "usr/bin/python3")
    check = (*python, "-m", "fused_ce", "check", "--backend=cpu", "--quick", "--skip=sharded")
    report = succeed(*check, cwd=site, PYTHONPATH=root / "site", OMP_NUM_THREADS=2)
    assert "cpu on the CPU with baseline and 2 threads" in report
    assert re.search(r"cpu +ok in \d\d+ cases", report)


def test_apples_linker_takes_the_name_of_the_source(tmp_path, monkeypatch):
    """With LLVM's linker for Mach-O. Without Apple's headers, the library has to be empty."""
    monkeypatch.setenv("CXX", "clang++ --target=arm64-apple-macos13 -fuse-ld=lld -nostdlib")
    library, flag = tmp_path / "library", libraries._soname("cpu")
    version = "-Wl,-platform_version,macos,13,13"
    succeed(*libraries.cxx(), "-shared", "-xc++", "/dev/null", version, flag, "-o", library)
    assert sources.soname(ROOT / "csrc", "cpu").encode() in library.read_bytes()
