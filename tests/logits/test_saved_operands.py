"""Changing an operand after the loss gives the stock gradient or an error, in every mode."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_ce
from fused_ce._bench.measure import peak_bytes

from ..support import gpu_policy
from ..support.oracle import make_logits, make_target
from ..support.wrappers import WRAPPERS, under

VERSION_ERROR = "modified by an inplace operation|has been mutated"


def compiled(backend):
    def run(f, x):
        torch.compiler.reset()
        return torch.compile(f, backend=backend, fullgraph=True)(x)

    return run


MODES = WRAPPERS | {
    "versionless hooks": under(lambda: saved_tensors_hooks(lambda t: t.data, lambda t: t)),
    "hooks that copy late": under(lambda: saved_tensors_hooks(lambda t: t.detach(), torch.clone)),
    "compiled": compiled("aot_eager"),
}


def operands(p):
    """Fresh tensors, so that each may be changed in place."""
    fixed, target = p.detach(), torch.arange(len(p), device=p.device)
    return {
        "x": p * 2,
        "head": p.cos() * 1,
        "bias": p[0] * 1,
        "t": target,
        "several": torch.stack([target, target.flip(0)], 1),
        "soft": fixed.softmax(1),
        "teacher": fixed.flip(0) * 2,
        "teacher_head": fixed.sin(),
        "weight": fixed[0].abs() + 0.5,
        "factors": fixed[1].abs() + 0.5,
        "count": fixed[0, 0].abs() + 3,
        "mask": target > 0,
    }


def change(tensor):
    if tensor.is_floating_point():
        tensor.div_(4)
    else:
        tensor.copy_(tensor.roll(1, 0))


@pytest.fixture(params=["cpu", "gpu"])
def policy(request):
    """With the linear losses in tiles, or else torch's own rules would apply to them."""
    with gpu_policy.policy(request.param, few_elements=0):
        yield request.param


def patched(x, t):
    return F.cross_entropy(x, t)


def weighted(x, t, weight, factors, count):
    return fused_ce.cross_entropy(x, t, weight, sample_weight=factors, denominator=count)


def linear(x, head, bias, t, weight, factors, **options):
    options |= {"linear_bias": bias, "weight": weight, "sample_weight": factors}
    return fused_ce.linear_cross_entropy(x, head, t, **options).sum()


def function(x, t, weight):
    return fused_ce.FusedCrossEntropyFunction.apply(x, t, weight)


def linear_stats(x, head, several):
    stats = fused_ce.linear_token_stats(x, head, several)
    return stats.log_prob.sum() + stats.entropy.sum()


# Each takes the operands that its parameters name.
LOSSES = {
    "plain": lambda x, t: fused_ce.cross_entropy(x, t),
    "a view": lambda x, t: fused_ce.cross_entropy(x[None, :-1], t[None, 1:], dim=-1),
    "weighted": weighted,
    "soft": lambda x, soft: fused_ce.cross_entropy(x, soft),
    "function": function,
    "token_stats": lambda x, several: fused_ce.token_stats(x, several).log_prob.sum(),
    "divergence": lambda x, teacher, mask: fused_ce.kl_div_with_logits(x, teacher, mask=mask),
    "linear": linear,
    "linear none": lambda x, head, bias, t, weight, factors: linear(
        x, head, bias, t, weight, factors, reduction="none"
    ),
    "linear_token_stats": linear_stats,
    "frozen head": lambda x, soft, t: fused_ce.linear_token_stats(x, soft, t).log_prob.sum(),
    "linear_kl_div": lambda x, head, teacher, teacher_head: fused_ce.linear_kl_div(
        x, head, teacher, teacher_head, reduction="none"
    ).sum(),
}


def names_of(loss):
    return loss.__code__.co_varnames[: loss.__code__.co_argcount]


def assert_right_or_refused(mode, loss, changed, start):
    names = names_of(loss)

    def step(p):
        given = operands(p)
        value = loss(*[given[name] for name in names])
        if changed:
            change(given[changed])
        return value.square()  # which saves a tensor, so that a replay goes past the change

    p = start.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(*map(operands(p).get, names)).square(), p)
    try:
        mode(step, p).backward()
    except RuntimeError as error:
        assert changed, error
        with pytest.raises(RuntimeError, match=VERSION_ERROR):
            raise
    else:
        assert_close(p.grad, expected, rtol=2e-4, atol=2e-5, msg=f"{names}, {changed}")


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", MODES)
def test_each_operand_is_changed_after_the_loss(device, policy, mode, loss):
    names, start = names_of(LOSSES[loss]), torch.randn(6, 6, device=device)
    if mode == "compiled":  # which is slow
        names = ["x", random.Random(loss).choice(names[1:])]
    for changed in names if mode == "compiled" else (None, *names):
        assert_right_or_refused(MODES[mode], LOSSES[loss], changed, start)


