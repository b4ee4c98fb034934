"""Each way to carry a linear loss from forward to backward, and each way to multiply."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_ce
from fused_ce import (
    _compat,
    _device,
    _oracle,
    linear_cross_entropy,
    linear_kl_div,
    linear_token_stats,
)
from fused_ce._linear import gemm, operators

from ..support import gpu_policy
from ..support.gpu_policy import profiled
from ..support.heads import check_kl, check_linear, check_stats, make_head, several
from ..support.oracle import DTYPES, assert_relative_norm, wide

FEW, MANY = 6, 40  # rows, for 8 features
LOSSES = {
    "mean": linear_cross_entropy,
    "none": lambda *x: linear_cross_entropy(*x, reduction="none").square().sum(),
    "log_prob": lambda *x: linear_token_stats(*x).log_prob.square().sum(),
    "entropy": lambda *x: linear_token_stats(*x).entropy.sum(),
    "divergence": lambda h, w, t: linear_kl_div(h, w, h.flip(0), w, mask=t >= 0),
}


@pytest.mark.parametrize("policy", gpu_policy.POLICIES)
@pytest.mark.parametrize("dtype", [*DTYPES, "autocast"])
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_odd_classes_in_small_tiles(policy, dtype, rows):
    """With no least size for a temporary, every GEMM that can be cut is."""
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == "autocast")
    options = {"precision": torch.bfloat16} if dtype == "autocast" else {}
    dtype = torch.float32 if dtype == "autocast" else dtype
    hidden, weight, bias, target = make_head((rows,), 8, 2051, dtype)
    target[2] = 2049  # among the odd classes
    teacher = make_head((rows,), 5, 2051, dtype)[:3]
    with gpu_policy.policy(policy, least_scratch_bytes=0), autocast:
        check_linear(hidden, weight, bias, target, scale=0.3, **options)
        check_linear(hidden, weight, None, target, logits_dtype=torch.float32, **options)
        check_linear(hidden, weight.detach(), None, target, reduction="none", **options)
        check_stats(hidden, weight, bias, several(target, 2051), **options)
        check_stats(hidden, weight.detach(), bias.detach(), target, uses=[0, 2], **options)
        check_kl((hidden, weight, bias), teacher, beta=0.5, reduction="none", **options)


@pytest.mark.parametrize("policy", ["cpu", "native cpu", "gpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(70, 300, 9), (9, 70, 300), (300, 9, 70), (3, 0, 5), (1, 9, 70)])
def test_a_product_is_rounded_once(policy, dtype, shape):
    m, k, n = shape
    a, b, row = (torch.randn(size).to(dtype) for size in ((m, k), (k, n), (n,)))
    for out_dtype in (dtype, torch.float32):
        for start, alpha in ((None, 1.0), (row, 1.0), ("out", 0.3), (None, torch.tensor(0.3))):
            out = torch.randn(m, n).to(out_dtype)
            start = out if isinstance(start, str) else start
            expected = wide(alpha) * (wide(a) @ wide(b)) + (0 if start is None else wide(start))
            with gpu_policy.policy(policy):
                gemm.multiply(a, b, out, 4096, start=start, alpha=alpha)
            assert_relative_norm(out, expected, max(1e-6, torch.finfo(out_dtype).eps / 3))


@pytest.mark.parametrize("policy", ["cpu", "native cpu", "gpu"])
@pytest.mark.parametrize("rows", [48, 400])
def test_a_bfloat16_weight_gradient_has_little_error_beyond_its_own_rounding(policy, rows):
    """Flat logits and an awkward factor, so that no other error hides that of the GEMM."""
    hidden, weight, _, target = make_head((rows,), 32, 500, torch.bfloat16)
    weight = (weight.detach() / 64).requires_grad_()
    weight64 = wide(weight).requires_grad_()
    _oracle.linear_cross_entropy(wide(hidden), weight64, target).mul(0.37).backward()
    with gpu_policy.policy(policy):
        linear_cross_entropy(hidden, weight, target, out_dtype=torch.float32).mul(0.37).backward()
    rounding = (wide(weight64.grad.bfloat16()) - weight64.grad).norm()
    roundings = 3 if (policy, rows) == ("native cpu", 400) else 2  # there, a chunk's product too
    assert (wide(weight.grad) - weight64.grad).norm() <= 1.2 * roundings**0.5 * rounding


@pytest.mark.parametrize(
    ("has", "limit", "bfloat16", "float16"),
    [
        ("", None, False, False),  # AVX-512 alone, on which oneDNN emulates them
        ("avx512_bf16", None, True, False),
        ("avx512_bf16 amx_fp16", None, True, True),
        ("avx512_bf16 amx_fp16", "AVX512_CORE_AMX", True, False),
        ("avx512_bf16", "avx512_core_bf16", True, False),
        ("avx512_bf16", "AVX512_CORE_VNNI", False, False),
        ("avx512_bf16", "AVX2", False, False),
    ],
)
def test_which_cpus_multiply_16_bits(monkeypatch, request, has, limit, bfloat16, float16):
    monkeypatch.setattr(_device.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(_compat, "onednn_takes", lambda dtype: True)
    monkeypatch.setattr(_compat, "cpu_has", has.split().__contains__)
    monkeypatch.setattr(_device.os, "environ", {"ONEDNN_MAX_CPU_ISA": limit} if limit else {})
    _device._onednn_multiplies.cache_clear()
    request.addfinalizer(_device._onednn_multiplies.cache_clear)
    is_native = _device.POLICIES["cpu"].has_native_gemm
    assert (is_native(torch.bfloat16), is_native(torch.float16)) == (bfloat16, float16)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert not is_native(torch.bfloat16)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_a_second_backward_and_hooks_give_the_same_gradients(name, frozen, rows):
    hidden, weight, _, target = make_head((rows,))
    tensors = (hidden, weight.requires_grad_(not frozen), target)
    leaves = tensors[: 2 - frozen]
    loss = LOSSES[name](*tensors)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    expected = [x.clone() for x in first]
    assert_close(torch.autograd.grad(loss, leaves), expected)
    assert_close(first, expected, rtol=0, atol=0)
    with torch.autograd.graph.save_on_cpu():
        offloaded = LOSSES[name](*tensors)
    for loss in (offloaded, checkpoint(LOSSES[name], *tensors, use_reentrant=False)):
        assert_close(torch.autograd.grad(loss, leaves), expected)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("rows", "frozen"), [(FEW, False), (MANY, False), (MANY, True)])
def test_compiled(name, rows, frozen):
    hidden, weight, _, target = make_head((rows,), dtype=torch.bfloat16)
    tensors = (hidden, weight.requires_grad_(not frozen), target)
    torch.compiler.reset()
    results = []
    for loss_of in (LOSSES[name], torch.compile(LOSSES[name], backend="aot_eager", fullgraph=True)):
        loss = loss_of(*tensors)
        results.append((loss, *torch.autograd.grad(3 * loss, tensors[: 2 - frozen])))
    # Compiled, the factor of 3 may come after the logits' gradient is rounded, and not before.
    for compiled, eager in zip(*results[::-1], strict=True):
        assert_relative_norm(compiled, wide(eager), torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("name", ["mean", "log_prob", "divergence"])
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_opcheck(name, rows):
    hidden, weight, _, target = make_head((rows,), dtype=torch.float16)
    forward, backward = operators.forward.operator, operators.backward.operator
    with (
        mock.patch.object(forward, "default", wraps=forward.default) as of_forward,
        mock.patch.object(backward, "default", wraps=backward.default) as of_backward,
    ):
        loss = LOSSES[name](hidden, weight, target.abs() % 77)
        loss.backward(retain_graph=True)
        loss.backward()  # the first may overwrite held logits, which no compiled graph asks for
    for operator, spy in ((forward, of_forward), (backward, of_backward)):
        arguments = [x.detach() if torch.is_tensor(x) else x for x in spy.call_args.args]
        torch.library.opcheck(operator.overloads.default, arguments)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("rows", [FEW, MANY])
@pytest.mark.parametrize("changed", range(3))
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_backward_that_reads_a_changed_operand_says_so(name, rows, changed, hooks):
    hidden, weight, _, target = make_head((rows,))
    tensors = (hidden * 1, weight * 1, target)
    expected = torch.autograd.grad(LOSSES[name](hidden, weight, target), (hidden, weight))
    with hooks():
        loss = LOSSES[name](*tensors)
    tensors[changed].mul_(0)
    for _ in range(2):  # the second computes the logits again
        try:
            found = torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
        except RuntimeError as error:
            assert changed == 1 and "modified by an inplace operation" in str(error)
            return
        assert_close(found, expected)
    assert changed != 1


@pytest.mark.parametrize("rows", [FEW, MANY])
def test_with_few_rows_unreduced_results_cost_three_gemms(rows):
    hidden, weight, _, target = make_head((rows,))
    for name in ("none", "log_prob", "entropy"):
        with profiled() as seen:
            LOSSES[name](hidden, weight, target).backward()
        assert len(seen.gemms) == (3 if rows == FEW else 4)


@pytest.mark.parametrize("rows", [FEW, MANY])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_the_flop_counter_sees_every_gemm(name, frozen, rows):
    hidden, weight, _, target = make_head((rows,))
    tensors = (hidden, weight.requires_grad_(not frozen), target % 77)
    with FlopCounterMode(display=False) as counter, profiled() as seen:
        LOSSES[name](*tensors).backward()
    assert counter.get_total_flops() == len(seen.gemms) * 2 * rows * 8 * 77 > 0


@pytest.mark.parametrize("rows", [FEW, MANY])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_confident_rows(backend, dtype, frozen, rows):
    """Each target leads by 30 nats. The logits are exact in every dtype."""
    target = torch.arange(rows, device=backend.device) % 8
    weight = torch.eye(77, 8, dtype=dtype, device=backend.device).requires_grad_(not frozen)
    hidden = (30 * weight.detach()[target]).requires_grad_()
    others = torch.full((rows,), 76 * math.exp(-30), device=backend.device)
    among = torch.stack([target + 9, target, target * 0 - 100, target], 1)
    wide_loss = {"out_dtype": torch.float32, "chunk_size": MANY}  # so the loop runs
    for values, share in (
        (linear_cross_entropy(hidden, weight, target, reduction="none", **wide_loss), 1),
        (
            linear_cross_entropy(hidden, weight, target, reduction="sum", **wide_loss) / rows,
            1 / rows,
        ),
        (-linear_token_stats(hidden, weight, target).log_prob, 1),
        (-linear_token_stats(hidden, weight, among).log_prob[:, 1::2].mean(1), 1),
    ):
        assert_close(values.expand(rows), others, rtol=3e-5, atol=0)
        (gradient,) = torch.autograd.grad(values.sum(), hidden)
        own = gradient.gather(1, target[:, None])[:, 0].float()
        assert_close(own, -share * others, rtol=max(3e-5, torch.finfo(dtype).eps), atol=0)


@pytest.mark.parametrize("policy", ["cpu", "gpu capturing"])
@pytest.mark.parametrize("features", [4, 16])  # many rows, and few
@pytest.mark.parametrize("name", ["sample_weight", "none", "log_prob", "frozen", "divergence"])
def test_float16_rows_of_very_different_weight(name, features, policy):
    hidden, weight, _, _ = make_head((32,), features, 5000, torch.float16)
    hidden = (hidden.detach() / 8).requires_grad_()
    weight = (weight.detach() / 4).requires_grad_(name != "frozen")
    target, upstream = torch.arange(32), torch.tensor([3e4] + [0.03] * 31)

    def gradients(api, hidden, weight):
        if name == "sample_weight":
            loss = api.linear_cross_entropy(
                hidden, weight, target, sample_weight=upstream, reduction="sum"
            )
        elif name == "none":
            loss = api.linear_cross_entropy(hidden, weight, target, reduction="none") * upstream
        elif name == "divergence":
            teacher = (16 * hidden.detach().flip(0), weight.detach())
            loss = api.linear_kl_div(hidden, weight, *teacher, reduction="none") * upstream
        else:
            loss = api.linear_token_stats(hidden, weight, target).log_prob * upstream
        return torch.autograd.grad(loss.sum(), [x for x in (hidden, weight) if x.requires_grad])

    with gpu_policy.policy(policy):
        found = gradients(fused_ce, hidden, weight)
    exact = gradients(_oracle, *(wide(x).requires_grad_(x.requires_grad) for x in (hidden, weight)))
    for ours, expected in zip(found, exact, strict=True):
        errors = (wide(ours) - expected).norm(dim=1) / expected.norm(dim=1)
        # In some rows of a divergence's weight gradient, the two sides cancel.
        assert errors.quantile(0.9 if name == "divergence" and len(errors) > 32 else 1) < 3e-3


@pytest.mark.parametrize("rows", [FEW, MANY])
@pytest.mark.parametrize("dtype", DTYPES)
def test_sample_weights_that_are_all_zero_give_zero_gradients(dtype, rows):
    *head, target = make_head((rows,), dtype=dtype)
    options = {"linear_bias": head[2], "sample_weight": torch.zeros(rows)}
    loss = linear_cross_entropy(*head[:2], target, **options)
    assert loss.isnan() and not any(x.any() for x in torch.autograd.grad(loss, head))


def test_a_sample_weight_that_needs_a_gradient_is_refused():
    hidden, weight, _, target = make_head()
    with pytest.raises(ValueError, match="detach"):
        linear_cross_entropy(hidden, weight, target, sample_weight=hidden[..., 0].exp())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_a_teacher_from_inference_mode(reduction, rows):
    hidden, weight, _, target = make_head((rows,))
    teacher = [x.detach() for x in make_head((rows,), 5)[:3]] + [target >= 0]
    with torch.inference_mode():
        inferred = [x.clone() for x in teacher]
    results = []
    for states, head, bias, mask in (teacher, inferred):
        options = {"target_bias": bias, "mask": mask, "reduction": reduction}
        loss = linear_kl_div(hidden, weight, states, head, **options).sum()
        twice = [torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in range(2)]
        results.append((loss, twice))
    assert_close(*results)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("rows", [FEW, MANY])
@pytest.mark.parametrize("changed", range(3))
def test_an_operand_from_inference_mode_may_change_before_backward(name, rows, changed):
    hidden, weight, _, target = make_head((rows,))
    tensors, leaf = [hidden, weight, target], weight if changed == 0 else hidden
    expected = torch.autograd.grad(LOSSES[name](*tensors), leaf)
    with torch.inference_mode():
        tensors[changed] = tensors[changed].clone()
    loss = LOSSES[name](*tensors)
    with torch.inference_mode():
        tensors[changed].copy_(tensors[changed].roll(1, 0))
    assert_close(torch.autograd.grad(loss, leaf), expected)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("create_graph", [False, True])
@gpu_policy.policy("cpu", copies_on_write=False)
def test_a_changed_teacher_from_inference_mode_is_reported_if_it_is_read(beta, create_graph):
    hidden, weight, _, target = make_head((MANY,))
    with torch.inference_mode():
        teacher = weight.flip(0)
    loss = linear_kl_div(hidden, weight, hidden, teacher, beta=beta, mask=target >= 0)
    first = torch.autograd.grad(loss, hidden, retain_graph=True)
    how = {"retain_graph": True, "create_graph": create_graph}
    assert_close(torch.autograd.grad(loss, hidden, **how), first)
    with torch.inference_mode():
        teacher.lerp_(weight, 0.001)
    with pytest.raises(RuntimeError, match="has been modified"):
        torch.autograd.grad(loss, hidden, **how)


def test_compiled_autograd_leaves_held_logits_for_a_second_backward():
    hidden, weight, _, target = make_head((FEW,))
    expected = torch.autograd.grad(2 * LOSSES["none"](hidden, weight, target), weight)
    loss = LOSSES["none"](hidden, weight, target)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward(retain_graph=True)
    loss.backward()
    assert_close(weight.grad, expected[0])


@pytest.mark.parametrize("name", ["mean", "log_prob"])
@pytest.mark.parametrize("rows", [FEW, MANY])
def test_a_step_that_make_fx_traced_runs_on_other_values(name, rows):
    def step(hidden, weight, target, scale):
        return torch.autograd.grad(LOSSES[name](hidden, weight, target) * scale, (hidden, weight))

    def operands():
        hidden, weight, _, target = make_head((rows,))
        return hidden, weight, target, torch.rand(())

    traced, others = make_fx(step)(*operands()), operands()
    assert_close(traced(*others), step(*others))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_times_zero_gives_no_gemm_that_factor(dtype):
    hidden, weight, _, target = make_head((FEW,), dtype=dtype)
    with gpu_policy.policy("native cpu"), mock.patch("torch.addmm", wraps=torch.addmm) as addmm:
        linear_cross_entropy(hidden, weight, target).mul(0).backward()
    assert all(call.kwargs["alpha"] for call in addmm.call_args_list)
    assert not hidden.grad.any() and not weight.grad.any()


def test_the_temperature_comes_after_the_cap():
    hidden, weight, _, target = make_head()
    found = linear_token_stats(hidden, weight, target, softcap=3.0, temperature=0.7).log_prob
    logits = 3 * (hidden @ weight.T / 3).tanh() / 0.7
    assert_close(found, -F.cross_entropy(logits.mT, target, reduction="none"))


@pytest.mark.parametrize("rows", [FEW, MANY])
def test_the_logits_are_the_same_with_and_without_gradients(rows):
    """A policy's ratio to itself must be exactly 1."""
    hidden, weight, _, target = make_head((rows,), 8, 2051, torch.bfloat16)
    with gpu_policy.policy("cpu", least_scratch_bytes=0), profiled() as seen:
        trained = linear_token_stats(hidden, weight, target)
    with gpu_policy.policy("cpu", least_scratch_bytes=0), profiled() as again, torch.no_grad():
        assert_close(linear_token_stats(hidden, weight, target), trained, rtol=0, atol=0)
    assert seen.gemms == again.gemms
