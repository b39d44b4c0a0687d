"""A LoCo trainer for a toy regression on simulated data: loco_trainer.py URL NAME ROUNDS.

Without arguments it saves the initial model.
"""

import sys

import torch
from safetensors.torch import save_model

from pulse_cli.torch import LoCo

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))


def train(url: str, name: str, rounds: int) -> None:
    torch.seed()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with LoCo(model, optimizer, url, trainer=name, every=8, state="state", wait=300) as loco:
        while loco.round < rounds:
            inputs = torch.randn(64, 32)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :1].sin())
            loss.backward()
            optimizer.step()  # every eighth ends a round
            optimizer.zero_grad()
    print(f"trainer {name}: loss {loss.item():.3f} after round {loco.round}")


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        save_model(model, "model.safetensors")