@pytest.mark.parametrize("mode", [compiled("eager"), compiled("inductor"), WRAPPERS["checkpoint"]])
def test_the_logits_are_changed_after_a_patched_loss(policy, mode):
    with fused_ce.patch_torch():
        assert_right_or_refused(mode, patched, "x", torch.randn(6, 6))


@pytest.mark.parametrize("how", ["whole", "view", "replayed"])
def test_the_logits_are_changed_after_a_compiled_function_returns_them(policy, how):
    def step(p):
        return LOSSES["plain"](z := p * 2, torch.arange(6)), z[1:] if how == "view" else z

    p = torch.randn(6, 6, requires_grad=True)
    if how == "replayed":
        loss, z = compiled("eager")(lambda p: WRAPPERS["checkpoint"](step, p), p)
    else:
        loss, z = compiled("aot_eager")(step, p)
    z /= 4
    if policy == "cpu":
        assert_close(*[torch.autograd.grad(x, p) for x in (loss, patched(p * 2, torch.arange(6)))])
    elif how != "view":
        with pytest.raises(RuntimeError, match=VERSION_ERROR):
            loss.backward()


def _mean_log_prob(z, t):
    return z.log_softmax(1).gather(1, t[:, None]).mean()


def _kl(z, teacher):
    return F.kl_div(z.log_softmax(1), teacher.softmax(1), reduction="batchmean")


def _linear_kl(x, head, teacher, teacher_head, **options):
    return fused_ce.linear_kl_div(x, head, teacher, teacher_head, **options).mean()


def _stock_linear_kl(x, head, teacher, teacher_head):
    return _kl(x @ head.T, teacher @ teacher_head.T)


# Ours, stock's, and the operands that stock's backward does not read. `soft` is a frozen head.
PAIRS = {
    "plain": (LOSSES["plain"], patched, ["x"]),
    "function": (lambda x, t: function(x, t, None), patched, ["x"]),
    "a view": (LOSSES["a view"], lambda x, t: patched(x[:-1], t[1:]), ["x"]),
    "two-pass": (lambda x, t: fused_ce.cross_entropy(x, t, expected_grad=1.0), patched, ["x"]),
    "soft": (LOSSES["soft"], patched, ["x"]),
    "stats": (lambda x, t: fused_ce.token_stats(x, t).log_prob.mean(), _mean_log_prob, ["x"]),
    "divergence": (
        lambda x, teacher: fused_ce.kl_div_with_logits(x, teacher),
        _kl,
        ["x", "teacher"],
    ),
    "frozen linear": (
        lambda x, soft, bias, t: fused_ce.linear_cross_entropy(x, soft, t, linear_bias=bias),
        lambda x, soft, bias, t: patched(F.linear(x, soft, bias), t),
        ["x", "bias"],
    ),
    "frozen stats": (
        lambda x, soft, t: fused_ce.linear_token_stats(x, soft, t, low_memory=True)[0].mean(),
        lambda x, soft, t: _mean_log_prob(x @ soft.T, t),
        ["x"],
    ),
    "linear_kl_div": (
        lambda x, head, teacher, teacher_head: _linear_kl(x, head, teacher, teacher_head),
        _stock_linear_kl,
        ["teacher", "teacher_head"],
    ),
    "linear_kl_div none": (
        lambda x, head, teacher, teacher_head: _linear_kl(
            x, head, teacher, teacher_head, reduction="none"
        ),
        _stock_linear_kl,
        ["teacher", "teacher_head"],
    ),
}
WAYS = {
    "in place": lambda x, earlier: x.div_(4),
    "data": lambda x, earlier: x.data[..., :3].fill_(-9),
    "numpy": lambda x, earlier: x.detach().numpy().fill(1),
    "earlier numpy view": lambda x, earlier: earlier.fill(1),
    "freed": lambda x, earlier: x.untyped_storage().resize_(0),
    "rebound": lambda x, earlier: setattr(x, "data", torch.zeros_like(x)),
}


