"""Seeded property tests."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fused_ce import cross_entropy

from ..support.oracle import (
    DTYPES,
    REDUCTIONS,
    check,
    make_logits,
    make_probabilities,
    make_target,
    make_weight,
)

quick = settings(
    max_examples=40, derandomize=True, deadline=None, database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)  # fmt: skip


@st.composite
def strided_logits(draw, device):
    """Logits in any dimension order, cut from a larger tensor; and their class dimension."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    dim = draw(st.integers(0, len(shape)))
    shape.insert(dim, draw(st.integers(1, 40) | st.integers(41, 300)))
    order = draw(st.permutations(range(len(shape))))
    margins = [draw(st.sampled_from([0, 0, 1, 3])) for _ in shape]
    whole = make_logits(
        [shape[i] + margins[i] for i in order], draw(st.sampled_from(DTYPES)), device
    )
    whole = whole.permute([order.index(i) for i in range(len(shape))])
    return whole[tuple(slice(margin, None) for margin in margins)], dim


OPTIONS = st.fixed_dictionaries(
    {"reduction": st.sampled_from(REDUCTIONS)},
    optional={
        "label_smoothing": st.floats(0.01, 1),
        "logit_scale": st.floats(0.1, 2),
        "softcap": st.floats(5, 20),
        "z_loss": st.floats(1e-4, 0.1),
        "inplace_backward": st.booleans(),
        "expected_grad": st.sampled_from([1.0, 2.0]),
    },
)


def test_any_call_matches_float64(kernel):
    # Triton interprets slowly, and on a GPU compiles for most examples.
    @settings(quick, max_examples=12 if kernel.name == "triton" else 100)
    @given(strided_logits(kernel.device), OPTIONS, st.booleans(), st.booleans())
    def run(logits, options, soft, weighted):
        x, dim = logits
        if options["reduction"] == "none":
            options.pop("expected_grad", None)
        target = make_probabilities(x.contiguous(), dim) if soft else make_target(x, dim)
        weight = make_weight(x.shape[dim], x) if weighted else None
        check(x, target, weight, dim=dim, out_dtype=torch.float32, **options)

    run()


@quick
@given(st.data())
def test_shifting_a_row_or_renaming_its_classes_changes_nothing(real_kernel, data):
    x, dim = data.draw(strided_logits(real_kernel.device))
    # On a grid of 1/64, so that the shift is exact.
    x, target = (x.float() * 64).round() / 64, make_target(x, dim, None)
    order = torch.randperm(x.shape[dim], device=x.device)
    losses = cross_entropy(x, target, dim=dim, reduction="none")
    assert (losses >= 0).all()
    assert torch.equal(cross_entropy(x + 1024, target, dim=dim, reduction="none"), losses)
    renamed = cross_entropy(
        x.index_select(dim, order), order.argsort()[target], dim=dim, reduction="none"
    )
    torch.testing.assert_close(renamed, losses, rtol=1e-5, atol=1e-6)
