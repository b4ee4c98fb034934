"""The benchmark's own correctness. Nothing here asserts a speed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fused_ce
from fused_ce._bench import cases, gpu_check, report, sweep
from fused_ce._bench.measure import Contender, run_case

from . import backends

CPU = torch.device("cpu")
STORED = sorted(Path(__file__).parents[1].joinpath("bench/results").glob("*.json"))


def bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_one_command_gives_a_table_json_and_a_plot(tmp_path):
    out = tmp_path / "new/run.json"
    done = bench("--suite", "quick", "--match", "256x1000", "--rounds", 2, "--out", out)
    assert done.returncode == 0, done.stderr
    (case,) = report.load(out)["cases"]
    assert {"fused", "fused two-pass", "eager"} <= case["results"].keys()
    assert all(len(result["step_ms"]) == 2 for result in case["results"].values())
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert bench("--show", out).stdout in done.stdout


def test_a_wrong_or_missing_contender_is_reported_and_never_timed():
    contenders = {
        "wrong": Contender(
            lambda: lambda x, t: F.cross_entropy(x.detach() + 2 * (x - x.detach()), t)
        ),
        "absent": Contender(lambda: __import__("no_such_peer")),
        "fused": Contender(lambda: fused_ce.cross_entropy),
    }
    case = cases.logits_case("test", (16, 100), torch.float32, CPU, F.cross_entropy, contenders)
    results = run_case(case, CPU, 1)["results"]
    assert results["wrong"] == {
        "status": "failed: ArithmeticError: relative error 1 against float64"
    }
    assert results["absent"] == {"status": "missing: No module named 'no_such_peer'"}
    assert results["fused"]["step_ms"]


def test_stored_results_still_open(tmp_path):
    assert STORED
    for path in STORED:
        run = report.load(path)
        text = report.table(run)
        assert all(case["name"] in text for case in run["cases"])
    (tmp_path / "later.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 1"):
        report.load(tmp_path / "later.json")


@pytest.mark.parametrize("variant", backends.params(["cuda_host-narrow", "cuda"]))
def test_the_sweep_tries_both_two_pass_variants(variant):
    with backends.forced(variant) as backend:
        best = sweep.sweep_row(512, 2048, backend.name, torch.device(backend.device))
    assert best.from_cache.shared_kib == 0 < best.from_shared.shared_kib
    assert all(1 <= trial.threads <= 32 for trial in best)


def test_the_sweep_rewrites_every_row_of_the_table_and_nothing_else():
    table, trial = sweep.TABLE.read_text(), sweep.Trial
    sizes = sweep.row_sizes(table)
    best = sweep.Best(trial(1, 16, 0), trial(1, 1024, 0), trial(2, 64, 0), trial(1, 256, 54))
    new = sweep.refill(table, [best] * len(sizes), "Some GPU")
    assert len(re.findall(r"\{ *\w+, +16, +1024, +256, +54\},", new)) == len(sizes) > 5
    assert sweep.row_sizes(new) == sizes
    changed = set(new.splitlines()) - set(table.splitlines())
    assert {line for line in changed if "{" not in line} == {"// Measured on: Some GPU."}


def test_the_gpu_check_goes_on_after_a_failure_or_a_hang(tmp_path):
    plan = [
        gpu_check.Step("absent", 9, ["no-such-program"]),
        gpu_check.Step("hangs", 1, ["sleep", "60"]),
        gpu_check.Step("works", 9, ["echo", "reached"]),
    ]
    assert not gpu_check.run_all(plan, tmp_path)
    summary = (tmp_path / "summary.txt").read_text()
    assert re.search("absent +FAILED.*\nhangs +OUT OF TIME.*\nworks +ok.*reached", summary)
