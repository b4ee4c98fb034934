"""The operators on either side of a sharded loss's gather, against the torch backend's."""

import pytest
import torch

from fused_ce._kernels import operators
from fused_ce._kernels.arguments import HEADER, Inputs, Options
from fused_ce._kernels.checks import headers_of

from ..support.backends import KERNELS, off_the_gpu
from ..support.oracle import assert_loss, composed, make_logits, make_target, make_weight, wide
from ..support.ranks import local_statistics

# Not in the order of their columns, and one is empty.
SHARDS = [(4, 11), (0, 4), (4, 4)]
WHOLE = Options(total_classes=11, label_smoothing=0.1, z_loss=0.01, logit_scale=0.8)


def make_messages(name, inputs):
    def message(start, end):
        shard = inputs._replace(logits=inputs.logits[:, start:end])
        stats = local_statistics("torch", shard, WHOLE._replace(class_offset=start))
        header = [0, start, end - start, 11, 2**32 - 1]
        return operators.pack(name, stats=stats, target=inputs.target, header=header)

    return torch.stack([message(*shard) for shard in SHARDS])


@pytest.mark.parametrize("positions", [0, 1, 1500])
def test_a_message_has_the_same_bits_on_every_backend(kernel, positions):
    target = torch.randint(-(2**62), 2**62, (positions + 3,), device=kernel.device)
    stats = torch.randn(4, positions, device=kernel.device)
    call = {"stats": stats, "target": target, "header": [1, 2**40, -3, 4, 5]}
    ours, expected = (operators.pack(name, **call) for name in (kernel.name, "torch"))
    assert torch.equal(ours.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("positions", [5, 300])
def test_merged_shards_give_the_loss_of_whole_rows(kernel, positions):
    x = make_logits((positions, 11), device=kernel.device)
    target, weight, factors = make_target(x), make_weight(11, x), make_weight(positions, x)
    inputs = Inputs(x, target, weight=weight, sample_weight=factors)
    messages = make_messages(kernel.name, inputs)
    options = {name: getattr(WHOLE, name) for name in ("label_smoothing", "z_loss", "logit_scale")}
    for reduction, divisor in (("none", None), ("sum", None), ("mean", None), ("mean", 7.0)):
        given = inputs._replace(denominator=divisor and x.new_full((), divisor))
        ours, theirs = (
            operators.merge(name, given, WHOLE, messages=messages, reduction=reduction)
            for name in (kernel.name, "torch")
        )
        torch.testing.assert_close(ours, theirs)
        extras = {"reduction": reduction, "denominator": divisor, "sample_weight": wide(factors)}
        assert_loss(ours.value, composed(*map(wide, (x, target, weight)), **options, **extras))


@off_the_gpu("kernel", KERNELS)  # there it ends the CUDA context
@pytest.mark.parametrize("word", HEADER)
def test_ranks_that_disagree_are_an_error(kernel, word):
    x = make_logits((5, 11))
    inputs = Inputs(x, make_target(x))
    for rank in (0, 1):
        messages = make_messages(kernel.name, inputs)
        headers_of(messages)[rank, HEADER.index(word)] += 1
        with pytest.raises(RuntimeError):
            operators.merge(kernel.name, inputs, WHOLE, messages=messages)


@off_the_gpu("kernel", KERNELS)
def test_two_ranks_with_the_same_shard_are_an_error(kernel):
    x = make_logits((5, 11))
    inputs = Inputs(x, make_target(x))
    messages = make_messages(kernel.name, inputs)
    headers_of(messages)[:, HEADER.index("start")] = 0
    with pytest.raises(RuntimeError):
        operators.merge(kernel.name, inputs, WHOLE, messages=messages)


@off_the_gpu("kernel", ["cpu"])
def test_a_direct_call_cannot_reach_out_of_bounds(kernel):
    inputs = Inputs(torch.zeros(5, 11), torch.zeros(5).long())
    with pytest.raises(RuntimeError, match="with 20 statistics"):
        operators.merge("cpu", inputs, WHOLE, messages=torch.zeros(2, 19))
    with pytest.raises(RuntimeError, match="five words"):
        operators.pack("cpu", stats=torch.zeros(4, 5), target=inputs.target, header=[0] * 6)