@pytest.mark.parametrize("seed", range(150))
def test_on_the_cpu_any_change_gives_stocks_gradient(seed):
    """But for an operand of a linear loss that cannot be shared, which gives an error."""
    draw = random.Random(seed).choice
    ours, stock, free = PAIRS[name := draw(list(PAIRS))]
    changed, way = draw(free), draw(list(WAYS))
    mode = draw(["plain"] * 3 + ["checkpoint", "offloading", "aliasing hooks"] * 2 + ["compiled"])
    p = torch.randn(6, 6, requires_grad=True)

    def inputs(p):
        return [operands(p)[each] for each in names_of(ours)]

    (expected,), given = torch.autograd.grad(stock(*inputs(p)).square(), p), inputs(p)
    operand = given[names_of(ours).index(changed)]
    earlier = operand.detach().numpy() if way == "earlier numpy view" else None
    is_linear = "linear" in name or "frozen" in name
    with gpu_policy.policy("cpu", few_elements=0):
        if mode == "checkpoint":  # its replay would read a changed input, for stock too
            kept = []

            def step(p):
                given = inputs(p)
                kept.append(given[names_of(ours).index(changed)])
                return ours(*given)

            loss, operand = MODES[mode](step, p), kept[0]
            earlier = operand.detach().numpy() if earlier is not None else None
        elif mode == "compiled":
            torch.compiler.reset()
            loss = torch.compile(ours, backend="aot_eager", fullgraph=True)(*given)
            way = "in place" if is_linear else way
        else:
            loss = MODES[mode](ours, *given)
        WAYS[way](operand, earlier)
        try:
            (found,) = torch.autograd.grad(loss.square(), p)
        except RuntimeError as error:
            assert is_linear and (way == "earlier numpy view" or mode == "compiled"), error
            assert "modified by an inplace operation" in str(error)
        else:
            assert_close(found, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["plain", "divergence", "frozen stats", "linear_kl_div none"])
def test_on_a_gpu_freed_memory_is_never_read(name):
    ours, _, free = PAIRS[name]
    given = operands(torch.randn(6, 6, requires_grad=True))
    with gpu_policy.policy("gpu", few_elements=0):
        loss = ours(*map(given.get, names_of(ours)))
        given[free[-1]].untyped_storage().resize_(8)
        with pytest.raises(RuntimeError, match="has had its memory freed"):
            loss.backward()


