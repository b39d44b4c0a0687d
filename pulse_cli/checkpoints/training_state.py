"""Optimizer, scheduler and RNG state, by the names of its files and of its tensors."""

import posixpath
import re
from collections.abc import Iterable

from pulse_cli.checkpoints.listing import matches
from pulse_cli.formats.layout import Spec

TRAINING_STATE = (
    *("optimizer.*", "optimizer_[0-9]*", "optimizer", "optimizers", "optimizer[-_]state*", "*[-_]optimizer.p*t*"),
    *("optim", "optim.*", "optim[-_]state*", "*optim_states.pt", "optim_world_size_*", "distrib_optim.pt"),
    *("scheduler.pt", "scheduler.bin", "scheduler_[0-9]*.bin", "scheduler_state*.pt*", "lr_scheduler*.pt*"),
    *("scaler.pt", "extra_state_world_size_*", "recipe_state.pt", "*dataloader.pt", "sampler.bin"),
    *("rng_state*.pt*", "random_states_*.pkl", "trainer_state.json"),
)
"""As Trainer, Accelerate, DeepSpeed, Megatron, torchtune, NeMo-RL and verl name them."""

_OPTIMIZER_START = re.compile(r"(optim|optimizers?)(_states?|_state_dict)?\.|state\.\d+\.\w+$|opt_state\.")
_MOMENT = re.compile(r"\.(exp_avg|(max_)?exp_avg_sq|momentum_buffer|square_avg)(\.|$)")


def is_optimizer_tensor(name: str) -> bool:
    may_be_moment = "_avg" in name or "_buffer" in name  # far quicker than the search
    return bool(_OPTIMIZER_START.match(name) or (may_be_moment and _MOMENT.search(name)))


def may_name_optimizer_tensors(names: Iterable[str]) -> bool:
    """False for nearly every model, and far quicker than asking of each name."""
    text = "\n".join(["", *names])
    return any(part in text for part in ("\nopt", "\nstate.", "_avg", "_buffer"))


def is_training_state(path: str, layout: Iterable[Spec]) -> bool:
    """Whether a file holds nothing else. One shard of several is not that file: its index needs it."""
    if matches(path, TRAINING_STATE):
        return True
    if not path or path.endswith(".distcp") or "-of-" in posixpath.basename(path):
        return False
    names = [spec.name for spec in layout if spec.is_tensor]
    return bool(names) and all(map(is_optimizer_tensor, names))
