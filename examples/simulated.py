"""Simulated training with NumPy alone: Adam steps on FP32 master weights, with noise for gradients.

python examples/simulated.py FOLDER    # writes FOLDER/step-40 to FOLDER/step-42
"""

import json
import sys
from pathlib import Path

import numpy as np

Tensors = dict[str, tuple[str, np.ndarray]]


def save(path: Path, tensors: Tensors) -> Path:
    """A safetensors file. Each array holds a tensor's bits, since NumPy has no BF16."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, bits) in tensors.items():
        header[name] = {"dtype": dtype, "shape": bits.shape, "data_offsets": [end, end := end + bits.nbytes]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *(b.tobytes() for _, b in tensors.values())]))
    return path


def bf16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


class Simulation:
    def __init__(self, layers: int = 4, width: int = 96, lr: float = 1e-6, seed: int = 0) -> None:
        self._random, self._lr, self._shape = np.random.default_rng(seed), lr, (layers, width, width)
        self._masters = 0.02 * self._noise()
        self._mean, self._square = 0.23 * self._noise(), np.ones(self._shape, np.float32)  # as after a warm-up

    def _noise(self) -> np.ndarray:
        return self._random.standard_normal(self._shape, np.float32)

    def step(self) -> "Simulation":
        gradient = self._noise()
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient * gradient - self._square)
        self._masters -= self._lr * self._mean / np.sqrt(self._square)
        return self

    def tensors(self, dtype: str = "BF16") -> Tensors:
        view = bf16 if dtype == "BF16" else np.copy
        return {f"layers.{number}.weight": (dtype, view(layer)) for number, layer in enumerate(self._masters)}

    def save(self, folder: Path, shards: int = 1, dtype: str = "BF16") -> Path:
        tensors, homes = self.tensors(dtype), {}
        for shard in range(shards):
            name = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
            own = dict(list(tensors.items())[shard::shards])
            save(folder / name, own)
            homes |= dict.fromkeys(own, name)
        if shards > 1:
            metadata = {"total_size": sum(bits.nbytes for _, bits in tensors.values())}
            (folder / "model.safetensors.index.json").write_text(
                json.dumps({"metadata": metadata, "weight_map": homes})
            )
        (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16" if dtype == "BF16" else "float32"}))
        return folder


if __name__ == "__main__":
    simulation = Simulation(layers=16, width=1024)
    for step in (40, 41, 42):
        print("simulated", simulation.step().save(Path(sys.argv[1], f"step-{step}")))