@pytest.mark.parametrize("name", ["frozen linear", "linear_kl_div"])
@pytest.mark.parametrize("rows", [4, 6])
@pytest.mark.parametrize("mode", ["plain", "compiled"])
def test_on_a_gpu_too_what_backward_does_not_read_may_change(name, rows, mode):
    ours, stock, free = PAIRS[name]
    p = torch.randn(6, 6, requires_grad=True)

    def step(loss, p):
        given = operands(p)
        given |= {k: given[k][:rows] * 1 for k in ("x", "t", "teacher")}
        value = loss(*map(given.get, names_of(ours)))
        for each in free if mode == "plain" or rows == 6 else free[1:]:
            given[each].div_(4)
        return value

    with gpu_policy.policy("gpu", few_elements=0):
        (found,) = torch.autograd.grad(MODES[mode](lambda p: step(ours, p), p), p)
    assert_close(found, torch.autograd.grad(step(stock, p), p)[0], rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("shape", [(6, 6), (2, 3, 6)])
def test_a_view_from_dlpack_stays_a_view_of_the_logits(shape):
    p, target = torch.randn(shape, requires_grad=True), torch.arange(6)
    z = (p * 2).view(6, 6) if len(shape) > 2 else p * 2
    view = torch.from_dlpack(z.detach())
    loss = fused_ce.cross_entropy(z, target)
    view.zero_()
    assert z.data_ptr() == view.data_ptr()
    expected = patched((p * 2).view(6, 6), target)
    assert_close(*[torch.autograd.grad(each, p) for each in (loss, expected)])


def test_the_usual_views_of_a_heads_output_cost_no_copy():
    logits = torch.nn.Linear(4, 3000)(torch.randn(4, 16, 4))
    target = torch.zeros(4, 16, dtype=torch.int64)
    for step in (
        lambda: fused_ce.cross_entropy(logits.view(-1, 3000), target.view(-1)),
        lambda: fused_ce.cross_entropy(logits[:, :-1].mT, target[:, 1:]),
    ):
        assert peak_bytes(step, logits.device) < logits.nbytes / 10


def test_logits_that_are_handed_over_show_a_change_and_spare_their_aliases():
    p, target = torch.randn(6, 6, requires_grad=True), torch.arange(6)
    loss = fused_ce.cross_entropy(z := p * 2, target, inplace_backward=True)
    z.data[:, :3] = -1e9
    with pytest.raises(RuntimeError, match=VERSION_ERROR):
        loss.backward()
    z = p.tanh()
    fused_ce.cross_entropy(z.data.requires_grad_(), target, inplace_backward=True).backward()
    assert torch.equal(z, p.tanh())


@pytest.mark.parametrize("mode", ["plain", "compiled"])
@pytest.mark.parametrize("name", ["plain", "stats", "divergence"])
def test_a_view_does_not_keep_its_base(policy, name, mode):
    p, (ours, *_) = torch.randn(4, 1, 2000, requires_grad=True), PAIRS[name]

    def last_token(p):
        z = p + torch.arange(64.0)[:, None]
        return ours(z[:, -1], z.detach()[:, 0] if name == "divergence" else torch.arange(4))

    torch.compiler.reset()
    step = last_token if mode == "plain" else torch.compile(last_token, backend="aot_eager")
    step(p)
    assert peak_bytes(lambda: [step(p) for _ in range(8)], p.device) < 2 * 64 * p.nbytes


@pytest.mark.parametrize("size", [6, 600])
def test_soft_targets_from_inference_mode_under_autocast(size):
    x = torch.randn(size, 6, requires_grad=True)
    with torch.inference_mode():
        soft = torch.rand(size, 6).bfloat16()
    with torch.autocast("cpu"):
        losses = [loss(x, soft) for loss in (fused_ce.cross_entropy, patched)]
    assert_close(*[torch.autograd.grad(loss, x) for loss in losses])


def test_a_replay_may_repeat_a_change_that_comes_before_the_loss():
    x = make_logits((6, 6)).requires_grad_()
    target = make_target(x)
    checkpoint(
        lambda x: fused_ce.cross_entropy(x * 2, target.clamp_(min=0)).square(),
        x,
        use_reentrant=False,
    ).backward()
    assert_close(x.grad, torch.autograd.grad(F.cross_entropy(x * 2, target).square(), x)[0])


@pytest.mark.parametrize("mode", ["checkpoint", "copying hooks"])
def test_the_check_holds_no_memory(mode):
    def step(x):
        z = x * 2
        memory.append(weakref.ref(z.untyped_storage()))
        return fused_ce.cross_entropy(z, target, expected_grad=1.0)

    memory, x = [], make_logits((6, 6)).requires_grad_()
    target = make_target(x)
    loss = MODES[mode](step, x)
    assert memory[0]() is None
    loss.backward()


@pytest.mark.parametrize("loss", ["weighted", "divergence", "linear_kl_div"])
@pytest.mark.parametrize("mode", ["plain", "checkpoint"])
def test_operands_from_inference_mode(device, mode, loss):
    p, names = torch.randn(6, 6, device=device, requires_grad=True), names_of(LOSSES[loss])
    with torch.inference_mode():
        inferred = {k: v for k, v in operands(p).items() if k not in ("x", "head")}

    def step(p, others):
        return LOSSES[loss](*map((operands(p) | others).get, names))

    MODES[mode](lambda p: step(p, inferred), p).backward()
    assert_close(p.grad, torch.autograd.grad(step(p, {}), p)[0])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mode", ["copying hooks", "offloading"])
def test_inference_mode_inside_hooks(device, mode, loss):
    def step(p):
        return LOSSES[loss](*map(operands(p).get, names_of(LOSSES[loss])))

    p = torch.randn(6, 6, device=device)
    assert_close(MODES[mode](torch.inference_mode()(step), p), step(p))


def test_a_dry_run_on_fake_tensors_under_hooks():
    x = make_logits((6, 6)).requires_grad_()
    target = make_target(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = MODES["aliasing hooks"](lambda x: fused_ce.cross_entropy(x, target), x)
        assert torch.autograd.grad(loss, x)[0].shape == x.shape
