"""The loss with the rest of PyTorch, each time against stock."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import fused_ce
from fused_ce import cross_entropy, kl_div_with_logits, token_stats
from fused_ce._bench.measure import peak_bytes

from ..support.backends import operators_run
from ..support.oracle import (
    composed,
    divergence64,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
)
from ..support.transforms import (
    TRANSFORMS,
    gradient_penalty,
    needs_jit,
    with_jit,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@pytest.fixture(params=["indices", "probabilities", "extras", "entropy", "divergence"])
def pair(request, device):
    """Our function of the logits, the same from torch operations, and logits."""
    x = make_logits((3, 5, 2), device=device)
    target, weight, options = make_target(x), make_weight(5, x), {"label_smoothing": 0.1}
    if request.param == "entropy":
        return (
            lambda x: token_stats(x, target, dim=1).entropy.sum(),
            lambda x: -(x.softmax(1) * x.log_softmax(1)).sum(),
            x,
        )
    if request.param == "divergence":
        teacher = torch.randn_like(x)
        return (
            lambda x: kl_div_with_logits(x, teacher, dim=1),
            lambda x: divergence64(x, teacher, 1),
            x,
        )
    if request.param == "probabilities":
        target = make_probabilities(x)
    if request.param == "extras":
        options |= {"softcap": 6.0, "z_loss": 0.1, "logit_scale": 0.5, "expected_grad": 1.0}
    return (
        lambda x: cross_entropy(x, target, weight, **options),
        lambda x: composed(x, target, weight, **options),
        x,
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(pair, transform):
    ours, stock, x = pair
    assert_close(
        TRANSFORMS[transform](ours, x), TRANSFORMS[transform](stock, x), rtol=1e-4, atol=1e-5
    )


def test_double_backward_under_saved_tensor_hooks(pair):
    ours, stock, x = pair
    with torch.autograd.graph.save_on_cpu():
        assert_close(gradient_penalty(ours, x), gradient_penalty(stock, x), rtol=1e-4, atol=1e-5)


def test_gradcheck_for_logits_targets_and_weights():
    x = make_logits((3, 4), torch.float64).requires_grad_()
    soft, weight = (
        make_probabilities(x.detach()).requires_grad_(),
        make_weight(4, x).requires_grad_(),
    )
    target = make_target(x)
    for f, inputs in (
        (cross_entropy, (x, soft, weight)),
        (lambda x: cross_entropy(x, target), (x,)),
    ):
        assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True)


def test_float32_targets_and_weights_get_their_gradients(device):
    x = make_logits((3, 4), device=device)
    inputs = [t.requires_grad_() for t in (x, make_probabilities(x), make_weight(4, x))]
    ours, stock = (
        torch.autograd.grad(f(*inputs), inputs) for f in (cross_entropy, F.cross_entropy)
    )
    assert_close(ours, stock)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_grad_scaler(device, dtype, soft):
    inputs, weight = torch.randn(16, 8, device=device), torch.rand(11, device=device)
    target = (
        make_probabilities(weight.expand(16, 11)) if soft else make_target(weight.expand(16, 11))
    )
    start, results = nn.Linear(8, 11, device=device), []
    for f in (cross_entropy, lambda x, *rest: F.cross_entropy(x.float(), *rest)):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with operators_run() as ran:
            for _ in range(4):
                optimizer.zero_grad()
                with torch.autocast(device, dtype):
                    loss = f(model(inputs), target, weight)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        assert (f"{device}_backward" in ran) == (f is cross_entropy)
        results.append((loss, model.weight, scaler.get_scale()))
    assert_close(*results, rtol=1e-3, atol=1e-3)


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, target):
        return self.loss(x * 2, target)


EXTRAS = {"dim": -1, "softcap": 5, "z_loss": 0.1, "denominator": 3, "out_dtype": torch.float64}


@pytest.mark.parametrize("extras", [{}, EXTRAS])
@pytest.mark.parametrize("how", [*with_jit("script"), "export", "strict export"])
def test_saved_programs_hold_only_torch_operations(extras, how):
    x = make_logits((6, 5))
    target, weight = make_target(x), make_weight(5, x)
    model = Model(fused_ce.CrossEntropyLoss(weight, label_smoothing=0.1, **extras))
    if how == "script":
        saved = io.BytesIO()
        torch.jit.save(torch.jit.script(model), saved)
        program = torch.jit.load(io.BytesIO(saved.getvalue()))
    else:
        rows = torch.export.Dim("rows", min=2)
        options = {"dynamic_shapes": ({0: rows}, {0: rows}), "strict": how != "export"}
        program = torch.export.export(model, (x, target), **options).module()
    with operators_run() as ran:
        loss = program(x[:4], target[:4])
    assert not ran
    assert_close(loss, model(x[:4], target[:4]), rtol=1e-5, atol=1e-6)


def test_symbolic_tracing():
    x = make_logits((6, 5))
    model, target = Model(fused_ce.CrossEntropyLoss(**EXTRAS)), make_target(x)
    assert torch.fx.symbolic_trace(model)(x, target) == model(x, target)
    traced = torch.fx.symbolic_trace(lambda x, target: cross_entropy(x, target))
    assert traced(x, target) == F.cross_entropy(x, target)


@needs_jit
def test_a_scripted_function_may_call_the_loss():
    @torch.jit.script
    def f(x, target):
        return cross_entropy(x, target, reduction="sum", softcap=3.0)

    x = make_logits((6, 5))
    target = make_target(x)
    assert_close(f(x, target), composed(x, target, reduction="sum", softcap=3.0))


def test_meta_and_fake_tensors():
    for context in (torch.device("meta"), FakeTensorMode()):
        with context:
            x = torch.empty(2, 5, 3, dtype=torch.bfloat16, requires_grad=True)
            loss = cross_entropy(x, torch.empty(2, 3, dtype=torch.int64), reduction="none")
            loss.sum().backward()
        assert (loss.shape, loss.dtype, x.grad.shape) == ((2, 3), torch.bfloat16, x.shape)


def test_subclasses_see_torchs_own_function():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = make_logits((4, 5))
    target = make_target(x)
    for inputs in ((x.as_subclass(Watched), target), (x, target.as_subclass(Watched))):
        seen.clear()
        loss = cross_entropy(*inputs)
        assert type(loss) is Watched
        assert F.cross_entropy in seen
        assert_close(loss.item(), F.cross_entropy(x, target).item())


def test_defaults_for_device_and_dtype_do_not_disturb_the_kernel():
    x = make_logits((4, 5))
    target = make_target(x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), operators_run() as ran:
            loss = cross_entropy(x, target, denominator=3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert ran == ["cpu_forward"]
    assert_close(loss, F.cross_entropy(x, target))


def test_copies_pickles_and_state_dicts():
    x = make_logits((4, 5))
    target, weight = make_target(x), make_weight(5, x)
    ours = fused_ce.CrossEntropyLoss(weight, softcap=4.0, denominator=torch.tensor(2.0))
    assert isinstance(ours, nn.CrossEntropyLoss)
    assert repr(ours) == "CrossEntropyLoss(denominator=2.0, softcap=4.0)"
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert twin(x, target) == ours(x, target)
    stock, back = nn.CrossEntropyLoss(torch.ones(5)), fused_ce.CrossEntropyLoss(torch.ones(5))
    stock.load_state_dict(ours.state_dict())
    back.load_state_dict(stock.state_dict())
    assert_close(back(x, target), stock(x, target))
    assert torch.equal(back.weight, weight)


@pytest.mark.parametrize(
    "legacy", [{"size_average": False}, {"reduce": False}, {"reduction": "elementwise_mean"}]
)
def test_deprecated_arguments_work_and_warn(legacy):
    x = make_logits((4, 5))
    target = make_target(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = F.cross_entropy(x, target, **legacy)
    with pytest.warns(UserWarning, match="deprecated"):
        assert_close(cross_entropy(x, target, **legacy), expected)
    with pytest.warns(UserWarning, match="deprecated"):
        assert_close(fused_ce.CrossEntropyLoss(**legacy)(x, target), expected)


def test_a_target_of_a_subclass_costs_no_more_than_in_stock():
    class Mask(torch.Tensor):
        pass

    x = torch.randn(2, 21, 32, 32, requires_grad=True)
    mask = torch.randint(21, (2, 32, 32)).as_subclass(Mask)
    peaks = [
        peak_bytes(lambda f=f: torch.autograd.grad(f(x, mask), x), x.device)
        for f in (fused_ce.cross_entropy, F.cross_entropy)
    ]
    assert peaks[0] <= peaks[1]
