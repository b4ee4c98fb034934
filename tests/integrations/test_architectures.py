"""One of each kind of the architectures that `python -m tests.support.architectures` compares."""

import copy

import pytest
import torch

from fused_ce.integrations.transformers import fuse_lm_head

pytest.importorskip("transformers")

from ..support.architectures import build, compare, difference, step

SKIPPED = [
    "Blip2ForConditionalGeneration",  # slices the logits of the language model inside it
    "ChameleonForConditionalGeneration",  # rules classes out by assignment
    "DoryForCausalLM",  # a learned factor for each class
    "EncoderDecoderModel",
    "EsmForMaskedLM",  # adds its bias after the layer
    "FSMTForConditionalGeneration",  # names an embedding as its head
    "GraniteSpeechForConditionalGeneration",  # picks positions by a mask
    "LlavaForConditionalGeneration",
    "MobileBertForMaskedLM",  # never calls the layer that it names
    "PerceiverForMaskedLM",  # multiplies by the embedding, and names no head
    "T5ForConditionalGeneration",
    "T5Gemma2ForConditionalGeneration",  # a soft cap, and labels that must not be shifted
    "WhisperForConditionalGeneration",
    "XLMWithLMHeadModel",  # its head computes the loss
]
OTHERS = {
    # It stacks the logits of several heads.
    "MusicgenForCausalLM": {"fuse_loss": "equal", "fuse_lm_head": "fell back"},
    # It calls log_softmax, then nll_loss.
    "ProphetNetForConditionalGeneration": {"fuse_loss": "no effect", "fuse_lm_head": "skipped"},
}


@pytest.mark.parametrize("name", [*SKIPPED, *OTHERS])
def test_an_architecture(name):
    expected = OTHERS.get(name, {"fuse_loss": "equal", "fuse_lm_head": "skipped"})
    for function, (verdict, reason) in compare(name).items():
        assert verdict == expected[function], reason


def test_an_assignment_to_the_logits_under_the_compiler():
    torch.compiler.reset()
    stock, batch = build("ChameleonForConditionalGeneration")
    model = fuse_lm_head(copy.deepcopy(stock))
    with pytest.warns(UserWarning, match="torch.compile could hide"):
        output = step(torch.compile(model, backend="eager"), batch)
    assert difference(model, output, stock, step(stock, batch)) is None
