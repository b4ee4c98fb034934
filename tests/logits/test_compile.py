"""torch.compile(fullgraph=True) runs our kernels, and gives what eager mode gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import fused_ce
from fused_ce import cross_entropy, kl_div_with_logits, linear_cross_entropy, token_stats
from fused_ce._kernels.library import Operator
from fused_ce.integrations.transformers import causal_lm_loss

from ..support import backends
from ..support.backends import always_in_blocks, operators_run, rerouted
from ..support.oracle import make_logits, make_probabilities, make_target


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def run(f, x, *rest):
    x = x.detach().requires_grad_()
    rest = [t.detach().requires_grad_() if t.requires_grad else t for t in rest]
    loss = f(x, *rest)
    learners = [t for t in (x, *rest) if t.requires_grad]
    return loss.detach().clone(), torch.autograd.grad((loss * 1.5).sum(), learners)


def assert_compiled_matches(compiled, f, backend, *inputs):
    run(compiled, *inputs)
    with operators_run() as ran:
        found = run(compiled, *inputs)
    assert f"{backend}_forward" in ran
    assert_close(found, run(f, *inputs))
    return ran


EXTRAS = {"logit_scale": 0.5, "softcap": 9.0, "z_loss": 0.01, "out_dtype": torch.float32}
HINTS = {"inplace_backward": True, "expected_grad": 1.0}
# Each takes (2, 6, 9) logits and (2, 6) targets.
CALLS = {
    "rows": lambda x, t: cross_entropy(x.flatten(0, 1), t.flatten()),
    "module": fused_ce.CrossEntropyLoss(dim=-1, label_smoothing=0.1, reduction="none"),
    "function class": lambda x, t: fused_ce.FusedCrossEntropyFunction.apply(x[0], t[0]),
    "planes": lambda x, t: cross_entropy(x.mT.contiguous(), t, x.detach()[0, 0].abs()),
    "causal slice": lambda x, t: cross_entropy(x[:, :-1], t[:, 1:], dim=-1, **EXTRAS, **HINTS),
    "denominator": lambda x, t: cross_entropy(x, t, dim=-1, denominator=(t >= 0).sum()),
    "probabilities": lambda x, t: cross_entropy(x, x.detach().flip(1).softmax(1)),
    "token stats": lambda x, t: sum(token_stats(x, t, softcap=5.0)),
    "divergence": lambda x, t: kl_div_with_logits(x, x.detach().flip(1), temperature=2.0),
    "learning teacher": lambda x, t: kl_div_with_logits(x, x.flip(1)),
    "sample weights": lambda x, t: cross_entropy(x, t, dim=-1, sample_weight=t.abs() % 3),
    "several targets": lambda x, t: token_stats(x, torch.stack([t, t.flip(0), t], -1)).log_prob,
    "jensen-shannon": lambda x, t: kl_div_with_logits(x, x.flip(1), beta=0.3, mask=t >= 0),
    "transformers": lambda x, t: causal_lm_loss(x.bfloat16(), t, 9, num_items_in_batch=7),
}


compiles_once = torch._dynamo.config.patch(error_on_recompile=True)


@pytest.mark.parametrize("call", CALLS)
@compiles_once
def test_one_graph_for_every_size(device, call):
    compiled = torch.compile(CALLS[call], fullgraph=True, dynamic=True)
    for shape in ((2, 6, 9), (3, 5, 9)):
        x = make_logits(shape, device=device)
        ran = assert_compiled_matches(compiled, CALLS[call], device, x, make_target(x, -1))
        assert f"{device}_backward" in ran


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_static_shapes_under_autocast(device, mode):
    def f(x, weight, target):
        with torch.autocast(device, torch.bfloat16):
            return cross_entropy(torch.nn.functional.conv2d(x, weight), target)

    compiled = torch.compile(f, fullgraph=True, mode=mode)
    for _ in range(4):
        x = torch.randn(2, 3, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
        inputs = (x, torch.randn(5, 3, 1, 1, device=device))
        inputs += (make_probabilities(torch.empty(2, 5, 8, 8, device=device)),)
        assert_close(run(compiled, *inputs), run(f, *inputs), rtol=2e-2, atol=1e-3)
    if mode == "default":
        with operators_run() as ran:
            run(compiled, *inputs)
        assert [x for x in ran if x != "own"] == [f"{device}_forward", f"{device}_backward"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@compiles_once
def test_the_linear_loss(device, reduction):
    def f(x, weight, bias, target):
        options = {"reduction": reduction, "chunk_size": 4 if reduction == "mean" else None}
        return linear_cross_entropy(x, weight, target, linear_bias=bias, **options, **EXTRAS)

    compiled = torch.compile(f, fullgraph=True, dynamic=True)
    weight, bias = (torch.randn(shape, device=device).requires_grad_() for shape in ((11, 6), 11))
    for shape in ((2, 9, 6), (3, 7, 6)):  # few rows would take another graph
        x = torch.randn(shape, device=device)
        assert_compiled_matches(compiled, f, device, x, weight, bias, make_target(x, -1))


def test_a_graph_break_inside_the_linear_loss(monkeypatch):
    """Then forward is compiled as a frame of its own, and backward is not."""
    from fused_ce._linear import autograd

    monkeypatch.setattr(autograd, "_backward", torch.compiler.disable(autograd._backward))
    x, weight = torch.randn(40, 6, requires_grad=True), torch.randn(9, 6)
    target = make_target(x)
    expected = torch.autograd.grad(3 * linear_cross_entropy(x, weight, target), x)
    loss = 3 * torch.compile(linear_cross_entropy, backend="eager")(x, weight, target)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("call", CALLS)
def test_a_graph_break_at_the_operators(monkeypatch, call, backend):
    """Then each function on the way there is compiled as a frame of its own."""
    x = make_logits((2, 6, 9))
    target = make_target(x, -1)
    with fused_ce.use_backend(backend):
        expected = run(CALLS[call], x, target)
        monkeypatch.setattr(Operator, "__call__", torch.compiler.disable(Operator.__call__))
        assert_close(run(torch.compile(CALLS[call], backend="eager"), x, target), expected)


def test_options_that_break_the_graph():
    def f(x, target):
        tensors = {"ignore_index": target[0], "label_smoothing": x.new_tensor(0.1)}
        return cross_entropy(x, target, size_average=False, **tensors, **HINTS)

    x = make_logits((6, 9))
    inputs = x, make_target(x).clamp(min=0)
    with pytest.warns(UserWarning, match="size_average"):
        assert_close(run(torch.compile(f, backend="eager"), *inputs), run(f, *inputs))


def linear_stats(x, weight, target):
    targets = torch.stack([target, target.flip(0)], -1)
    stats = fused_ce.linear_token_stats(x, weight, targets, softcap=9.0)
    return stats.log_prob.sum(-1) + stats.entropy * weight.requires_grad


def linear_divergence(x, weight, target):
    with torch.autocast(x.device.type, torch.bfloat16):
        options = {"beta": 0.5, "mask": target >= 0, "logits_dtype": torch.float32}
        return fused_ce.linear_kl_div(x, weight, x.flip(0), weight, **options)


@pytest.mark.parametrize(
    ("f", "learns"), [(linear_stats, True), (linear_stats, False), (linear_divergence, True)]
)
@compiles_once
@rerouted(always_in_blocks())  # so small an eager call would round its gradients otherwise
def test_the_other_losses_from_hidden_states(device, f, learns):
    compiled = torch.compile(f, fullgraph=True, dynamic=True)
    weight = torch.randn(11, 6, device=device, requires_grad=learns)
    for shape in ((4, 9, 6), (5, 7, 6)):  # few rows would take another graph
        x = torch.randn(shape, device=device)
        assert_compiled_matches(compiled, f, device, x, weight, make_target(x, -1))


# Each takes (6, 9) logits, their targets, and a whole number from 5 up.
VARYING = {
    "denominator": lambda x, t, n: cross_entropy(x, t, denominator=n),
    "ignore_index": lambda x, t, n: cross_entropy(x, t.clamp(min=0), ignore_index=n),
    "hook": lambda x, t, n: causal_lm_loss(x[None], t[None], num_items_in_batch=n),
    "linear": lambda x, t, n: linear_cross_entropy(x, x.T @ x, t, denominator=n, chunk_size=n),
}
# The same with a real number below 1.
VARYING_REALS = {
    "loss": lambda x, t, r: cross_entropy(
        x, t, label_smoothing=r, logit_scale=r, softcap=9 * r, z_loss=r / 9, denominator=r
    ),
    "token stats": lambda x, t, r: token_stats(x, t, logit_scale=r).entropy,
    "divergence": lambda x, t, r: kl_div_with_logits(x, x.flip(0), temperature=r, beta=r),
    "linear divergence": lambda x, t, r: fused_ce.linear_kl_div(
        x, x.cos(), x.flip(0), x.sin(), temperature=r, beta=r
    ),
}


@pytest.mark.parametrize("name", VARYING | VARYING_REALS)
def test_a_number_that_changes_between_steps(device, name):
    f, x = (VARYING | VARYING_REALS)[name], make_logits((6, 9), device=device)
    target = make_target(x)
    counter = CompileCounterWithBackend("inductor" if name == "loss" else "aot_eager")
    compiled = torch.compile(f, fullgraph=True, backend=counter)
    for n in range(5, 15):
        number = n if name in VARYING else n / 16
        found, expected = (run(lambda x, g=g, n=number: g(x, target, n), x) for g in (compiled, f))
        assert_close(found, expected)
    assert counter.frame_count <= 3
    with operators_run() as ran:
        run(lambda x: compiled(x, target, number), x)
    assert f"{device}_forward" in ran


def test_logits_that_inductor_pads_are_not_copied(monkeypatch, tmp_path):
    """On a GPU it pads an odd head's GEMM. Here its checks of the device are lifted."""
    from torch._inductor.fx_passes import pad_mm

    for check in ("check_device", "has_triton", "has_triton_for_device", "_pad_pass_measured"):
        monkeypatch.setattr(pad_mm, check, lambda *arguments: True, raising=False)
    profile, trace = torch.profiler.profile(record_shapes=True), tmp_path / "trace.json"

    def f(x, weight, target):
        return cross_entropy(x @ weight.T, target)

    x, weight = torch.randn(64, 32), torch.randn(1001, 32, requires_grad=True)
    target = torch.randint(1001, (64,))
    options = {"force_shape_pad": True, "fx_graph_cache": False}
    compiled = torch.compile(f, fullgraph=True, options=options)
    assert_compiled_matches(compiled, f, "cpu", x, weight, target)
    with profile:
        run(compiled, x, weight, target)
    profile.export_chrome_trace(str(trace))
    ours = [
        e for e in json.loads(trace.read_text())["traceEvents"] if "fused_ce_cpu::" in e["name"]
    ]
    assert [event["args"]["Input Strides"][1] for event in ours] == [[1004, 1]] * 2


