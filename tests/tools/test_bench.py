"""The benchmark's own correctness. Nothing here asserts a speed."""

import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fused_ce
from fused_ce._bench import command, logits_cases, machine, measure, plots, report
from fused_ce._bench.measure import Contender, run_case
from fused_ce._cli import main

from ..support import cuda_host
from ..support.commands import ON_HOST, ROOT, succeed

CPU = machine.Machine(torch.device("cpu"), "cpu")
TINY = ["--shrink=1000", "--rounds=1"]


@pytest.fixture
def bench(tmp_path):
    def run(*flags):
        code = main(["bench", "--device=cpu", *TINY, f"--out={tmp_path}/run.json", *flags])
        return code, report.load(tmp_path / "run.json")["cases"]

    return run


def statuses(cases):
    return {(name, r["status"]) for case in cases for name, r in case["results"].items()}


def test_one_command_gives_a_table_json_and_a_plot(tmp_path, capsys):
    out, flags = tmp_path / "new/run.json", "--suite quick --match 256x1000 --rounds 2".split()  # noqa: SIM905
    printed = succeed(sys.executable, "-m", "bench", *flags, "--out", out)
    (case,) = report.load(out)["cases"]
    assert {"fused", "fused two-pass", "eager"} <= case["results"].keys()
    assert all(len(result["step_ms"]) == 2 for result in case["results"].values())
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--show", str(out)]) == 0
    assert capsys.readouterr().out in printed


