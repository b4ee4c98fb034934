"""Teaches distilgpt2 to prefer text to the same words shuffled, with trl's DPO, patched and not."""

import contextlib
import copy
import gc
import random
import tempfile
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PrinterCallback
from trl import DPOConfig, DPOTrainer

from fused_ce._bench.measure import peak_bytes
from fused_ce.integrations.trl import patch_trl

from . import compare

PROMPT_WORDS, ANSWER_WORDS = 8, 80


def make_pairs(count: int) -> dict[str, list[str]]:
    words, chance = Path(__file__).with_name("text.txt").read_text().split(), random.Random(0)
    pairs: dict[str, list[str]] = {"prompt": [], "chosen": [], "rejected": []}
    for _ in range(count):
        start = chance.randrange(PROMPT_WORDS, len(words) - ANSWER_WORDS)
        answer = words[start : start + ANSWER_WORDS]
        pairs["prompt"].append(" ".join(words[start - PROMPT_WORDS : start]))
        pairs["chosen"].append(" ".join(["", *answer]))
        pairs["rejected"].append(" ".join(["", *chance.sample(answer, len(answer))]))
    return pairs


def train(
    model: PreTrainedModel,
    tokenizer: Any,
    pairs: dict[str, list[str]],
    steps: int,
    batch: int,
    fused: bool,
) -> compare.Run:
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=2e-5,
            optim="sgd",  # it has no state, so the peak below is that of a step
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            bf16=False,
            use_cpu=model.device.type == "cpu",
        )
        trainer = DPOTrainer(
            model,
            ref_model=copy.deepcopy(model),
            args=config,
            train_dataset=Dataset.from_dict(pairs),
            processing_class=tokenizer,
        )
        trainer.remove_callback(PrinterCallback)
        gc.collect()  # or what an earlier run frees would lower this one's peak
        with patch_trl() if fused else contextlib.nullcontext():
            peak = peak_bytes(trainer.train, model.device)
    return compare.Run([log["loss"] for log in trainer.state.log_history if "loss" in log], peak)


def main() -> None:
    options = compare.parse("trl_dpo", __doc__, batch=4)
    tokenizer, pairs = AutoTokenizer.from_pretrained(compare.STUDENT), make_pairs(64)

    def run(fused: bool) -> compare.Run:
        model = AutoModelForCausalLM.from_pretrained(compare.STUDENT).to(compare.DEVICE)
        return train(model, tokenizer, pairs, options.steps, options.batch, fused)

    compare.show(run)


if __name__ == "__main__":
    main()
