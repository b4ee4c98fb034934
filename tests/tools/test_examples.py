import subprocess
import sys

import pytest
import torch

import fused_ce
from examples import recommender, tiny_lm

from ..support.backends import operators_run


def test_the_built_in_model_learns_as_it_does_with_the_stock_loss():
    with operators_run() as names:
        curve = tiny_lm.train(fused_ce.CrossEntropyLoss(), 30)
    assert sum(name.endswith("_backward") for name in names) == 30
    assert curve == pytest.approx(tiny_lm.train(torch.nn.CrossEntropyLoss(), 30), rel=1e-4)
    assert curve[-1] < curve[0] / 2


def test_the_three_ways_to_fine_tune_give_one_curve():
    transformers = pytest.importorskip("transformers")
    from examples import distilgpt2

    config = transformers.GPT2Config(vocab_size=5000, n_embd=16, n_layer=1, n_head=2)
    batches, reports = list(torch.randint(5000, (3, 4, 32))), []
    for way in distilgpt2.WAYS:
        torch.manual_seed(0)
        reports.append(distilgpt2.train(transformers.GPT2LMHeadModel(config), way, batches))
    stock, *fused = reports
    for report in fused:
        assert report.curve == pytest.approx(stock.curve, rel=1e-5)
        assert report.peak_bytes < stock.peak_bytes


def test_the_tensor_parallel_head_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "examples.tensor_parallel"]
    assert "The curves match." in subprocess.check_output(command, text=True, timeout=300)


def test_the_recommender_learns_as_it_does_with_whole_logits():
    stock, fused = (recommender.run(4000, fused, steps=20) for fused in (False, True))
    for name in ("Recall@10", "NDCG@10", "MRR"):
        assert fused[name] == pytest.approx(stock[name], abs=0.01)
    assert fused["Recall@10"] > 0.1 and fused["step MiB"] < stock["step MiB"] / 2
