"""Start vLLM with `--worker-extension-cls pulse_cli.engines.vllm_worker.PulseWorker`."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from pulse_cli.engines.inside.live_weights import LiveWeights, hash_of
from pulse_cli.engines.inside.trace import NamedTensors
from pulse_cli.engines.vllm import ASLEEP, PREPARING

_OTHER_WRITES = ("reload_weights", "update_weights", "reset_weights")  # they may go past the model's loader
_BESIDE = "PulseWorker+"


class PulseWorker:
    """vLLM mixes this into its worker, which brings `get_model` and `reload_weights`.

    With data parallelism only one rank's answer comes back. So each worker reloads by itself if it must.
    """

    _pulse_weights: LiveWeights | None = None
    _pulse_sleeps = False

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """An extension may not override a method, and this is its only say before the first load."""
        worker: Any = super().__new__(cls)
        if hasattr(worker, "load_model"):
            worker.load_model = partial(_watching_the_first_load, worker, worker.load_model)
        if hasattr(worker, "sleep"):
            _watch_sleep(worker)
        own: Self = worker
        return own

    def pulse_digest(self) -> str | None:
        return ASLEEP if self._pulse_sleeps else _live_weights(self).digest

    def pulse_sees(self, weights_path: str, digest: str) -> dict[str, bool]:
        return {"sees": Path(weights_path).is_dir()}

    def pulse_prepare(self, weights_path: str, digest: str, changes_path: str) -> None:
        """It only starts the work, since the engine stands still during a call."""
        if not self._pulse_sleeps:
            _live_weights(self).start_preparing(Path(changes_path), Path(weights_path), digest)

    def pulse_prepared(self) -> str | None:
        """Gives the reason if only a full reload will do."""
        preparation = _live_weights(self).preparation
        return preparation.result() if preparation.done() else PREPARING

    def pulse_commit(self: Any, weights_path: str, digest: str) -> str | None:
        """Gives the reason if it had to reload."""
        if self._pulse_sleeps:
            return ASLEEP
        load_all = partial(self.reload_weights, weights_path=weights_path)
        reason = _live_weights(self).commit_or_reload(load_all, Path(weights_path), digest)
        if renew_draft := getattr(getattr(self, "model_runner", None), "on_target_weights_replaced", None):
            renew_draft()
        return reason

    def pulse_update(self: Any, weights_path: str, digest: str) -> str | None:
        """A full reload."""
        if self._pulse_sleeps:
            return ASLEEP
        _live_weights(self).reload(partial(self.reload_weights, weights_path=weights_path), Path(weights_path), digest)
        return None

    def pulse_checksums(self: Any) -> dict[str, str]:
        return {name: f"{hash_of(value):x}" for name, value in self.get_model().named_parameters()}


def extension_beside(own: str) -> str:
    """vLLM takes the name of one extension. This one's stands for both pulse's and a user's `own`."""
    return f"{__name__}.{_BESIDE}{own.replace('.', '+')}" if own else f"{__name__}.PulseWorker"


def __getattr__(name: str) -> type:
    if not name.startswith(_BESIDE):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    own = pkgutil.resolve_name(name.removeprefix(_BESIDE).replace("+", "."))
    both = globals()[name] = own if issubclass(own, PulseWorker) else type(name, (own, PulseWorker), {})
    return both


def _live_weights(worker: Any, model: Any = None) -> LiveWeights:
    weights: LiveWeights | None = worker._pulse_weights
    if weights is None:
        model = worker.get_model() if model is None else model
        weights = worker._pulse_weights = LiveWeights(model, partial(_load_some, worker), partial(_renew, worker))
        for name in _OTHER_WRITES:
            if hasattr(worker, name):
                setattr(worker, name, partial(_forgetting, weights, getattr(worker, name)))
    return weights


def _watching_the_first_load(worker: Any, load_model: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """From the first model's first weight on. A draft model comes second."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def watched(loader: Any, model: Any, *rest: Any, **more: Any) -> Any:
        DefaultModelLoader.load_weights = load_weights
        watching.enter_context(_live_weights(worker, model).first_load())
        return load_weights(loader, model, *rest, **more)

    with contextlib.ExitStack() as watching:
        watching.callback(setattr, DefaultModelLoader, "load_weights", load_weights)
        DefaultModelLoader.load_weights = watched
        return load_model(*arguments, **options)


def _forgetting(weights: LiveWeights, write: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    weights.forget()
    return write(*arguments, **options)


def _watch_sleep(worker: Any) -> None:
    """Every level gives up the weights' memory, and level 2 keeps no copy."""
    sleep, wake_up = worker.sleep, worker.wake_up

    def asleep(level: int = 1, **options: Any) -> Any:
        _live_weights(worker).preparation.result()  # it reads that memory
        if level > 1:
            _live_weights(worker).forget()
        worker._pulse_sleeps = True
        return sleep(level, **options)

    def awake(tags: list[str] | None = None) -> Any:
        result = wake_up(tags)
        worker._pulse_sleeps &= bool(tags) and "weights" not in (tags or ())
        return result

    worker.sleep, worker.wake_up = asleep, awake


def _load_some(worker: Any, weights: NamedTensors) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import is_deferred_attention_layer

    model = worker.get_model()
    with set_current_vllm_config(worker.vllm_config), _in_the_same_memory(model):
        model.load_weights(weights)
        if finalize := _finalizer():
            finalize(model)
            return
        for layer in filter(is_deferred_attention_layer, model.modules()):  # latent attention keeps derived matrices
            layer.process_weights_after_loading(worker.model_config.dtype)


def _finalizer() -> Callable[[Any], None] | None:
    """From vLLM 0.34 on, it runs the hooks of all modules, and so does every reload."""
    from vllm.model_executor.model_loader import weight_utils

    return getattr(weight_utils, "finalize_model_weights", None)


def _renew(worker: Any) -> None:
    """The steps of a first load that a reload leaves out."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    model = worker.get_model()
    with set_current_vllm_config(worker.vllm_config), _in_the_same_memory(model):
        if worker.device.type == "cpu" and worker.model_config.quantization is None:  # it repacks heads and experts
            for module in model.modules():
                if isinstance(module, ParallelLMHead):
                    module.quant_method.process_weights_after_loading(module)
                elif kernel := getattr(getattr(module, "quant_method", None), "moe_kernel", None):
                    kernel.fused_experts.process_weights_after_loading(module)
        if hasattr(model, "process_weights_after_loading") and not _finalizer():
            model.process_weights_after_loading()


@contextlib.contextmanager
def _in_the_same_memory(model: torch.nn.Module) -> Iterator[None]:
    """A hook may put a new tensor in an old one's place, but a CUDA graph goes on reading the old memory."""
    holders = [held for module in model.modules() for held in (vars(module), module._parameters, module._buffers)]
    before = [(held, name, old.data) for held in holders for name, old in held.items() if isinstance(old, torch.Tensor)]
    yield
    for held, name, old in before:
        new = held.get(name)
        is_alike = isinstance(new, torch.Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)
        if is_alike and isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
            new.data = old.copy_(new.data)
