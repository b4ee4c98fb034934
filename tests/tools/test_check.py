"""`fused-ce check` passes right kernels, and catches wrong ones."""

import itertools
import math
import re
import sys
from typing import get_args
from unittest import mock

import pytest
import torch

import fused_ce
from fused_ce._cli import main
from fused_ce._cli.backends import CPU, Backend
from fused_ce._cli.check import cases, compare, inputs, losses
from fused_ce._linear import gemm, plan
from fused_ce._linear.call import Keep

from ..support import cuda_host, gpu_policy
from ..support.commands import ON_HOST, succeed

WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "tests", "bench", "matplotlib", "transformers"]))
from fused_ce._cli import main
sys.exit(main(["check", "--quick"]))
"""


def test_it_needs_nothing_but_torch(tmp_path):
    path = {"PYTHONPATH": fused_ce.__path__[0] + "/.."}
    report = succeed(sys.executable, "-c", WITH_TORCH_ALONE, cwd=tmp_path, **path)
    verdicts = r"\ncpu +ok in \d\d+ cases on cpu\ntorch +ok in \d\d+ cases on cpu\n"
    assert re.search(rf"torch on the CPU\n(.+\n)+{verdicts}$", report)


def test_progress_reaches_a_pipe_in_ten_lines(capsys):
    assert main(["check", "--backend=cpu", "--match=plain, "]) == 0
    report = capsys.readouterr().out
    assert re.findall(r"^  \[(\d+)/45\] plain", report, re.M) == list(map(str, range(1, 45, 5)))
    assert report.endswith("\ncpu     ok in 45 cases on cpu\n")


def test_without_a_store_for_one_rank_it_skips_the_sharded_cases(monkeypatch, capsys):
    monkeypatch.delattr(torch.distributed, "HashStore")  # as on Windows
    assert main(["check", "--backend=cpu", "--quick", "--match=linear"]) == 0
    assert not any(
        case.loss.has("sharded") for case in cases.plan(Backend("cpu", CPU), quick=False)
    )


def test_the_benchmarks_help_says_how_long_it_takes(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--help"])
    assert "20 minutes" in " ".join(capsys.readouterr().out.split())


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fused-ce {fused_ce.__version__}\n"


def test_the_environments_tf32_is_off_while_a_case_runs(monkeypatch):
    real, seen = fused_ce.linear_cross_entropy, []

    def spy(*arguments, **options):
        seen.append(torch.backends.cuda.matmul.allow_tf32)
        return real(*arguments, **options)

    monkeypatch.setattr(fused_ce, "linear_cross_entropy", spy)
    torch.set_float32_matmul_precision("high")  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does
    try:
        assert main(["check", "--backend=cpu", "--match=linear, odd vocabulary, float32"]) == 0
        assert (set(seen), torch.backends.cuda.matmul.allow_tf32) == ({False}, True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "run_out",
    [
        mock.Mock(side_effect=torch.OutOfMemoryError),
        mock.Mock(side_effect=RuntimeError("CUDA error: out of memory")),
        mock.Mock(side_effect=RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling")),
        lambda *a, **k: torch.empty(1 << 60),
    ],
    ids=["allocator", "driver", "cuBLAS", "CPU"],
)
def test_lack_of_memory_is_neither_wrong_nor_a_pass(monkeypatch, capsys, run_out):
    monkeypatch.setattr(fused_ce, "cross_entropy", run_out)
    assert main(["check", "--backend=cpu"]) == 1
    report = capsys.readouterr().out
    assert "cpu     not checked: out of memory" in report
    assert not re.search("WRONG|FAILED", report)


def test_few_rows_keeps_every_case_of_cuda_host_and_rows_enough_to_fill_a_gpu(monkeypatch):
    monkeypatch.setattr(cases, "_multiprocessors", lambda device: 132)
    backend = Backend("cuda_host", CPU)
    cuda_host.load()
    usual, few = (cases.plan(backend, True, few_rows) for few_rows in (False, True))
    assert [case.name for case in few] == [case.name for case in usual]
    sizes = [sum(math.prod(case.layout.stored) for case in each) for each in (usual, few)]
    assert sizes[1] < sizes[0] / 3
    for threads in (128, 256, 1024):  # with fewer, csrc/cuda/shape.h splits each row over blocks
        rows, _ = cases.launch_layout(1 << 18, "float32", CPU, threads).stored
        assert rows * threads > 132 * 256


@pytest.mark.parametrize("amount", ["--quick", pytest.param("--few-rows", marks=pytest.mark.slow)])
def test_cuda_host_passes(amount):
    assert re.search(r"cuda_host ok in \d\d+ cases", succeed(*ON_HOST, "check", amount))


@pytest.mark.slow
def test_interpreted_triton_passes():
    check = ("check", "--backend=triton", "--few-rows", "--skip=many")
    assert "triton  ok in" in succeed(*ON_HOST, *check, TRITON_INTERPRET=1)


def test_the_quick_plan_leaves_out_no_loss_layout_or_dtype():
    quick, full = (cases.plan(Backend("cpu", CPU), quick) for quick in (True, False))
    for part in (lambda c: c.loss.name, lambda c: c.layout.name, lambda c: c.dtype):
        assert set(map(part, quick)) == set(map(part, full))
    assert len({case.name for case in full}) == len(full) > 10 * len(quick)


@pytest.mark.parametrize("amount", ["--full", "--quick"])
def test_it_takes_every_plan_and_every_form_of_gemm(amount, monkeypatch):
    plans, forms, grid_for, one_gemm = set(), set(), plan.grid_for, gemm._one_gemm

    def spy_on_plan(call, *others):
        grid = grid_for(call, *others)
        plans.update({call.keeps, ("rows", len(grid.rows) > 1), ("classes", len(grid.classes) > 1)})
        return grid

    def spy_on_gemm(a, b, out, start, alpha):
        kinds = {"mixed": out.dtype != a.dtype, "adding": start is out, "scaled": alpha != 1}
        kinds |= {"bias": start is not None and start is not out, "odd": out.shape[1] == 3}
        forms.update(kinds.items())
        return one_gemm(a, b, out, start, alpha)

    monkeypatch.setattr(plan, "grid_for", spy_on_plan)
    monkeypatch.setattr(gemm, "_one_gemm", spy_on_gemm)
    flags = ["--skip=sharded", amount] if amount == "--full" else [amount]
    with gpu_policy.policy("gpu"):
        assert main(["check", "--backend=cpu", "--match=linear", *flags]) == 0
    assert plans >= {*get_args(Keep), *itertools.product(("rows", "classes"), (False, True))}
    assert len(forms) == 10


def test_the_layouts_keep_their_strides_and_offsets():
    made = {
        layout.name: inputs.Inputs(layout, torch.bfloat16, CPU, False, False).logits()
        for layout in inputs.layouts(1)
    }
    assert made["misaligned"].data_ptr() % 16 == 2
    assert made["sliced classes"].stride() == (1024, 1)
    assert made["channels last"].is_contiguous(memory_format=torch.channels_last)


def spoil_gradient(monkeypatch, change):
    real = fused_ce.cross_entropy

    def spoilt(x, *arguments, **options):
        x.register_hook(change)
        return real(x, *arguments, **options)

    monkeypatch.setattr(fused_ce, "cross_entropy", spoilt)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "change",
    [
        lambda g: g * 1.03,
        lambda g: g.where(g.abs() > 2e-5, 0),
        lambda g: g.index_fill(1, torch.tensor([50256]), 0),
        lambda g: g.index_fill(1, torch.tensor([7]), torch.nan),
    ],
    ids=["scaled", "small elements lost", "tail unwritten", "NaN"],
)
def test_a_wrong_gradient_is_caught(monkeypatch, change, dtype):
    case = cases.Case(losses.PLAIN, inputs.layouts(1)[0], dtype)
    assert compare.mismatch(case, CPU) is None
    spoil_gradient(monkeypatch, change)
    assert compare.mismatch(case, CPU).startswith("gradient 0 ")


def test_a_mismatch_names_the_case_and_the_way_out(monkeypatch, capsys):
    real = fused_ce.cross_entropy
    monkeypatch.setattr(fused_ce, "cross_entropy", lambda *a, **k: real(*a, **k) + 1e-3)
    assert main(["check", "--backend=cpu", "--match=plain, odd rows"]) == 1
    report = capsys.readouterr().out
    assert "FAILED plain, odd rows, bfloat16: output 0 at () is" in report
    assert "cpu     WRONG. To avoid that backend, set FUSED_CE_BACKEND=torch" in report


def test_a_backend_that_raises_fails_and_is_soon_given_up(monkeypatch, capsys):
    monkeypatch.setattr(fused_ce, "cross_entropy", lambda *a, **k: 1 / 0)
    assert main(["check", "--backend=cpu"]) == 1
    assert capsys.readouterr().out.count("ZeroDivisionError") == 10


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a backend that is missing")
def test_nothing_checked_is_no_pass(capsys):
    assert main(["check", "--backend=cuda"]) == 1
    assert "torch sees no GPU" in capsys.readouterr().out
    for flags, words in (("--match=nothing", "no case"), ("--backend=gpu", "no backend 'gpu'")):
        with pytest.raises(SystemExit, match="2"):
            main(["check", flags])
        assert words in capsys.readouterr().err


GPUS_THAT_DO_NOT_WORK = """
import sys, torch
from fused_ce._cli import main
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 3
torch.cuda.get_device_name = lambda device: "AAB"[device.index]
torch.cuda.get_device_capability = lambda index: (9, 0)
print(main(["status", "--backend", "cuda", "cpu"]), main(["check", "--backend", "cuda"]))
"""


def test_the_status_covers_every_gpu_and_the_check_one_of_each_model():
    report = succeed(sys.executable, "-c", GPUS_THAT_DO_NOT_WORK)
    assert re.findall(r"cuda    missing on cuda:(\d)", report) == list("01202")
    assert report.count("cpu     ok") == 1
    assert report.endswith("0 1\n")


@pytest.mark.parametrize("part", ["output", "gradient"])
def test_a_confident_row_that_rounds_to_nothing_is_caught(monkeypatch, part):
    loss = next(loss for loss in losses.FROM_LOGITS if loss.has("confident"))
    case = cases.Case(loss, inputs.layouts(1)[1], "float32")
    assert compare.mismatch(case, CPU) is None
    if part == "output":
        real = fused_ce.cross_entropy
        monkeypatch.setattr(fused_ce, "cross_entropy", lambda *a, **k: real(*a, **k) + 1 - 1)
    else:
        spoil_gradient(monkeypatch, lambda g: g.where(g.abs() > 1e-12, 0))
    assert compare.mismatch(case, CPU).startswith(f"{part} 0 ")
