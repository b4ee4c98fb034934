"""patch_trl: trl's two functions and its trainers, against unpatched runs."""

import contextlib
import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fused_ce.integrations.trl import patch_trl

from ..support.backends import operators_run
from ..support.gpu_policy import policy, profiled
from ..support.heads import make_head
from ..support.oracle import assert_relative_norm, divergence64, make_upstream, transformed, wide
from ..support.trainers import LINEAR_OPERATOR, make_model

trl = pytest.importorskip("trl")
utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip("trl.trainer.distillation_trainer")

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
TRANSFORM = {"temperature": 0.7, "softcap": 9.0, "logit_scale": 0.5}
PLAIN = {"temperature": 1.0, "softcap": None, "logit_scale": 1.0}


def patched(yes):
    return patch_trl() if yes else contextlib.nullcontext()


def log_probs(head, target, support=None, scored=None, outputs=OUTPUTS, transform=PLAIN):
    how = (transform["temperature"], 32, transform["softcap"], transform["logit_scale"], outputs)
    return utils._ChunkedLogProbFunction.apply(*head, target, *how, support, scored)


def log_probs64(head, target, support, scored, transform):
    z = transformed(F.linear(*head), **transform)
    whole = log_p = z.log_softmax(1)
    if support is not None:
        inside = (support[:, :, None] == torch.arange(z.shape[1])).any(1)
        log_p = z.masked_fill(~inside, -torch.inf).log_softmax(1)
    scores = None if scored is None else log_p.gather(1, scored.clamp(min=0)).where(scored >= 0, 0)
    entropy, collision = -(whole.exp() * whole).sum(1), (2 * whole).logsumexp(1)
    own = log_p.gather(1, target[:, None])[:, 0]
    return own, entropy, collision.detach(), z.mean(1).detach(), z.argmax(1) == target, scores


def make_ids(target):
    """A support that holds the target twice, and ids from it. Both are padded."""
    support = torch.randint(77, (len(target), 7))
    support[:, 1], support[:, 4], support[::2, 5:] = target, target, -1
    return support, support[:, 2:].clone()


def results_and_gradients(found, head):
    torch.manual_seed(1)
    fields = [x for x in found if x is not None and x.requires_grad]
    upstream = [make_upstream(x.float()).to(x.dtype) for x in fields]
    leaves = [x for x in head if x.requires_grad]
    return [*found, *torch.autograd.grad(fields, leaves, upstream)]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("transform", [PLAIN, TRANSFORM])
@pytest.mark.parametrize("ids", ["", "support", "scored", "support scored"])
def test_every_output_and_gradient(ids, transform, frozen):
    *head, target = make_head((24,))
    head, target = [head[0], *(x.requires_grad_(not frozen) for x in head[1:])], target % 77
    target[::3] = F.linear(*head).argmax(1)[::3]
    support, scored = make_ids(target)
    support, scored = (support if "support" in ids else None), (scored if "scored" in ids else None)
    head64 = [wide(x).requires_grad_(x.requires_grad) for x in head]
    exact = results_and_gradients(log_probs64(head64, target, support, scored, transform), head64)
    for is_patched in (False, True):
        with patched(is_patched), operators_run() as ran:
            found = log_probs(head, target, support, scored, transform=transform)
        assert (LINEAR_OPERATOR in ran) == is_patched
        found = results_and_gradients(found, head)
        assert_close(found, exact, check_dtype=False, rtol=2e-5, atol=2e-5)


def test_only_what_is_asked_for_is_given_and_nothing_costs_a_gemm():
    hidden, weight, bias, target = make_head((24,))
    target, frozen = target % 77, (hidden, weight.detach(), bias.detach())
    with patch_trl():
        assert log_probs(frozen, target, outputs=("log_probs",))[1:] == (None,) * 5
        with profiled() as seen:
            found = log_probs(frozen, target, *make_ids(target))
            (found[0].sum() + found[-1].sum()).backward()
    assert len(seen.gemms) == 2


@pytest.mark.parametrize(("chunk_bytes", "gemms"), [(24 * 77 * 4 * 2, 3), (24 * 77 * 3, 8)])
def test_logits_that_fit_one_chunk_are_not_computed_again(chunk_bytes, gemms):
    *head, target = make_head((24,))
    with patch_trl(), policy("cpu", chunk_bytes=chunk_bytes), profiled() as seen:
        log_probs(head, target % 77)[0].sum().backward()
    assert len(seen.gemms) == gemms


@pytest.mark.parametrize("with_support", [False, True])
def test_a_confident_token_keeps_its_digits(with_support):
    weight, target = torch.eye(77), torch.arange(4)
    hidden = (30 * weight[target]).requires_grad_()
    support = torch.stack([target, target + 9, target + 20], 1) if with_support else None
    with patch_trl():
        own, *_, scored = log_probs((hidden, weight, None), target, support, target[:, None])
    (gradient,) = torch.autograd.grad(own.sum() + scored.sum(), hidden)
    others = torch.full((4,), (2 if with_support else 76) * torch.e**-30)
    found = (-own, -scored[:, 0], gradient.diagonal() / 2)
    assert_close(found, (others,) * 3, rtol=3e-5, atol=0)