@pytest.mark.parametrize("variant", backends.params(["triton-interpreted", "triton-gpu"]))
def test_a_compiled_function_follows_use_backend(variant):
    backends.skip_unless_present(variant)
    x = make_logits((2, 6, 9), device="cuda" if variant == "triton-gpu" else "cpu")
    f, target = CALLS["rows"], make_target(x, -1)
    compiled = torch.compile(f, fullgraph=True)
    run(compiled, x, target)
    with fused_ce.use_backend("triton"):
        assert_compiled_matches(compiled, f, "triton", x, target)
    assert_compiled_matches(compiled, f, x.device.type, x, target)


def test_use_backend_is_first_entered_in_compiled_code():
    def forced(x, target):
        with fused_ce.use_backend("torch"):
            return cross_entropy(x, target)

    def compile_both():
        for f in (forced, cross_entropy):
            assert_close(torch.compile(f, fullgraph=True, backend="eager")(x, target), expected)
        assert fused_ce.explain(x, target).backend == "cpu"

    x = make_logits((4, 5))
    target = make_target(x)
    expected = cross_entropy(x, target)
    with ThreadPoolExecutor(1) as pool:  # a thread that has never forced a backend
        pool.submit(compile_both).result()


def test_compiled_autograd_after_an_eager_loss_that_may_overwrite_its_logits():
    x = make_logits((4, 5)).requires_grad_()
    target = make_target(x)
    loss = cross_entropy(x * 2, target, inplace_backward=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_close(x.grad, torch.autograd.grad(cross_entropy(x * 2, target), x)[0])


def test_calls_for_the_torch_backend_compile_too():
    x = make_logits((4, 5), torch.float64)
    target = make_target(x)
    for f in (cross_entropy, torch.func.grad(cross_entropy)):
        assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(x, target), f(x, target))


