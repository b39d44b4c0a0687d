"""Start SGLang with `--custom-weight-loader pulse_cli.engines.sglang_worker.load`."""

import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from pulse_cli.engines.inside.live_weights import LiveWeights, hash_of
from pulse_cli.engines.inside.trace import NamedTensors
from pulse_cli.engines.sglang import QUESTION

log = logging.getLogger("pulse")

_INDEX = "model.safetensors.index.json"
_AFTER_OTHER_WRITES = ("post_load_weights", "_refresh_after_direct_weight_update")


def load(model: Any, named_tensors: NamedTensors) -> None:
    """SGLang calls it on every rank. Each name is an order from a follower, and the tensors are empty."""
    if not hasattr(model, "pulse_rank"):
        model.pulse_rank = _Rank(model)
    for order, _ in named_tensors:
        model.pulse_rank.obey(order)


class _Rank:
    """Orders come inside a session of SGLang's, whose end may repack the weights where no trace can follow."""

    def __init__(self, model: Any) -> None:
        self._model, self._weights = model, LiveWeights(model, partial(_load, model, is_whole=False))
        self._reason: str | None = None
        self._error: str | None = None
        self._as_loaded: dict[str, int] | None = None
        self._is_repacked: bool | None = None  # unknown until the first session has ended
        model.get_weights_by_name = partial(self._get_by_name, getattr(model, "get_weights_by_name", None))
        for name in _AFTER_OTHER_WRITES:  # SGLang calls these when it has written weights without `load_weights`
            setattr(model, name, partial(self._forget, getattr(model, name, None)))

    def obey(self, text: str) -> None:
        """It raises nothing, since that would kill the server. The follower asks for the outcome."""
        self._reason = self._error = None
        try:
            order = json.loads(text)
            folder, digest = Path(order["folder"]), order["digest"]
            load_all = partial(self._load_all, folder)
            if order["verb"] == "commit" and self._weights.digest:
                self._reason = self._weights.commit_or_reload(load_all, folder, digest)
                return
            if order["verb"] == "commit":
                self._reason = "the server's weights were replaced while the changes were on their way"
            self._weights.reload(load_all, folder, digest)
            if self._is_repacked is None:
                self._as_loaded = self._hashes()
        except Exception as error:
            log.exception("cannot load the version")
            self._error = f"{type(error).__name__}: {error}"

    def _answer(self, verb: str, folder: str = "", digest: str = "", changes: str = "") -> Any:
        if verb == "sees":
            return Path(folder).is_dir()
        if verb == "prepare":
            if self._is_repacked is not False and self._weights.digest:
                return "the engine repacks its weights after a load"
            return self._weights.prepare_from(Path(changes), Path(folder), digest)
        if verb == "outcome":
            return self._outcome(digest)
        return self._weights.digest

    def _outcome(self, digest: str) -> dict[str, str | None]:
        as_loaded, self._as_loaded = self._as_loaded, None
        if as_loaded is not None:
            self._is_repacked = as_loaded != self._hashes()
        doubt = None if self._weights.digest == digest else "someone else has loaded other weights meanwhile"
        return {"reason": self._reason, "error": self._error or doubt}

    def _get_by_name(self, original: Callable[..., Any] | None, name: str, *arguments: Any, **options: Any) -> Any:
        """The route carries only a list of floats, so each is a byte of the answer."""
        if not name.startswith(QUESTION):
            return original(name, *arguments, **options) if original else None
        try:
            answer = self._answer(**json.loads(name.removeprefix(QUESTION)))
        except Exception as error:  # the other ranks wait for this one
            answer = error
        answers = _of_every_rank(answer)
        if any(isinstance(answer, Exception) for answer in answers):
            log.error("cannot answer %s: %s", name, answers)
            return None
        return [float(byte) for byte in json.dumps(answers).encode()]

    def _forget(self, original: Callable[..., Any] | None, *arguments: Any, **options: Any) -> Any:
        self._weights.digest = None
        return original(*arguments, **options) if original else None

    def _load_all(self, folder: Path) -> None:
        files = sorted(folder.glob("*.safetensors"))
        if (folder / _INDEX).exists():  # SGLang too reads only the files that the index names
            files = sorted({folder / name for name in json.loads((folder / _INDEX).read_text())["weight_map"].values()})
        if not files:
            raise FileNotFoundError(f"there are no weights in {folder}")
        _load(self._model, (pair for path in files for pair in _tensors_in(path)), is_whole=True)

    def _hashes(self) -> dict[str, int]:
        """Of each parameter's place and bits."""
        return {
            f"{name} at {parameter.data_ptr()} by {parameter.stride()}": hash_of(parameter)
            for name, parameter in self._model.named_parameters()
        }


def _load(model: Any, weights: NamedTensors, *, is_whole: bool) -> None:
    """As a reload from disk does it, which renames the scales of some formats on their way to the model."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    with torch.no_grad():
        DefaultModelLoader.load_weights_only(
            model, weights, next(model.parameters()).device, validate_complete=is_whole
        )


def _tensors_in(path: Path) -> NamedTensors:
    with safe_open(path, "pt") as file:
        yield from ((name, file.get_tensor(name)) for name in file.offset_keys())


def _of_every_rank(answer: Any) -> list[Any]:
    """Only the first rank's reply leaves the server."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    return list(control_request_all_gather_object(answer))