def divergence(student, teacher, mask, beta, **options):
    biases = {"student_lm_head_bias": student[2], "teacher_lm_head_bias": teacher[2]}
    tensors = (student[0], teacher[0], student[1], teacher[1])
    return distillation._chunked_divergence_loss(*tensors, mask, beta, **biases, **options)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("count", [None, 40, torch.tensor(40)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_divergence_and_the_students_entropy(beta, count, masked):
    *student, target = make_head()
    teacher, mask = make_head(features=5)[:3], (target >= 0).long() * (not masked)
    options = {"temperature": 1.5, "student_logit_scale": 0.5, "teacher_logit_scale": 2.0}
    options |= {"student_final_logit_softcapping": 6.0, "teacher_final_logit_softcapping": 9.0}
    results = []
    for is_patched in (False, True):
        with patched(is_patched), profiled() as seen:
            found = divergence(student, teacher, mask, beta, num_items_in_batch=count, **options)
            results.append((found, torch.autograd.grad(found[0], student)))
    assert_close(*results)
    assert len(seen.gemms) == (0 if masked else 4)


@pytest.mark.parametrize("rows", [48, 400])
@pytest.mark.parametrize("head_is", ["bfloat16", "frozen", "under autocast", "cast to float32"])
@policy("cpu")  # 16-bit GEMMs round the logits' gradient, where trl's are in float32
def test_bfloat16_is_at_least_as_accurate_as_trl(head_is, rows):
    hidden, weight, bias, target = make_head((rows,), 32, 600, torch.bfloat16)
    teacher = [x.detach() for x in make_head((rows,), 16, 600, torch.bfloat16)[:3]]
    head, target = [hidden.detach() / 2, weight.detach(), bias.detach()], target % 600
    head = [x.float() for x in head] if head_is == "under autocast" else head
    head[0] = head[0].float() if head_is == "cast to float32" else head[0]
    head = [x.requires_grad_(i == 0 or head_is != "frozen") for i, x in enumerate(head)]
    head64 = [wide(x).requires_grad_(x.requires_grad) for x in head]

    def errors(step, exact):
        found = []
        for is_patched in (False, True):
            autocast = torch.autocast("cpu", torch.bfloat16, enabled=head_is == "under autocast")
            with patched(is_patched), autocast:
                value = step()
            pairs = zip(results_and_gradients([value], head), exact, strict=True)
            found.append(
                [float((wide(x) - wide(x64)).norm() / wide(x64).norm()) for x, x64 in pairs]
            )
        return zip(*found, strict=True)

    exact = results_and_gradients(log_probs64(head64, target, None, None, PLAIN)[:1], head64)
    pairs = [*errors(lambda: log_probs(head, target)[0], exact)]
    exact = divergence64(F.linear(*head64), F.linear(*map(wide, teacher)), beta=0.5)
    exact = results_and_gradients([exact], head64)
    pairs += errors(lambda: divergence(head, teacher, target >= 0, 0.5)[0], exact)
    # Two ways to round as often differ by chance, and the kernels' float32 has an error of its own.
    assert all(ours <= 1.15 * theirs + 5e-6 for theirs, ours in pairs), " ".join(
        f"{a:.1e}/{b:.1e}" for a, b in pairs
    )


def test_a_head_that_is_gathered_only_when_needed(monkeypatch):
    """As under ZeRO-3, where a parameter is empty outside trl's context."""
    hidden, weight, _, target = make_head((24,))
    whole, target = weight.detach().clone(), target % 77
    expected = torch.autograd.grad(log_probs((hidden, weight, None), target)[0].sum(), weight)

    @contextlib.contextmanager
    def gathered(*parameters):
        weight.data = whole
        yield
        weight.data = whole[:0]

    weight.ds_status = "partitioned"
    monkeypatch.setattr(utils, "maybe_gather_lm_head_ctx", gathered)
    with patch_trl(), gathered():
        found = log_probs((hidden, weight, None), target)[0]
    assert_close(torch.autograd.grad(found.sum(), weight), expected)


def test_float64_is_left_to_trl():
    *head, target = make_head((6,), dtype=torch.float64)
    with patch_trl(), operators_run() as ran:
        found = log_probs(head, target % 77)[0]
    assert not ran and found.dtype == torch.float32


def names():
    return utils._ChunkedLogProbFunction, distillation._chunked_divergence_loss


def test_the_patch_is_in_force_from_the_call_and_nests():
    before, outer = names(), patch_trl()
    with outer:
        during = names()
        with patch_trl():
            assert names() == during
        assert names() == during and not set(during) & set(before)
    assert names() == before


@pytest.mark.parametrize("change", ["missing", "arguments", "outputs"])
def test_another_trl_is_refused_and_left_unchanged(monkeypatch, change):
    function = utils._ChunkedLogProbFunction
    if change == "missing":
        monkeypatch.delattr(distillation, "_chunked_divergence_loss")
    elif change == "arguments":
        monkeypatch.setattr(distillation, "_chunked_divergence_loss", lambda student, teacher: None)
    else:
        defaults = [
            (*x, "new") if isinstance(x, tuple) else x for x in function.forward.__defaults__
        ]
        monkeypatch.setattr(function.forward, "__defaults__", tuple(defaults))
    with pytest.raises(RuntimeError, match=r"works with trl 1\.20.*(missing|other arguments)"):
        patch_trl()
    assert utils._ChunkedLogProbFunction is function


def test_the_versions_that_the_error_names_are_the_tested_ones():
    assert trl.__version__.startswith("1.20.")
    assert re.search(r"trl==1\.20\.\*", (Path(__file__).parents[2] / "pyproject.toml").read_text())


def make_tokenizer():
    import tokenizers
    import transformers

    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, 101))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def texts(count=8):
    lengths = torch.randint(2, 6, (count,)).tolist()
    return ["".join(f" w{i}" for i in torch.randint(3, 101, (n,)).tolist()) + " " for n in lengths]


