"""patch_torch, on torch's own entry points and on other libraries' unedited training loops."""

import contextlib
import copy
import inspect
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fused_ce
from fused_ce.integrations.transformers import fuse_lm_head, fuse_loss

from ..support.oracle import make_logits
from ..support.trainers import assert_same_step, fusion_of, make_batch, make_model
from ..support.transforms import with_jit

STOCK = F.cross_entropy
STOCK_LINEAR = getattr(F, "linear_cross_entropy", None)
OPTIONS = {"ignore_index": 2, "reduction": "sum", "label_smoothing": 0.1}


@pytest.fixture(autouse=True)
def _restored():
    yield
    assert F.cross_entropy is STOCK
    assert getattr(F, "linear_cross_entropy", None) is STOCK_LINEAR


@pytest.fixture
def x():
    return make_logits((6, 11)).requires_grad_()


@pytest.fixture
def t():
    return torch.tensor([0, 2, 10, 5, 5, 1])


def step(loss, x, *args):
    value = loss(x, *args)
    return value, *torch.autograd.grad(value, x)


def assert_patched_alike(loss, x, *args, fusion="fuse_loss"):
    expected = step(loss, x, *args)
    with fused_ce.patch_torch(), fusion_of() as ran:
        assert_close(step(loss, x, *args), expected)
    assert ran == ([fusion] if fusion else [])


def test_the_function_and_a_module_made_earlier(x, t):
    assert_patched_alike(lambda *args: F.cross_entropy(*args, **OPTIONS), x, t)
    assert_patched_alike(nn.CrossEntropyLoss(torch.rand(11), **OPTIONS), x, t)
    assert_patched_alike(nn.CrossEntropyLoss(), x.double(), t, fusion=None)


@pytest.mark.skipif(STOCK_LINEAR is None, reason="this torch has no linear_cross_entropy")
def test_the_linear_loss(x, t):
    """So small a one takes whole logits, unless its options bound them."""
    assert_patched_alike(nn.LinearCrossEntropyLoss(11, 20, **OPTIONS), x, t)
    bounded = nn.LinearCrossEntropyLoss(11, 20, options=nn.LinearCrossEntropyOptions())
    assert_patched_alike(bounded, x, t, fusion="fuse_lm_head")


def test_the_signatures_are_torchs():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    with fused_ce.patch_torch():
        assert parameters(F.cross_entropy) == parameters(STOCK)
        assert STOCK_LINEAR is None or parameters(F.linear_cross_entropy) == parameters(
            STOCK_LINEAR
        )


def test_an_invalid_call_raises_torchs_error(x, t):
    with fused_ce.patch_torch(), pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(x, t[:3])


def test_patches_nest_and_end_in_any_order():
    first = fused_ce.patch_torch()
    assert F.cross_entropy is not STOCK
    with contextlib.suppress(KeyError), fused_ce.patch_torch():
        raise KeyError
    assert F.cross_entropy is not STOCK
    with fused_ce.patch_torch():
        with first:
            pass
        assert F.cross_entropy is not STOCK
    assert F.cross_entropy is STOCK
    with first:
        assert F.cross_entropy is not STOCK


def test_an_earlier_replacement_comes_back():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(F, "cross_entropy", print)
        with fused_ce.patch_torch():
            assert F.cross_entropy is not print
        assert F.cross_entropy is print


def test_a_tensor_subclass_sees_torchs_own_function(x, t):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    with fused_ce.patch_torch():
        loss = F.cross_entropy(x.as_subclass(Watched), t)
    assert seen == [STOCK]
    assert loss.item() == STOCK(x, t).item()


def test_a_default_device_does_not_stop_the_fusion(x, t):
    with torch.device("cpu"):
        assert_patched_alike(nn.CrossEntropyLoss(), x, t)


