"""Every way to install, each then used from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parent.parent
NO_COMPILER = {"CXX": "no-such-compiler"}


def run(*command, cwd, **changes):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FUSED_CE_")}
    # An empty toolkit, so that no test waits for nvcc.
    environment |= {"CUDA_HOME": str(cwd), "TRITON_INTERPRET": "0", **changes}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=cwd, env=environment, **output)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def pip_install(what, *flags):
    return sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", *flags, str(what)


def report_after(command, folder, **changes):
    succeed(*command, cwd=folder, **changes)
    site = {"cwd": folder, "PYTHONPATH": str(folder / "site")}
    where = succeed(sys.executable, "-c", "import fused_ce; print(fused_ce.__file__)", **site)
    assert str(folder / "site") in where
    report = succeed(sys.executable, "-m", "fused_ce", **site)
    assert "torch   ok" in report
    return report


@pytest.fixture
def source(tmp_path):
    ignore = shutil.ignore_patterns(".*", "build", "out", "*.egg-info", "*.so", "*.missing")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)


def test_plain_pip_install_which_builds_in_an_isolated_environment(source, tmp_path):
    report = report_after(pip_install(source), tmp_path)
    assert "cpu     ok" in report
    assert "nvcc was not found. Install the CUDA toolkit" in report


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    succeed(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*-cp310-abi3-*.whl")
    report = report_after(pip_install(wheel), tmp_path)
    assert "cpu     ok" in report
    assert "Install the CUDA toolkit" in report or "Install a CUDA build of torch" in report


def test_a_git_url_with_no_compiler(source, tmp_path):
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        succeed("git", *step, cwd=source)
    command = pip_install(f"git+{source.as_uri()}", "--no-build-isolation")
    report = report_after(command, tmp_path, **NO_COMPILER)
    assert "cpu     missing" in report
    assert "Install a C++20 compiler" in report


@pytest.mark.parametrize("library", ["cpu", "cuda"])
def test_the_switch_makes_a_failed_build_fatal(source, tmp_path, library):
    switch = {f"FUSED_CE_REQUIRE_{library.upper()}": "1"}
    done = run(*pip_install(source, "--no-build-isolation"), cwd=tmp_path, **NO_COMPILER, **switch)
    assert done.returncode != 0
    assert f"the {library} library is required" in done.stdout
