"""Every way to install, each then used as the README says."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from ..support.commands import FUSED_CE, ROOT, run, succeed

pytestmark = pytest.mark.install
with_cuda = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
cpu_only = pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU-only torch")

WHERE = "import fused_ce; print(fused_ce.__file__)"
NO_COMPILER = {"CXX": "no-such-compiler"}
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}


@pytest.fixture(autouse=True)
def _a_machine_with_no_toolkit(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("FUSED_CE_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")


@pytest.fixture
def source(tmp_path):
    """A checkout. It has this one's objects, so that few tests wait for the compiler."""
    ignore = shutil.ignore_patterns(".*", "build", "dist", "out", "*.egg-info", "*.so", "*.missing")
    copy = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    shutil.copytree(ROOT / "build/ninja", copy / "build/ninja")
    return copy


def pip_install(what, site, *flags):
    return sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", *flags, what


def installed(what, folder, *flags, **variables):
    """Returns the options that run a command with the new package, away from the checkout."""
    site = folder.parent / f"{folder.name}-site"
    succeed(*pip_install(what, site, *flags), cwd=folder, **variables)
    path = f"{site}/bin{os.pathsep}{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    there = {"cwd": site.parent, "PYTHONPATH": site, "PATH": path}
    where = succeed(sys.executable, "-c", WHERE, **there)
    assert str(site) in where
    return there


def library_report(there):
    program = "from fused_ce._kernels import native; print(native.load('cuda') or 'loads')"
    return succeed(sys.executable, "-c", program, **there)


@cpu_only
def test_the_readme_commands_work_as_typed_and_fetch_nothing_for_cuda(source):
    readme = re.findall(r"^((?:pip|fused-ce)\b.*?) +#", (source / "README.md").read_text(), re.M)
    assert readme == ["pip install .", "fused-ce", "fused-ce check", "fused-ce tune"]
    there = installed(".", source, MAX_JOBS="")
    assert not list(source.glob("build/cuda-toolkit*"))
    for status in (["fused-ce"], FUSED_CE):
        assert "cpu     ok" in succeed(*status, **there)
    assert "cpu     ok in" in succeed("fused-ce", "check", "--quick", **there)
    assert "torch sees no GPU" in run("fused-ce", "tune", **there).stdout
    small = ("--suite=quick", "--shrink=64", "--rounds=1")
    # There, the checkout's fused_ce hides the installed one.
    there["cwd"] = source
    assert str(source / "fused_ce") in succeed(sys.executable, "-c", WHERE, **there)
    assert "cpu     ok" in succeed(*FUSED_CE, **there)
    assert "backend: cpu" in succeed(sys.executable, "-m", "bench", *small, **there)


@with_cuda
def test_with_no_toolkit_the_cuda_library_comes_from_the_compiler_wheels(source):
    there = installed(".", source)
    assert list(source.glob("build/cuda-toolkit-*/nvidia/*/bin/nvcc"))
    assert library_report(there) == library_report(there | {"cwd": source}) == "loads\n"


@with_cuda
def test_with_a_broken_toolkit_and_no_network_the_install_works_and_says_why(source, tmp_path):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho this toolkit is broken; exit 1\n")
    nvcc.chmod(0o755)
    report = succeed("fused-ce", **installed(".", source, "--no-build-isolation", **OFFLINE))
    assert "cpu     ok" in report
    assert "this toolkit is broken" in report
    assert "pip could not fetch" in report


@cpu_only
def test_the_sdist_builds_and_a_rebuild_compiles_only_what_changed(source, tmp_path):
    succeed(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=source)
    shutil.unpack_archive(*source.glob("dist/*.tar.gz"), tmp_path)
    (unpacked,) = tmp_path.glob("fused_ce-*")
    shutil.copytree(source / "build/ninja", unpacked / "build/ninja")
    assert "cpu     ok" in succeed("fused-ce", **installed(".", unpacked, "--no-build-isolation"))

    def compiled():
        log = succeed(sys.executable, "setup.py", "build_ext", "--inplace", cwd=unpacked)
        return re.findall(r"(\S+) -c -o", log)

    assert compiled() == []
    with (unpacked / "csrc/binding.h").open("a") as header:
        header.write("// changed\n")
    assert "built from other source" in succeed(*FUSED_CE, cwd=unpacked)
    assert compiled() == ["csrc/cpu/binding.cpp"]
    assert "cpu     ok" in succeed(*FUSED_CE, cwd=unpacked)


def test_the_wheel_serves_this_torch(tmp_path):
    wheels = list(ROOT.glob("dist/*.whl"))
    if not wheels:
        pytest.skip("`make wheel` has not been run")
    assert re.fullmatch(r"fused_ce-[\d.]+-py3-none-manylinux.*\.whl", wheels[0].name)
    there = installed(*wheels, tmp_path)
    assert [path.name for path in sorted(there["PYTHONPATH"].rglob("*.so*"))] == [
        "_cpu.abi3.so",
        "_cuda.abi3.so",
    ]
    report = succeed(sys.executable, "-W", "error::UserWarning:fused_ce", "-m", "fused_ce", **there)
    assert "cpu     ok" in report
    assert ("it is built and loads" if torch.version.cuda else "cuda    not needed") in report
    assert "install" not in report.replace("Triton not installed", "").lower()


@cpu_only
def test_a_git_url_with_no_compiler(source, tmp_path):
    shutil.rmtree(source / "build")
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        succeed("git", *step, cwd=source)
    there = installed(f"git+{source.as_uri()}", tmp_path, "--no-build-isolation", **NO_COMPILER)
    report = succeed("fused-ce", **there)
    assert "cpu     missing" in report
    assert "Install a C++20 compiler" in report
    assert "torch   ok" in report


@cpu_only
@pytest.mark.parametrize("library", ["cpu", "cuda"])
def test_the_switch_makes_a_failed_build_fatal(source, tmp_path, library):
    switch = {f"FUSED_CE_REQUIRE_{library.upper()}": "1"}
    command = pip_install(source, tmp_path / "site", "--no-build-isolation")
    done = run(*command, **NO_COMPILER, **switch)
    assert done.returncode != 0
    assert f"the {library} library is required" in done.stdout
