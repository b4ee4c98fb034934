"""Which backend runs, what is said about it, and what happens when one is lost."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import fused_ce
from fused_ce import _compat, cross_entropy, explain, use_backend
from fused_ce._kernels import choice as _backends
from fused_ce._kernels import native
from fused_ce._kernels.backends import BACKENDS

from ..support.backends import forced, operators_run, skip_unless_cuda_can_be_built

X, T = torch.randn(3, 4), torch.tensor([0, 3, 1])


def python(*arguments, cwd=None, **environment):
    environment = {**os.environ, "TRITON_INTERPRET": "0", **environment}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    ("x", "target", "options", "backend", "words"),
    [
        (X, T, {}, "cpu", "first choice"),
        (X.T, T, {"dim": 0, "softcap": 3.0}, "cpu", "first choice"),
        (X, X.softmax(1), {}, "cpu", "first choice"),
        (X, T, {"reduction": "elementwise_mean"}, "cpu", "first choice"),
        (X, T, {"label_smoothing": torch.tensor(0.1), "z_loss": 0.1}, "cpu", "first choice"),
        (X, T, {"ignore_index": torch.tensor(3)}, "cpu", "first choice"),
        (X[0], T[:1], {}, "cpu", "first choice"),
        (X.double(), T, {}, "torch", "float64"),
        (X[:0], T[:0], {}, "torch", "empty"),
        (X, X.clone().requires_grad_(), {}, "torch", "no gradient for the target"),
        (X.to("meta"), T.to("meta"), {}, "torch", "meta"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_explain_names_the_backend_that_runs(x, target, options, backend, words):
    explanation = explain(x, target, **options)
    assert explanation.backend == backend
    assert words in explanation.reason
    with operators_run() as ran, mock.patch.object(_compat, "stock_cross_entropy") as stock:
        cross_entropy(x, target, **options)
    assert not stock.called
    assert set(ran) <= {"torch_forward"} if backend == "torch" else ran == ["cpu_forward"]


def test_use_backend_nests_restores_and_stays_in_its_thread(monkeypatch):
    with use_backend("torch"), ThreadPoolExecutor(1) as pool:
        with use_backend("cpu"):
            assert explain(X, T).backend == "cpu"
        assert explain(X, T).backend == "torch"
        assert pool.submit(explain, X, T).result().backend == "cpu"
    assert explain(X, T).backend == "cpu"
    monkeypatch.setenv("FUSED_CE_BACKEND", "torch")
    assert explain(X, T).backend == "torch"
    with use_backend("cpu"):
        assert explain(X, T).backend == "cpu"


def test_a_forced_backend_runs_or_raises(monkeypatch):
    with use_backend("cuda"), pytest.raises(RuntimeError, match="does not take cpu tensors"):
        cross_entropy(X, T)
    with use_backend("cpu"), pytest.raises(RuntimeError, match="float64"):
        cross_entropy(X.double(), T)
    with pytest.raises(ValueError, match="no backend 'gpu'"), use_backend("gpu"):
        pass
    monkeypatch.setenv("FUSED_CE_BACKEND", "fast")
    with pytest.raises(ValueError, match="no backend 'fast'"):
        cross_entropy(X, T)


def test_backward_uses_the_backend_that_forward_used():
    loss = cross_entropy(X.clone().requires_grad_(), T)
    assert type(loss.grad_fn).__name__ == "FusedLossBackward"
    with use_backend("torch"), operators_run() as ran:
        loss.backward()
    assert ran == ["cpu_backward"]


@pytest.mark.parametrize(("lost", "chosen"), [(["cuda"], "triton"), (["cuda", "triton"], "torch")])
def test_a_gpu_falls_back_in_order_and_warns_once(monkeypatch, lost, chosen):
    monkeypatch.setattr(_backends, "why_missing", lambda name, _: "gone." if name in lost else None)
    cuda = BACKENDS["cuda"]._replace(preferred_on=("cuda",))  # also on ROCm
    monkeypatch.setitem(BACKENDS, "cuda", cuda)
    _backends._search.cache_clear()
    with pytest.warns(UserWarning, match="The cuda backend is missing: gone") as warned:
        for _ in range(2):
            assert _backends.choose_for(torch.device("cuda", 7), torch.float32)[0] == chosen
    assert len(warned) == 1


def test_the_cuda_library_loads_and_a_gpu_that_it_cannot_use_gets_a_cure(monkeypatch):
    skip_unless_cuda_can_be_built()
    assert native.load("cuda") is None
    assert torch._C._dispatch_has_kernel_for_dispatch_key("fused_ce_cuda::forward", "CUDA")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (13, 0))
    assert "TORCH_CUDA_ARCH_LIST=13.0" in native.why_no_cuda(torch.cuda.device_count())


def test_the_report_and_the_instruction_set_switch():
    report = python("-m", "fused_ce", FUSED_CE_CPU_ISA="baseline").stdout
    assert "cpu     ok on the CPU with baseline" in report
    assert all(f"\n{name} " in report for name in ("cuda", "triton", "torch"))


USE_TWICE = """
import sys, torch, fused_ce
for _ in range(2):
    print(fused_ce.cross_entropy(torch.zeros(1, 1), torch.tensor([0])).item())
print(fused_ce.explain(torch.zeros(1, 1), torch.tensor([0])).backend)
print(sorted({"triton", "transformers", "torch._dynamo"} & set(sys.modules)))
"""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other", "pip install -e ."),
        ("_cpu.missing", "not built: no g++"),
        ("_cpu.abi3.so", "does not load"),
    ],
)
def test_a_lost_library_warns_once_and_the_loss_still_works(tmp_path, name, words):
    ignore = shutil.ignore_patterns("*.so", "*.missing")
    shutil.copytree(Path(fused_ce.__file__).parent, tmp_path / "fused_ce", ignore=ignore)
    (tmp_path / "fused_ce" / name).write_text("no g++")
    done = python("-W", "always", "-c", USE_TWICE, cwd=tmp_path)
    assert done.stdout.split() == ["0.0", "0.0", "torch", "[]"]
    assert done.stderr.count("fused_ce is using its torch backend") == 1
    assert words in done.stderr


@pytest.mark.parametrize(
    ("shape", "dtype", "in_blocks"),
    [
        ((256, 1024), torch.float64, False),
        ((257, 1024), torch.float64, True),
        ((128, 16), torch.float32, False),
        ((128, 17), torch.float32, True),
    ],
)
def test_the_torch_backend_takes_few_logits_whole_if_that_is_accurate(shape, dtype, in_blocks):
    x, target = torch.randn(shape, dtype=dtype), torch.randint(shape[1], shape[:1])
    with forced("torch-whole"), operators_run() as ran:
        loss = cross_entropy(x, target)
    assert ran == ["torch_forward"] * in_blocks
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x, target))
