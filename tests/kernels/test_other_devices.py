"""Devices with no kernel of ours, such as MPS and XPU, as far as the CPU can stand in for them."""

import sys
from unittest import mock

import pytest
import torch

import fused_ce
from fused_ce import _device
from fused_ce._kernels import backends as registry

from ..support import backends
from ..support.gpu_policy import launches
from ..support.heads import check_linear, check_stats, make_head
from ..support.oracle import check, make_logits, make_target


@pytest.fixture
def other_device():
    policy = mock.patch.dict(_device.POLICIES, cpu=_device._OTHER)
    with backends.rerouted(policy, backends.without_kernels()), fused_ce.use_backend("torch"):
        yield


def test_a_small_step_takes_few_operations(other_device):
    x = make_logits((128, 1000))
    target = make_target(x)
    check(x, target)
    with launches() as ran:
        torch.autograd.grad(fused_ce.cross_entropy(x.requires_grad_(), target), x)
    assert len(ran) <= 40


@pytest.mark.filterwarnings("ignore:.*overrid", "ignore:Warning only once")
def test_without_the_operators_that_mps_lacks(other_device):
    def lacking(*arguments, **keywords):
        raise NotImplementedError

    *head, target = make_head(dtype=torch.float16)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("_assert_async.msg", "frexp.Tensor_out"):
            library.impl(name, lacking, "CPU")
        check_linear(*head, target)
        check_stats(*head, target)
        with pytest.raises(RuntimeError, match="a target is out of bounds"):
            fused_ce.linear_cross_entropy(*head[:2], target + 77)


def test_windows_is_told_of_its_own_triton(monkeypatch):
    monkeypatch.setattr(registry, "_triton", mock.Mock(side_effect=ImportError("no triton")))
    with mock.patch.object(sys, "platform", "win32"):
        cause = registry.BACKENDS["triton"].probe(torch.device("cuda", 0))
    assert "`pip install triton-windows`" in cause
