"""PyTorch's own test inputs for these losses, read from the installed wheel."""

import pytest
import torch
import torch.nn.functional as F

import fused_ce

from ..support.backends import operators_run
from ..support.oracle import assert_within, wide

pytest.importorskip("expecttest", reason="torch's samples import it")
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def operator_infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == f"nn.functional.{name}"]


def module_info():
    from torch.testing._internal.common_modules import module_db

    return next(info for info in module_db if info.module_cls is torch.nn.CrossEntropyLoss)


def assert_same(ours, stock, args, kwargs):
    learners = [t for t in (*args, *kwargs.values()) if getattr(t, "requires_grad", False)]
    results = []
    for f in (ours, stock):
        loss = f(*args, **kwargs)
        results.append((loss, learners and torch.autograd.grad(loss.sum(), learners)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_operator_samples(device, dtype, requires_grad):
    samples = list(operator_infos("cross_entropy")[0].sample_inputs(device, dtype, requires_grad))
    assert len(samples) >= 21
    with operators_run() as ran:
        for s in samples:
            assert_same(fused_ce.cross_entropy, F.cross_entropy, (s.input, *s.args), s.kwargs)
    if not requires_grad:
        assert ran.count(f"{device}_forward") == (len(samples) if dtype == torch.float32 else 0)


def test_module_samples(device):
    info = module_info()
    samples = info.module_inputs_func(info, device, torch.float32, True, training=True)
    assert len(samples) >= 105
    with operators_run() as ran:
        for sample in samples:
            made, called = sample.constructor_input, sample.forward_input
            ours, stock = (
                c(*made.args, **made.kwargs) for c in (fused_ce.CrossEntropyLoss, info.module_cls)
            )
            assert_same(ours, stock, called.args, called.kwargs)
    assert f"{device}_backward" in ran


def test_error_samples():
    info = module_info()
    if info.module_error_inputs_func is None:
        pytest.skip("this release of torch has none")
    cases = info.module_error_inputs_func(info, "cpu", torch.float32, False, training=True)
    assert cases
    for case in cases:
        made, called = (
            case.module_error_input.constructor_input,
            case.module_error_input.forward_input,
        )
        with pytest.raises(case.error_type, match=case.error_regex):
            fused_ce.CrossEntropyLoss(*made.args, **made.kwargs)(*called.args, **called.kwargs)


@pytest.mark.filterwarnings("ignore:linear_cross_entropy")
@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no linear loss")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear_samples(device, dtype):
    """In 16 bits, those with `options` must be as near to float64 as torch's are."""
    infos = operator_infos("linear_cross_entropy")
    samples = [s for info in infos for s in info.sample_inputs(device, dtype, True)]
    assert samples

    def unchunked(*args, options=None, **kwargs):
        return F.linear_cross_entropy(*args, **kwargs)

    for s in samples:
        args = (s.input, *s.args)
        if dtype == torch.float32:
            assert_same(fused_ce.linear_cross_entropy, unchunked, args, s.kwargs)
        elif s.kwargs.get("options") is not None:
            exact = unchunked(*map(wide, args), **{k: wide(v) for k, v in s.kwargs.items()})
            ours, theirs = (
                f(*args, **s.kwargs)
                for f in (fused_ce.linear_cross_entropy, F.linear_cross_entropy)
            )
            assert ours.dtype == theirs.dtype
            theirs_error = (wide(theirs) - exact).abs().nan_to_num()
            assert_within(ours, exact, theirs_error + 1e-5 * exact.abs().nan_to_num() + 1e-6)
