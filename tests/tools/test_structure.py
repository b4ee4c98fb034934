"""The rules that keep the Python layer easy to change, and safe against changes in torch."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fused_ce
from fused_ce import _compat

from ..support.transforms import TRANSFORMS

PACKAGE = Path(fused_ce.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
TOOLS = ("_cli", "_bench", "__main__")
# Each may import itself and what follows it.
LAYERS = [
    *("__main__", "_cli", "_bench", "_oracle", "__init__", "_pickles", "_patch", "integrations"),
    *("distributed", "_modules", "_linear", "_logits", "_parallel", "_options", "_kernels"),
    *("_saved", "_inplace", "_autograd", "_layout", "_device", "_compat"),
]


def layer_of(path):
    return path.parts[0].removesuffix(".py")


def test_imports_go_one_way():
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                for name in (name.partition(".")[0] for name in names):
                    name = name if name in LAYERS else "__init__"
                    assert LAYERS.index(name) >= LAYERS.index(layer_of(path)), (path, name)


def test_the_transformers_package_has_no_circle_of_imports():
    graph = {
        path.stem: {
            name
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.ImportFrom) and node.level == 1
            for name in ([node.module] if node.module else [alias.name for alias in node.names])
        }
        for path, source in SOURCES.items()
        if path.parent.name == "transformers"
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())[-1] == "__init__"


def imported(source):
    """The dotted parts of every module and name that the source imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]


def test_the_oracle_shares_no_code_with_the_product():
    packages = {next(filter(None, parts)) for parts in imported(SOURCES[Path("_oracle.py")])}
    assert packages - sys.stdlib_module_names == {"torch"}


def test_no_file_imports_a_test_file():
    files = list(Path(__file__).parents[1].rglob("*.py"))
    tests = {file.stem for file in files if file.stem.startswith("test_")}
    assert "test_structure" in tests
    for file in files:
        assert not any(tests.intersection(parts) for parts in imported(file.read_text())), file


def test_private_names_of_torch_are_in_one_file():
    private = re.compile(
        r"\b(torch|F|nn|dist|forward_ad)(\.\w+)*\._(?!_)|\._(base|version|cdata)\b"
    )
    for path, source in SOURCES.items():
        if layer_of(path) not in ("_compat", *TOOLS):
            assert not private.search(source), path


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_without_torchs_private_names_the_results_are_stocks(monkeypatch):
    assert not _compat.MISSING
    monkeypatch.setattr(_compat, "MISSING", ["torch._something"])
    for name, value in list(vars(_compat).items()):  # each that `_find` has found
        if callable(value) and "torch._C" in (getattr(value, "__module__", None) or ""):
            monkeypatch.setattr(_compat, name, lambda *arguments: None)
    x, target = 3 * torch.randn(3, 5, 2), torch.randint(5, (3, 2))

    def ours(x):
        linear = fused_ce.linear_cross_entropy(x.mT, torch.eye(5), target)
        return fused_ce.cross_entropy(x * 1, target, inplace_backward=inplace) + linear

    for name, transform in TRANSFORMS.items():
        inplace = "checkpoint" in name
        expected = transform(lambda x: 2 * F.cross_entropy(x, target), x)
        torch.testing.assert_close(transform(ours, x), expected, rtol=1e-4, atol=1e-5)
    assert "lacks torch._something" in fused_ce.explain(x, target).reason
    exported = torch.export.export(fused_ce.CrossEntropyLoss(), (x, target))
    assert "fused_ce." not in exported.graph_module.code
    with pytest.raises(RuntimeError, match="no good"):
        _compat.assert_on_device(torch.tensor(False), "no good")


def test_a_step_after_torch_has_lost_its_private_names():
    program = """
import torch
from torch import _C
del _C._is_any_autocast_enabled, _C._current_autograd_node, _C._storage_Use_Count
del _C._functorch.is_legacy_batchedtensor, torch._assert_async, torch.autograd._get_sequence_nr
del torch.distributed.distributed_c10d._resolve_process_group
import fused_ce
x, target = torch.randn(4, 5, requires_grad=True), torch.tensor([0, 1, -100, 4])
assert fused_ce.explain(x, target).backend == "torch"
ours = fused_ce.cross_entropy(x * 1, target, inplace_backward=True)
stock = torch.nn.functional.cross_entropy(x, target)
assert torch.allclose(*(torch.autograd.grad(loss, x)[0] for loss in (ours, stock)), atol=1e-6)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("extras", [{}, {"z_loss": 0.1}])
def test_the_fallbacks_survive_taking_torchs_place(monkeypatch, extras):
    x, target = torch.randn(3, 4).double(), torch.tensor([0, 3, 1])
    expected = F.cross_entropy(x, target) + extras.get("z_loss", 0) * x.logsumexp(1).square().mean()
    monkeypatch.setattr(F, "cross_entropy", fused_ce.cross_entropy)
    found = torch.func.grad_and_value(lambda x: F.cross_entropy(x, target, **extras))(x)[1]
    torch.testing.assert_close((F.cross_entropy(x, target, **extras), found), (expected, expected))
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(x, target[:2], **extras)
