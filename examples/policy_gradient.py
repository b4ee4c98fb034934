"""Rewards distilgpt2 for not repeating itself, by policy gradients with an entropy bonus."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

import fused_ce

from . import compare

ENTROPY_BONUS, NEW_TOKENS = 0.01, 32


def reinforce(policy: PreTrainedModel, prompts: Tensor, fused: bool) -> compare.Run:
    def loss_of(prompt: Tensor) -> Tensor:
        tokens = policy.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=True,
            top_k=0,
            max_new_tokens=NEW_TOKENS,
            min_new_tokens=NEW_TOKENS,
            pad_token_id=0,
        )
        actions = tokens[:, -NEW_TOKENS:]
        rewards = torch.tensor([len(row.unique()) / NEW_TOKENS for row in actions]).to(
            tokens.device
        )
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        hidden = policy.base_model(tokens[:, :-1]).last_hidden_state[:, -NEW_TOKENS:]
        if fused:
            stats = fused_ce.linear_token_stats(hidden, policy.lm_head.weight, actions)
            log_prob, entropy = stats.log_prob, stats.entropy
        else:
            log_p = F.log_softmax(policy.lm_head(hidden), -1)
            log_prob = log_p.gather(-1, actions[..., None])[..., 0]
            entropy = -(log_p.exp() * log_p).sum(-1)
        return -(advantages[:, None] * log_prob + ENTROPY_BONUS * entropy).mean()

    return compare.train(policy.eval(), loss_of, prompts)


def main() -> None:
    options = compare.parse("policy_gradient", __doc__, batch=24)
    prompts = compare.text_batches(options.steps, options.batch, 4)

    def run(fused: bool) -> compare.Run:
        policy = AutoModelForCausalLM.from_pretrained(compare.STUDENT).to(compare.DEVICE)
        return reinforce(policy, prompts, fused)

    compare.show(run)


if __name__ == "__main__":
    main()
