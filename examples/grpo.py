"""A small but real GRPO trainer for the examples and benchmarks: a language model learns to add.

As usual in RL, the optimizer steps FP32 master weights, and the policy sees their BF16 view.
The policy computes in FP32, which every processor does quickly.
"""

import copy
import random
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, GROUP = 3, 6


def score(answer: str, total: int) -> float:
    first_line = answer.strip().partition("\n")[0]
    guesses = re.findall(r"[0-9]{1,9}", first_line)
    if not guesses:
        return 0.0
    return 1.0 if int(guesses[-1]) == total else 0.3 / abs(int(guesses[-1]) - total)


class Grpo:
    def __init__(self, model: str = MODEL, lr: float = 3e-6, seed: int = 0, answer_tokens: int = 16) -> None:
        torch.manual_seed(seed)
        self._random, self._answer_tokens = random.Random(seed), answer_tokens
        self.tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr, weight_decay=0.0, fused=True)
        self._policy = copy.deepcopy(self.model)

    def freeze_embeddings(self) -> None:
        for model in (self.model, self._policy):
            model.get_input_embeddings().requires_grad_(False)

    def step(self) -> float:
        """Sample, score, and take one optimizer step. Gives the mean reward."""
        with torch.no_grad():
            for seen, master in zip(self._policy.parameters(), self.model.parameters(), strict=True):
                seen.copy_(master.bfloat16())
        sums = [(self._random.randint(10, 49), self._random.randint(10, 49)) for _ in range(QUESTIONS)]
        texts = [f"Question: What is {a} + {b}?\nAnswer:" for a, b in sums for _ in range(GROUP)]
        asked, pad = self.tokenizer(texts, return_tensors="pt", padding=True), self.tokenizer.pad_token_id
        whole = self._policy.generate(**asked, do_sample=True, max_new_tokens=self._answer_tokens, pad_token_id=pad)
        answers = whole[:, asked.input_ids.shape[1] :]

        decoded = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        rewards = torch.tensor([score(text, sum(sums[row // GROUP])) for row, text in enumerate(decoded)])
        spread, mean = torch.std_mean(rewards.view(QUESTIONS, GROUP), 1, keepdim=True)
        advantages = ((rewards.view(QUESTIONS, GROUP) - mean) / (spread + 1e-6)).view(-1, 1)

        counts = answers != pad
        mask = torch.cat([asked.attention_mask, counts], 1)
        logits = self._policy(whole[:, :-1], attention_mask=mask[:, :-1], logits_to_keep=answers.shape[1]).logits
        surprise = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
        (surprise.view_as(answers) * advantages)[counts].mean().backward()

        for seen, master in zip(self._policy.parameters(), self.model.parameters(), strict=True):
            master.grad, seen.grad = seen.grad, None
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(rewards.mean())

    def bf16_model(self) -> torch.nn.Module:
        """What an inference engine runs. Buffers that no checkpoint holds stay as loading leaves them."""
        model = copy.deepcopy(self.model)
        for weight in model.parameters():
            weight.data = weight.data.bfloat16()
        return model
