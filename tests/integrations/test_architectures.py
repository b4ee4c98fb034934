"""One of each kind of the architectures that `python -m tests.support.architectures` compares."""

import pytest

pytest.importorskip("transformers")

from ..support.architectures import compare

EQUAL = [
    "Blip2ForConditionalGeneration",  # slices the logits of the language model inside it
    "ChameleonForConditionalGeneration",  # rules classes out by assignment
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
REFUSED = {
    "MusicgenForCausalLM": "fuse_lm_head",  # stacks the logits of several heads
    "ProphetNetForConditionalGeneration": "fuse_loss",  # log_softmax, then nll_loss
}


@pytest.mark.parametrize("name", [*EQUAL, *REFUSED])
def test_an_architecture(name):
    for function, (verdict, reason) in compare(name).items():
        assert verdict == ("refused" if REFUSED.get(name) == function else "equal"), reason