def test_every_case_of_a_cpu_run_is_right(bench, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    code, cases = bench("--suite", *command.SUITES)
    assert code == 0
    assert {case["suite"] for case in cases} == command.SUITES.keys()
    assert {name for name, status in statuses(cases) if status != "ok"} <= {"torch chunked"}
    weighed = [case["results"]["fused"] for case in cases if case["name"].startswith("640×")]
    assert len(weighed) == 3
    assert all(result["peak_bytes"] and "step_ms" not in result for result in weighed)


@pytest.mark.slow
def test_the_suite_on_two_ranks(bench):
    assert statuses(bench("--suite=parallel")[1]) == {("fused", "ok"), ("loss_parallel", "ok")}


@pytest.mark.slow
def test_every_case_of_a_gpu_run_is_right_on_cuda_host(tmp_path):
    out, flags = tmp_path / "run.json", ("--shrink=8192", "--rounds=1")
    printed = succeed(*ON_HOST, "bench", *flags, "--out", out, TORCH_COMPILE_DISABLE=1)
    cases = report.load(out)["cases"]
    assert {case["suite"] for case in cases} == set(command.USUAL_SUITES)
    assert not [pair for pair in statuses(cases) if not pair[1].startswith(("ok", "missing"))]
    assert {("fused", "ok"), ("trl", "ok"), ("compiled", "ok")} <= statuses(cases)
    assert "step-kernels" in printed


def test_a_wrong_or_missing_contender_is_reported_and_never_timed():
    contenders = {
        "wrong": Contender(
            lambda: lambda x, t: F.cross_entropy(x.detach() + 2 * (x - x.detach()), t)
        ),
        "absent": Contender(lambda: __import__("no_such_peer")),
        "large": Contender(lambda: mock.Mock(side_effect=torch.OutOfMemoryError)),
        "fused": Contender(lambda: fused_ce.cross_entropy),
    }
    case = logits_cases.logits_case("test", CPU, (16, 100), torch.float32, contenders)
    results = run_case(case, CPU, 1)["results"]
    assert results["wrong"] == {
        "status": "failed: ArithmeticError: relative error 1 against float64"
    }
    assert results["absent"] == {"status": "missing: No module named 'no_such_peer'"}
    assert results["large"] == {"status": "out of memory"}
    assert results["fused"]["step_ms"]


@pytest.mark.parametrize("backend", ["cuda_host"])
def test_a_gradient_is_checked_before_the_next_step_overwrites_it(backend):
    cuda_host.load()
    rehearsal, seen = machine.Machine(CPU.device, backend), set()

    def in_place(logits, target):
        loss = fused_ce.cross_entropy(logits, target, inplace_backward=True)
        seen.add(logits.data_ptr())
        return loss

    contenders = {"fused in place": Contender(lambda: in_place, overwrites=True)}
    case = logits_cases.logits_case("test", rehearsal, (16, 100), torch.float32, contenders)
    with fused_ce.use_backend(backend):
        assert run_case(case, rehearsal, 1)["results"]["fused in place"]["status"] == "ok"
    assert len(seen) == 1


def test_a_very_slow_contender_runs_once(monkeypatch):
    def clock(action, calls, device):
        before = slow.call_count
        action()
        return 60.0 if slow.call_count > before else 1.0

    slow, usual = (mock.Mock(wraps=F.cross_entropy) for _ in range(2))
    monkeypatch.setattr(measure, "seconds", clock)
    contenders = {"slow": Contender(lambda: slow), "usual": Contender(lambda: usual)}
    case = logits_cases.logits_case("test", CPU, (16, 100), torch.float32, contenders)
    case.bound_by_memory = False
    results = run_case(case, CPU, 9)["results"]
    assert (slow.call_count, results["slow"]["step_ms"]) == (1, [60000])
    assert results["usual"]["step_ms"] == [1000] * 3


def test_the_table_compares_ours_with_the_best_peer_and_with_the_default():
    times = {"fused": 4, "fused two-pass": 2, "fused triton": 5, "eager": 12, "compiled": 9}
    times |= {"liger": 3, "fresh copy": 1}
    common = {"status": "ok", "error": 0.0, "passes": 3, "peak_bytes": 0}
    results = {name: common | {"step_ms": [ms]} for name, ms in times.items()}
    results["fresh copy"]["error"] = None
    case = {"suite": "s", "name": "n", "positions": 1, "logits_bytes": 0, "floor": "fresh copy"}
    run = {"environment": {}, "copy_bytes_per_second": 1, "cases": [case | {"results": results}]}
    lines = report.table(run).splitlines()
    ratios = {line[:20].strip(): line.split()[-4:] for line in lines}
    assert ratios["fused two-pass"] == ["6.00×", "1.50×", "2.00×", "2.00×"]
    assert ratios["fused triton"] == ["2.40×", "0.60×", "0.80×", "5.00×"]


def test_both_plots_are_drawn_from_a_saved_run(tmp_path):
    saved = shutil.copy(ROOT / "bench/results/cpu.json", tmp_path)
    assert main(["bench", "--plot", saved]) == 0
    assert {file.name for file in tmp_path.glob("*.png")} == {"cpu.png", "cpu-highlights.png"}
    for name in ("cpu.json", "cpu-huge-pages.json"):
        assert len(plots.highlights(report.load(ROOT / "bench/results" / name))) == 6


def test_our_own_wrong_result_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(logits_cases, "cross_entropy", lambda x, target, **_: x.mean())
    assert bench("--suite=quick")[0] == 1


def test_a_case_that_does_not_fit_costs_only_itself(bench, monkeypatch):
    answers = mock.Mock(wraps=logits_cases.in_float64)
    answers.side_effect = [torch.OutOfMemoryError, mock.DEFAULT]
    monkeypatch.setattr(logits_cases, "in_float64", answers)
    _, cases = bench("--suite=headline")
    assert [case["results"]["fused"]["status"] for case in cases] == ["out of memory", "ok"]


def test_a_missing_plotting_library_costs_only_the_plot(bench, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    code, cases = bench("--suite=quick")
    assert (code, statuses(cases) >= {("fused", "ok")}) == (0, True)
    assert "no plot" in capsys.readouterr().out
    assert not list(tmp_path.glob("*.png"))


def test_append_keeps_other_cases_of_a_comparable_run(bench, capsys):
    bench("--suite", "quick", "headline")
    _, cases = bench("--suite=headline", "--append", "--rounds=2")
    samples = {(case["suite"], len(case["results"]["fused"]["step_ms"])) for case in cases}
    assert samples == {("quick", 1), ("headline", 2)}
    with pytest.raises(SystemExit, match="2"):
        bench("--suite=quick", "--append", "--backend=torch")
    assert "was measured with backend cpu" in capsys.readouterr().err


def test_a_gpu_is_idle_when_the_clock_starts_and_when_it_stops(monkeypatch):
    log = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("wait"))
    machine.seconds(lambda: log.append("call"), 2, torch.device("cuda", 0))
    assert log == ["wait", "call", "call", "wait"]


def test_stored_results_still_open(tmp_path):
    stored = list(ROOT.glob("bench/results/*.json"))
    assert stored
    for path in stored:
        run = report.load(path)
        text = report.table(run)
        assert all(case["name"] in text for case in run["cases"])
    (tmp_path / "later.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 1"):
        report.load(tmp_path / "later.json")
