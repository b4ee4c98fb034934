"""What users stored with each release opens, and gives that release's results."""

import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fused_ce
from fused_ce._bench import report
from fused_ce._kernels import tuning
from fused_ce.integrations.transformers import unfuse

from ..support import cuda_host
from ..support.backends import operators_run
from ..support.trainers import assert_unfused

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/results.pt")]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def stored(*patterns):
    paths = sorted(path for each in RELEASES for name in patterns for path in each.glob(name))
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}"
    )


def load(release, name):
    return torch.load(release / f"{name}.pt", weights_only=False)


def assert_step(release, name, loss, learner):
    assert_close((loss, *torch.autograd.grad(loss, learner)), load(release, "results")[name])


@stored("loss.pt", "hook.pt", "learnt.pt")
def test_losses_from_logits(path):
    release, name = path.parent, path.stem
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


@stored("model*.pt")
def test_a_fused_model(path):
    release, name = path.parent, path.stem
    # The pickle also holds internals of the transformers that wrote it, which older ones lack.
    pytest.importorskip("transformers", minversion="5.27")
    *_, target = load(release, "results")["inputs"]
    model = load(release, name)
    with operators_run() as ran:
        output = model(input_ids=target.clamp(min=0), labels=target)
    assert (output.logits is None) == (name != "model_fused_loss")
    assert "cpu_forward" in " ".join(ran)
    learner = [p for p in model.parameters() if p.requires_grad][-1]
    assert_step(release, name, output.loss, learner)
    again = pickle.loads(pickle.dumps(model))
    assert_close(again(input_ids=target.clamp(min=0), labels=target).loss, output.loss)
    assert ("label_smoothing" in repr(again)) == (name != "model_masked")
    assert_unfused(unfuse(model))


def test_the_private_names_that_a_fused_model_held():
    """In a process that has not imported fused_ce. No stored model here holds the loss's class."""
    program = r"""
import pickle, torch
for name in "_tracing CrossEntropyLoss", "_deferred DeferringLinear", "_bypass BypassWatch":
    module, member = name.split()
    assert callable(pickle.loads(f"cfused_ce.integrations.{module}\n{member}\n.".encode()))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@stored("patched.pt")
def test_torchs_name_as_it_was_under_the_patch(path):
    logits, _, target = load(path.parent, "results")["inputs"]
    expected = torch.nn.functional.cross_entropy(logits.mT, target)
    assert_close(load(path.parent, "patched")(logits.mT, target), expected)


@stored("launch-host.json")
def test_a_launch_table(path, monkeypatch):
    cuda_host.load()
    monkeypatch.setattr(tuning, "path", lambda device: path)
    try:
        loaded = tuning.load.__wrapped__("cuda_host", torch.device("cpu"))
    finally:
        for dtype in tuning.DTYPES:
            tuning.set_table("cuda_host", torch.device("cpu"), dtype, [])
    assert loaded.source == path
    assert loaded.tables == json.loads(path.read_text())["tables"]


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


def test_public_names_can_be_pickled_and_inspected():
    for member in (x for name in fused_ce.__all__ if callable(x := getattr(fused_ce, name))):
        assert pickle.loads(pickle.dumps(member)) is member
        assert member.__name__ in inspect.getsource(member)


def test_a_benchmark_run(release):
    run = report.load(release / "benchmark.json")
    text = report.table(run)
    assert run["cases"]
    assert all(case["name"] in text for case in run["cases"])
