"""The unattended GPU check, rehearsed."""

import os
import re
import sys

import pytest

from bench import gpu_check
from bench.gpu_check import Step
from fused_ce._bench import report

from ..support import cuda_host
from ..support.commands import FUSED_CE, ON_HOST, ROOT, run, succeed

SANITIZER = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n'


def test_it_goes_on_after_a_failure_or_a_hang_and_names_what_it_puts_off(tmp_path):
    plan = [
        Step("absent", 9, ["no-such-program"]),
        Step("fails", 9, ["false"]),
        Step("hangs", 0.1, ["sleep", "60"]),
        Step("long", 100, ["true"]),
        Step("works", 9, ["echo", "reached"]),
    ]
    assert not gpu_check.run_all(plan, 60, ROOT, tmp_path)
    assert gpu_check.run_all(plan[3:4], 60, ROOT, tmp_path)
    assert re.search(
        "absent +MISSING.*\nfails +FAILED.*\nhangs +OUT OF TIME.*\nworks +ok.*reached\n"
        ".*--steps long\nlong +ok",
        (tmp_path / "summary.txt").read_text(),
    )


def test_the_most_valuable_steps_fit_a_first_run(tmp_path):
    plan = gpu_check.steps(tmp_path, FUSED_CE, "cuda", 1)
    names = [step.name for step in plan]
    assert names[:6] == ["build", "status", "parity", "headline", "tests", "linear"]
    assert sum(step.guess for step in plan[:6]) < 570
    assert len(set(names)) == len(names)


def test_without_a_gpu_it_does_not_pass(tmp_path):
    done = run(sys.executable, "-m", "bench.gpu_check", tmp_path, "--steps=status", PYTHONPATH="")
    assert done.returncode == 1
    assert re.search("status +ok.*\n.*proves nothing", done.stdout)


@pytest.mark.slow
def test_a_rehearsal_on_cuda_host_writes_four_files(tmp_path):
    """Other tests run what it leaves out: the build, the long checks and each suite."""
    cuda_host.build()  # or the first step would spend its time on that
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": tmp_path}
    out, steps = tmp_path / "out", ["status", "headline", "racecheck", "tune", "nccl", "fallback"]
    for some in (steps[:3], steps[3:]):
        succeed(*ON_HOST, "gpu_check", out, "--shrink=8192", "--steps", *some, **variables)
    assert sorted(os.listdir(out)) == ["bench.json", "bench.png", "log.txt", "summary.txt"]
    assert re.findall(r"^(\w+) +ok", (out / "summary.txt").read_text(), re.M) == steps
    ran = {(case["suite"], case["tuned"]) for case in report.load(out / "bench.json")["cases"]}
    assert ran == {("headline", False), ("fallback", True)}
