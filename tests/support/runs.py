"""A simulated LoCo run on a small model, and a plain reading of its state."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import pulse_cli
from pulse_cli.formats.shard import Shard

IN_STEP = {"overlap": 0, "one_download": False, "outer_lr": 0.7}
"""For a run of the rounding gate whose trainers wait for each merge, and fetch every shard."""


def save(folder, tensors):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(folder, "model.safetensors"))
    return Path(folder)


def initial(seed=0, shapes=None):
    draws = np.random.default_rng(seed)
    shapes = shapes or {"embed.weight": (50, 40), "layer.weight": (40, 40), "layer.bias": (3,)}
    floats = {name: 0.02 * draws.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return floats | {"steps": np.array([7])}


def trained(weights, seed, size=1e-5):
    draws = np.random.default_rng(seed)
    return {
        name: w + size * draws.standard_normal(w.shape, np.float32) if w.dtype == np.float32 else w + 1
        for name, w in sorted(weights.items())
    }


def pulled(url, number=None, dest="pulled", **options):
    pulse_cli.loco_pull(url, dest, round=number, switch=True, **options)
    return load_file(Path(dest, "model.safetensors"))


def play(url, number, names="ab", **options):
    """These trainers train from the round before, and push."""
    start = pulled(url, number - 1, **options)
    return [
        pulse_cli.loco_push(
            save(f"{name}{number}", trained(start, [number, ord(name)])),
            url,
            trainer=name,
            round=number,
            state="state",
            **options,
        )
        for name in names
    ]


def sent_by(shard, weights):
    """Of a model that has one page, as a dense array."""
    data, dense = shard.read_bytes(), np.zeros(weights, np.float32)
    sent = Shard(lambda at, size: data[at : at + size], len(data), "").page(0, None, weights)
    dense[sent.indices] = sent.values
    return dense


def bits(tensors):
    return {name: (array.dtype, array.tobytes()) for name, array in tensors.items()}


def start(url="run", trainers="a,b", model=None, send=0, **settings):
    """With the paper's gate, under which a trainer may pull the global weights. `send=None` is the default run."""
    return pulse_cli.loco_init(save("model", model or initial()), url, trainers=trainers, send=send, **settings)


def forget_cache():
    shutil.rmtree(os.environ["PULSE_CACHE_DIR"], ignore_errors=True)


def train(url, name, size=1e-5, change=lambda weights: weights, **options):
    """A trainer pulls its start and trains. Gives the call that pushes the result."""
    result = pulse_cli.loco_pull(url, f"start-{name}", switch=True, trainer=name, state="state", **options)
    number, weights = result.round + 1, load_file(f"start-{name}/model.safetensors")
    folder = save(f"{name}{number}", change(trained(weights, [number, ord(name[0])], size)))
    return partial(pulse_cli.loco_push, folder, url, trainer=name, round=number, state="state", **options)


def merge_of(url, names="ab", **options):
    """A whole round."""
    for name in names:
        train(url, name, **options)()
    return pulse_cli.loco_merge(url)
