"""The builder's choices, on toy sources and stand-ins for nvcc. test_install.py builds for real."""

import ctypes
import os
import re
import shutil
from unittest import mock

import pytest
import torch

from builder import libraries, ninja, nvcc, toolchain
from builder.toolchain import ROOT, BuildError, Torch
from fused_ce._kernels import native

NVCC = """#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {release}.0" ;;
  --list-gpu-code) echo sm_80 sm_90 ;;
  *{refuses}*) echo "unsupported: {refuses}"; exit 1 ;;
esac
"""


@pytest.fixture(autouse=True)
def _an_empty_checkout(monkeypatch, tmp_path):
    for module in (ninja, nvcc, toolchain):
        monkeypatch.setattr(module, "ROOT", tmp_path)
    for name in ("CXX", "CXXFLAGS", "LDFLAGS", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def toy(tmp_path, capsys):
    """Builds a library, and returns it with the sources that were compiled."""
    (tmp_path / "a.h").write_text("#ifndef VALUE\n#define VALUE 1\n#endif\n")
    exported = 'extern "C" __attribute__((visibility("default")))'
    (tmp_path / "a.cpp").write_text(f'#include "a.h"\n{exported} int value() {{ return VALUE; }}')
    (tmp_path / "b.cpp").write_text("#ifdef __FAST_MATH__\n#error\n#endif\n")

    def build():
        objects = {stem: [*libraries.cxx("-O3"), f"{stem}.cpp"] for stem in "ab"}
        linked = libraries.libraries(Torch(torch.__path__[0], "", None, []))
        library = ninja.build("toy", objects, libraries.cxx(), linked, "")
        build.log = capsys.readouterr().out
        return library, sorted(re.findall(r"(\S+) -c -o", build.log))

    return build


def test_a_rebuild_compiles_only_what_changed(toy, tmp_path):
    assert [toy()[1] for _ in range(2)] == [["a.cpp", "b.cpp"], []]
    with mock.patch.dict(os.environ, CXXFLAGS="-g"):
        assert toy()[1] == ["a.cpp", "b.cpp"]
    assert toy()[1] == []
    (tmp_path / "a.h").write_text("#define VALUE 2\n")
    assert toy()[1] == ["a.cpp"]


def test_the_users_flags_apply_unless_they_would_change_results(toy, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "'-DVALUE=6 * 7' -std=c++11 -ffast-math")
    monkeypatch.setenv("LDFLAGS", "'-Wl,-rpath,$ORIGIN/a folder'")
    monkeypatch.setenv("MAX_JOBS", "1")
    library, _ = toy()
    assert ctypes.CDLL(str(library)).value() == 42
    assert b"$ORIGIN/a folder" in library.read_bytes()
    assert " -j 1 " in toy.log


def test_a_failure_quotes_the_compiler_and_a_missing_ninja_is_named(toy, tmp_path, monkeypatch):
    (tmp_path / "b.cpp").write_text("#error the reason\n")
    with pytest.raises(BuildError, match="the reason"):
        toy()
    monkeypatch.setattr(ninja.shutil, "which", lambda *a, **k: None)
    with pytest.raises(BuildError, match="pip install ninja"):
        toy()


def stand_in(path, release, refuses="nothing"):
    path.parent.mkdir(parents=True)
    path.write_text(NVCC.format(release=release, refuses=refuses))
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def find(tmp_path, monkeypatch):
    """`find.fetch` records what pip would have been asked for."""

    def find_nvcc(driver, cuda, gpu="90"):
        monkeypatch.setattr(nvcc, "driver_release", lambda: driver)
        gencode = [f"-gencode=arch=compute_{gpu},code=sm_{gpu}"] if gpu else []
        return nvcc.find_nvcc(Torch(str(tmp_path / "site/torch"), "2.14.0", cuda, gencode))

    find_nvcc.fetch = mock.Mock(
        side_effect=lambda _, folder: stand_in(folder / "nvidia/cu13/bin/nvcc", 13)
    )
    monkeypatch.setattr(nvcc, "_fetch", find_nvcc.fetch)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    return find_nvcc


@pytest.mark.parametrize(
    ("driver", "gpu", "words"), [(12, "90", "runs CUDA 12, not 13"), (13, "70", "dropped this GPU")]
)
def test_nothing_is_fetched_that_could_not_run(find, driver, gpu, words):
    with pytest.raises(BuildError, match=words):
        find(driver, "12.8", gpu)
    assert not find.fetch.called


@pytest.mark.parametrize(("driver", "cuda"), [(13, "12.8"), (None, "12.8"), (12, "13.0")])
def test_the_wheels_are_fetched_once_for_a_new_driver_or_another_machine(find, driver, cuda):
    assert find(driver, cuda) == find(driver, cuda)
    assert [call.args[0].partition("==")[2] for call in find.fetch.mock_calls] == ["13.0.*"]


def test_a_toolkit_newer_than_the_driver_is_not_used(find, tmp_path):
    system = stand_in(tmp_path / "toolkit/bin/nvcc", 13)
    assert find(13, "12.8")[0] == system
    with pytest.raises(BuildError, match=f"{system}: this machine's driver runs CUDA 12"):
        find(12, "12.8")


@pytest.mark.parametrize("refuses", ["compute_120", "g++-15"])
def test_a_toolkit_too_old_for_the_gpu_or_the_compiler_gives_way(
    find, tmp_path, monkeypatch, refuses
):
    monkeypatch.setenv("CXX", "ccache g++-15 -m64")
    stand_in(tmp_path / "toolkit/bin/nvcc", 12, refuses)
    wheels = stand_in(tmp_path / "site/nvidia/cu13/bin/nvcc", 13)
    assert find(13, "13.0", "120")[:3] == [wheels, "-ccbin", "g++-15"]
    assert not find.fetch.called


def test_with_no_gpu_named_it_builds_for_the_main_ones_that_it_knows(find, tmp_path):
    stand_in(tmp_path / "toolkit/bin/nvcc", 12)
    codes = re.findall(r",code=(\w+)", " ".join(find(None, "12.8", gpu=None)))
    assert codes == ["sm_80", "sm_90", "compute_90"]


def test_the_driver_is_asked_for_its_release(tmp_path, monkeypatch):
    (tmp_path / "driver.c").write_text("int cuDriverGetVersion(int* v) { *v = 12040; return 0; }")
    toolchain.run(["cc", "-shared", "driver.c", "-o", "libcuda.so.1"])
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(str(tmp_path / name)))
    assert nvcc.driver_release() == 12
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(str(tmp_path / "absent")))
    assert nvcc.driver_release() is None


@pytest.mark.parametrize(("changed", "loads"), [("position.h", False), ("cuda/rows.cuh", True)])
def test_a_checkouts_library_is_refused_once_its_own_source_changes(
    tmp_path, monkeypatch, changed, loads
):
    for folder in ("builder", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "fused_ce").mkdir()
    shutil.copy(ROOT / "fused_ce/_cpu.abi3.so", tmp_path / "fused_ce")
    monkeypatch.setattr(native, "_PACKAGE", tmp_path / "fused_ce")
    monkeypatch.setattr(torch.ops, "load_library", loader := mock.Mock())
    monkeypatch.delenv("FUSED_CE_CPU_ISA", raising=False)
    with (tmp_path / "csrc" / changed).open("a") as file:
        file.write("// changed\n")
    cause = native.load.__wrapped__("cpu")
    assert loader.called == loads
    assert cause is None if loads else "built from other source" in cause