def length_reward(completions, **_):
    return [float(len(text) % 5) for text in completions]


def sft(model, **_):
    return "SFT", {"prompt": texts(), "completion": texts()}, {}, {}


def sft_with_no_kept_token(model, **_):
    tokens = torch.randint(3, 101, (8, 6))
    labels = tokens.masked_fill(torch.arange(8)[:, None] < 2, -100)
    config = {
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "train_sampling_strategy": "sequential",
    }
    return "SFT", {"input_ids": tokens.tolist(), "labels": labels.tolist()}, config, {}


def dpo(model, lora):
    data = {"prompt": texts(), "chosen": texts(), "rejected": texts()}
    return (
        "DPO",
        data,
        {"use_weighting": True},
        {"ref_model": None if lora else copy.deepcopy(model)},
    )


def kto(model, lora):
    data = {"prompt": texts(), "completion": texts(), "label": [True, False] * 4}
    return "KTO", data, {}, {"ref_model": None if lora else copy.deepcopy(model)}


def grpo(model, lora):
    config = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.7}
    config |= {"beta": 0.1} if lora else {"entropy_coef": 0.1}
    return "GRPO", {"prompt": texts()}, config, {"reward_funcs": length_reward}


def distil(model, **_):
    config = {"max_completion_length": 5, "temperature": 1.5, "beta": 0.5}
    return "Distillation", {"prompt": texts()}, config, {"teacher_model": make_model("llama")}


def train(recipe, kind, lora, folder):
    import datasets
    import peft

    torch.manual_seed(0)
    model = make_model(kind)
    name, data, config, extra = recipe(model, lora=lora)
    if lora:
        extra["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    config |= {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    config |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
    config |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    trainer = getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(str(folder), gradient_checkpointing=lora, **config),
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=make_tokenizer(),
        **extra,
    )
    weights = [x for x in trainer.model.parameters() if x.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights).detach()
    with operators_run() as ran:
        trainer.train()
    logs = [
        {key: value for key, value in log.items() if not re.search("time|second|mfu", key)}
        for log in trainer.state.log_history
    ]
    return torch.nn.utils.parameters_to_vector(weights).detach() - before, logs, ran


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("recipe", "kind", "lora"),
    [
        (sft, "phi", False),  # its head has a bias
        (sft, "gemma2", True),  # a soft cap
        (sft_with_no_kept_token, "llama", False),
        (dpo, "gemma2", False),
        (dpo, "llama", True),
        (kto, "cohere", False),  # a scale
        (grpo, "gemma2", False),
        (grpo, "llama", True),
        (distil, "gemma2", False),
        (distil, "phi", True),
    ],
)
def test_a_trainer_makes_the_same_updates_and_logs(recipe, kind, lora, tmp_path):
    """With LoRA comes gradient checkpointing."""
    expected, their_logs, _ = train(recipe, kind, lora, tmp_path)
    with patch_trl():
        update, logs, ran = train(recipe, kind, lora, tmp_path)
    assert LINEAR_OPERATOR in ran and expected.any()
    assert_relative_norm(update, wide(expected), 1e-4)
    assert len(logs) == len(their_logs) == 3
    for log, their_log in zip(logs, their_logs, strict=True):
        assert log == pytest.approx(their_log, rel=1e-4, abs=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_the_example_gives_one_curve_in_less_memory():
    from examples import trl_dpo

    pairs, runs = {"prompt": texts(), "chosen": texts(), "rejected": texts()}, []
    for fused in (False, True):
        torch.manual_seed(0)
        model = make_model("llama", vocab_size=3000)
        runs.append(trl_dpo.train(model, make_tokenizer(), pairs, 2, 4, fused))
    assert runs[1].curve == pytest.approx(runs[0].curve, rel=1e-4)
    assert runs[1].peak_bytes < runs[0].peak_bytes / 2
