"""Distils gpt2 into distilgpt2 by the Jensen-Shannon divergence, with and without the logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

import fused_ce

from . import compare

TEMPERATURE = 2.0


def jensen_shannon(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    log_s, log_t = (F.log_softmax(z / TEMPERATURE, -1) for z in (student_logits, teacher_logits))
    log_m = torch.logaddexp(log_s, log_t) - math.log(2)
    halves = [(log_p.exp() * (log_p - log_m)).sum(-1).mean() for log_p in (log_s, log_t)]
    return (halves[0] + halves[1]) / 2


def distil(
    student: PreTrainedModel, teacher: PreTrainedModel, batches: Tensor, fused: bool
) -> compare.Run:
    teacher.eval().requires_grad_(False)

    def loss_of(tokens: Tensor) -> Tensor:
        hidden, target = (
            model.base_model(tokens).last_hidden_state for model in (student, teacher)
        )
        if not fused:
            return jensen_shannon(student.lm_head(hidden), teacher.lm_head(target))
        return fused_ce.linear_kl_div(
            hidden,
            student.lm_head.weight,
            target,
            teacher.lm_head.weight,
            temperature=TEMPERATURE,
            beta=0.5,
        )

    return compare.train(student.train(), loss_of, batches)


def main() -> None:
    options = compare.parse("distill", __doc__)
    batches = compare.text_batches(options.steps, options.batch, 128)

    def load(name: str) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(name).to(compare.DEVICE)

    teacher = load(compare.TEACHER)
    compare.show(lambda fused: distil(load(compare.STUDENT), teacher, batches, fused))


if __name__ == "__main__":
    main()