@pytest.mark.parametrize("bad", [3, -1, 2**32])
def test_a_bad_label_is_still_an_error(bad):
    with pytest.raises(IndexError, match="out of bounds"):
        torch.compile(cross_entropy, fullgraph=True)(torch.zeros(2, 3), torch.tensor([0, bad]))


def test_no_second_tensor_of_the_logits_size_appears():
    x = make_logits((256, 4096))
    compiled, target = torch.compile(cross_entropy, fullgraph=True), make_target(x)
    gradient = run(compiled, x, target)[1][0]
    assert not gradient[1::4].any()
    with torch.profiler.profile(profile_memory=True) as profile:
        run(compiled, x, target)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert allocated < 1.1 * x.nbytes


OF_ANY_SIZE = {
    "cross_entropy": lambda z, t, w: fused_ce.cross_entropy(z, t),
    "unreduced": lambda z, t, w: fused_ce.cross_entropy(z, t, reduction="none", z_loss=0.1).sum(),
    "probabilities": lambda z, t, w: fused_ce.cross_entropy(z, z.detach().sigmoid()),
    "token_stats": lambda z, t, w: fused_ce.token_stats(z, t).log_prob.sum(),
    "K targets": lambda z, t, w: fused_ce.token_stats(z, torch.stack([t, t], 1)).log_prob.sum(),
    "divergence": lambda z, t, w: fused_ce.kl_div_with_logits(z, z.detach().cos()),
    "linear": lambda z, t, w: fused_ce.linear_cross_entropy(z, w, t),
    "linear_token_stats": lambda z, t, w: fused_ce.linear_token_stats(z, w, t).entropy.sum(),
    "linear_kl_div": lambda z, t, w: fused_ce.linear_kl_div(z, w, z.cos(), w),
    "linear_top_k": lambda z, t, w: fused_ce.linear_top_k(z, w, 2, target=t)[1].sum() + z.sum(),
}


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_a_size_that_depends_on_the_data(name):
    def step(z, t, w):
        return OF_ANY_SIZE[name](z[t != -100], t[t != -100], w)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    z, w = torch.randn(2, 7, 7, requires_grad=True)
    for kept in (5, 1, 0):
        t = torch.arange(7).where(torch.arange(7) < kept, -100)
        with operators_run() as ran:
            found = compiled(z, t, w)
        assert ran
        results = [(x, *torch.autograd.grad(x, z)) for x in (found, step(z, t, w))]
        assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: fused_ce.linear_cross_entropy(z, z, torch.arange(7)),
        lambda z: fused_ce.linear_token_stats(z, z, torch.arange(7)).log_prob.sum(),
        lambda z: fused_ce.linear_kl_div(z, z, z, z, target_logit_scale=2.0),
        lambda z: fused_ce.kl_div_with_logits(z, z),
    ],
)
def test_one_tensor_as_two_operands(loss):
    torch.compiler.reset()
    z, compiled = (
        torch.randn(7, 7).requires_grad_(),
        torch.compile(loss, backend="aot_eager", fullgraph=True),
    )
    assert_close(*[torch.autograd.grad(f(z), z) for f in (compiled, loss)])