def test_torch_func(x, t):
    def transforms():
        each = torch.func.vmap(torch.func.grad(F.cross_entropy))(x, t)
        return each, torch.func.hessian(F.cross_entropy)(x, t)

    expected = transforms()
    with fused_ce.patch_torch():
        assert_close(transforms(), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("how", [*with_jit("script", "trace"), "fx", "export"])
def test_a_captured_module_outlives_the_patch(x, t, how):
    module = nn.CrossEntropyLoss(**OPTIONS)
    with fused_ce.patch_torch():
        if how == "fx":
            captured = torch.fx.symbolic_trace(module)
        elif how == "export":
            captured = torch.export.export(module, (x, t)).module()
        else:
            file = io.BytesIO()
            made = torch.jit.script(module) if how == "script" else torch.jit.trace(module, (x, t))
            torch.jit.save(made, file)
            captured = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_close(step(captured, x * 2, t.flip(0)), step(module, x * 2, t.flip(0)))


COMPILED = """
import torch, torch.nn.functional as F, fused_ce
from torch.testing import assert_close
from tests.support.backends import operators_run

x, t, module = torch.randn(6, 11, requires_grad=True), torch.arange(6), torch.nn.CrossEntropyLoss()
expected = module(x, t), *torch.autograd.grad(module(x, t), x)
fused_ce.patch_torch()
for loss in (lambda x: F.cross_entropy(x, t), lambda x: module(x, t)):
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    compiled(x)
    with operators_run() as ran:
        value = compiled(x)
    assert_close((value, *torch.autograd.grad(value, x)), expected)
    assert ran
made = lambda x: torch.nn.CrossEntropyLoss()(x, t)
made = torch.compile(made, fullgraph=True, backend="aot_eager")
assert_close((made(x), *torch.autograd.grad(made(x), x)), expected)
"""


def test_compile():
    """In a new process, since the compiler notes torch's functions when it first runs."""
    program = f"import sys; sys.path[:0] = {sys.path!r}\n{COMPILED}"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("fuse", [fuse_loss, fuse_lm_head])
def test_a_fused_model_stays_fused(fuse):
    pytest.importorskip("transformers")
    stock = make_model("bart")
    with fused_ce.patch_torch():
        assert_same_step(fuse, fuse(copy.deepcopy(stock)), stock, make_batch())


def assert_same_training(train):
    """`train` returns its curve and its model."""
    results = []
    for patched in (True, False):
        torch.manual_seed(0)
        with fused_ce.patch_torch() if patched else contextlib.nullcontext(), fusion_of() as ran:
            curve, model = train()
        assert ran == ["fuse_loss"] * patched
        assert len(curve) == 8
        results.append((torch.tensor(curve), model.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_lightning_module(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.loss, self.curve = nn.Linear(5, 7), nn.CrossEntropyLoss(), []

        def training_step(self, batch):
            loss = self.loss(self.layer(batch[0]), batch[1])
            self.curve.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    def train():
        data = torch.utils.data.TensorDataset(torch.randn(32, 5), torch.randint(7, (32,)))
        model = Classifier()
        lightning.Trainer(
            accelerator="cpu", max_epochs=2, barebones=True, default_root_dir=tmp_path
        ).fit(model, torch.utils.data.DataLoader(data, 8))
        return model.curve, model

    assert_same_training(train)


def test_a_transformers_token_classifier(tmp_path):
    transformers = pytest.importorskip("transformers")

    def train():
        model = make_model("bert", auto="AutoModelForTokenClassification", num_labels=101)
        batch = make_batch(16)
        data = [{name: rows[i] for name, rows in batch.items()} for i in range(16)]
        settings = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, max_steps=8, optim="sgd", learning_rate=0.5,
            logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:8]], model

    assert_same_training(train)


@pytest.mark.parametrize("protocol", [2, 5])
def test_torchs_function_can_be_saved_under_the_patch(tmp_path, protocol):
    model, file = nn.Linear(2, 2), tmp_path / "model.pt"
    model.criteria = [STOCK, STOCK_LINEAR]
    with fused_ce.patch_torch():
        torch.save(model, file, pickle_protocol=protocol)
        assert torch.load(file, weights_only=False).criteria == model.criteria
    assert STOCK.__qualname__ == "cross_entropy"
    assert b"fused_ce" not in file.read_bytes()
    assert torch.load(file, weights_only=False).criteria == model.criteria


@pytest.mark.skipif(STOCK_LINEAR is None, reason="this torch has no linear_cross_entropy")
@pytest.mark.filterwarnings("ignore:.*elementwise_mean")
def test_the_patched_linear_loss_takes_torchs_looser_forms():
    hidden, head, target = torch.randn(3, 4), torch.randn(5, 4), torch.tensor([0, 4, 2])
    for inputs, options in (
        ((hidden, head, target), {"ignore_index": torch.tensor(4)}),
        ((hidden, head, target), {"label_smoothing": torch.tensor(0.1)}),
        ((hidden, head, target), {"reduction": "elementwise_mean"}),
        ((hidden[0], head, target[:1]), {}),
        ((hidden.to_sparse(), head, target), {}),
    ):
        with fused_ce.patch_torch():
            found = F.linear_cross_entropy(*inputs, **options)
        assert_close(found, STOCK_LINEAR(*inputs, **options))
