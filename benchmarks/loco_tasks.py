"""What the LoCo benchmarks train. Embeddings are frozen and left out, so every weight that counts has a gradient."""

import argparse
import copy
import inspect
import json
import random
from collections.abc import Callable
from typing import Protocol

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from examples.grpo import Grpo

Weights = dict[str, torch.Tensor]


class Task(Protocol):
    trainers: int
    rounds: int

    def initial(self) -> Weights: ...

    def train(self, trainer: int, start: Weights) -> Weights:
        """One round of local steps. The result is valid until the next call."""

    def score(self, weights: Callable[[], Weights]) -> float:
        """Of the round that has just been merged."""


def _trainable(model: torch.nn.Module) -> Weights:
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


def _load(model: torch.nn.Module, weights: Weights) -> None:
    for name, weight in _trainable(model).items():
        weight.copy_(weights[name])


class _Supervised:
    """The trainers take turns with one model, each with its own AdamW. The first `held_out` examples give the score."""

    local_steps = 8
    trainers: int
    held_out: int
    batch: int
    lr: float

    def __init__(self, model: torch.nn.Module, examples: int, seed: int) -> None:
        self._model, self._rows, self._draws = model.eval(), range(self.held_out, examples), random.Random(seed)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizers = [
            torch.optim.AdamW(trained, self.lr, weight_decay=0, fused=True) for _ in range(self.trainers)
        ]

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def initial(self) -> Weights:
        return copy.deepcopy(_trainable(self._model))

    def train(self, trainer: int, start: Weights) -> Weights:
        _load(self._model, start)
        for _ in range(self.local_steps):
            self.loss(torch.tensor(self._draws.sample(self._rows, self.batch))).backward()
            self._optimizers[trainer].step()
            self._optimizers[trainer].zero_grad()
        return _trainable(self._model)

    @torch.no_grad()
    def score(self, weights: Callable[[], Weights]) -> float:
        _load(self._model, weights())
        return float(self.loss(torch.arange(self.held_out)))


class Classifier(_Supervised):
    """An encoder names the tens digit of the larger of two numbers. The examples are generated.

    A fifth of their labels are random, so the loss has a floor. Eight of the encoder's own outputs are the logits.
    """

    trainers, rounds, held_out, batch, lr = 2, 40, 256, 16, 5e-6

    def __init__(self, seed: int) -> None:
        name, draws = "sentence-transformers/all-MiniLM-L6-v2", random.Random(0)
        examples = [
            (f"{a} or {b}", draws.randrange(8) if draws.random() < 0.2 else max(a, b) // 10 - 1)
            for a in range(10, 90)
            for b in range(10, 90)
        ]
        draws.shuffle(examples)
        texts, labels = zip(*examples, strict=True)
        self._tokens = AutoTokenizer.from_pretrained(name)(list(texts), return_tensors="pt").input_ids
        self._labels = torch.tensor(labels)
        model = AutoModel.from_pretrained(name, add_pooling_layer=False)
        model.embeddings.requires_grad_(False)
        super().__init__(model, len(examples), seed)

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        logits = 4 * self._model(input_ids=self._tokens[rows]).last_hidden_state.mean(1)[:, :8]
        return torch.nn.functional.cross_entropy(logits, self._labels[rows])


class LanguageModel(_Supervised):
    """distilgpt2 learns Python from the source of four modules of the standard library, in rows of 32 tokens."""

    trainers, rounds, held_out, batch, lr = 4, 16, 48, 2, 2e-5

    def __init__(self, seed: int) -> None:
        name = "distilbert/distilgpt2"
        text = " ".join("".join(map(inspect.getsource, (argparse, inspect, random, json))).split())
        tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
        rows = tokens[: len(tokens) // 32 * 32].view(-1, 32)
        self._tokens = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        model = AutoModelForCausalLM.from_pretrained(name)
        for embedding in (model.transformer.wte, model.transformer.wpe):
            embedding.requires_grad_(False)
        super().__init__(model, len(rows), seed)

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        return self._model(self._tokens[rows], labels=self._tokens[rows]).loss


class Addition:
    """GRPO teaches SmolLM2 to add. The score is the mean reward of the round's own rollouts."""

    trainers, rounds, local_steps, lr = 2, 12, 4, 3e-6

    def __init__(self, seed: int) -> None:
        self._trainers = [
            Grpo(lr=self.lr, seed=self.trainers * seed + place, answer_tokens=4) for place in range(self.trainers)
        ]
        self._rewards: list[float] = []
        for trainer in self._trainers:
            trainer.freeze_embeddings()

    def initial(self) -> Weights:
        return copy.deepcopy(_trainable(self._trainers[0].model))

    def train(self, trainer: int, start: Weights) -> Weights:
        _load(self._trainers[trainer].model, start)
        self._rewards += [self._trainers[trainer].step() for _ in range(self.local_steps)]
        return _trainable(self._trainers[trainer].model)

    def score(self, weights: Callable[[], Weights]) -> float:
        count = self.trainers * self.local_steps
        rewards, self._rewards = self._rewards[:count], self._rewards[count:]
        return sum(rewards) / len(rewards)
