"""What users stored with each release opens, and gives that release's results."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fused_ce
from fused_ce._bench import report

from .backends import operators_run

RELEASES = [path.parent for path in Path(__file__).parent.glob("released/*/results.pt")]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def load(release, name):
    return torch.load(release / f"{name}.pt", weights_only=False)


def assert_step(release, name, loss, learner):
    assert_close((loss, *torch.autograd.grad(loss, learner)), load(release, "results")[name])


@pytest.mark.parametrize("name", ["loss", "hook"])
def test_losses_from_logits(release, name):
    logits, _, target = load(release, "results")["inputs"]
    function = load(release, name)
    assert_step(release, name, function(logits.requires_grad_(), target), logits)
    assert "z_loss=0.01" in repr(function)


def test_the_linear_module(release):
    _, hidden, target = load(release, "results")["inputs"]
    module = load(release, "linear")
    assert_step(release, "linear", module(hidden, target), module.linear.weight)
    assert "chunk_size=3" in repr(module)


def test_state_dicts(release):
    modules = {
        "loss": fused_ce.CrossEntropyLoss(torch.ones(11)),
        "linear": fused_ce.LinearCrossEntropyLoss(4, 11, bias=True, weight=torch.ones(11)),
    }
    for name, state in load(release, "state_dicts").items():
        modules[name].load_state_dict(state)
        assert_close(modules[name].state_dict(), load(release, name).state_dict())


def test_token_stats(release):
    logits, _, target = load(release, "results")["inputs"]
    stats = load(release, "token_stats")
    assert type(stats) is fused_ce.TokenStats
    assert_close(stats, fused_ce.token_stats(logits, target))


def test_a_model_with_a_fused_head(release):
    # The pickle also holds internals of the transformers that wrote it, which older ones lack.
    pytest.importorskip("transformers", minversion="5.27")
    *_, target = load(release, "results")["inputs"]
    model = load(release, "model")
    with operators_run() as ran:
        output = model(target.clamp(min=0), labels=target)
    assert output.logits is None
    assert "cpu_forward" in " ".join(ran)
    assert_step(release, "model", output.loss, model.lm_head.weight)


def test_functions_and_classes_that_a_pickled_module_may_hold(release):
    """In a process that has not imported fused_ce, as unpickling then has to."""
    program = f"""
import torch
names = torch.load({str(release / "names.pt")!r}, weights_only=False)
import fused_ce
public = vars(fused_ce.distributed) | vars(fused_ce)
assert len(names) >= 12 and all(found is public[name] for name, found in names.items())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert load(release, "explanation").backend == "cpu"


def test_new_pickles_hold_only_public_names():
    members = [x for name in fused_ce.__all__ if callable(x := getattr(fused_ce, name))]
    assert b"fused_ce._" not in pickle.dumps(members)


def test_a_benchmark_run(release):
    run = report.load(release / "benchmark.json")
    text = report.table(run)
    assert run["cases"]
    assert all(case["name"] in text for case in run["cases"])
