"""A PEFT model as its adapter alone."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pulse_cli.checkpoints.configs import UNREPEATABLE, base_alteration
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.formats.wording import option
from pulse_cli.weights.tensors import State
from pulse_cli.weights.wrappers import inner_module, is_a

ADAPTER_FILE = "adapter_model.safetensors"

_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")

_PEFT_PREFIX, _PEFT_WRAPPERS = "base_model.model.", ("base_layer", "original_module", "token_adapter")


def check_lora(lora: str, cast: str | None) -> None:
    if lora not in ("merged", "adapter"):
        raise InputError(f"{option('lora', lora)} is unknown", hint="choose 'merged' or 'adapter'")
    if cast == "fp8" and lora == "adapter":
        raise InputError("an adapter cannot be cast to fp8", hint="publish it merged, or with cast='bf16'")


def has_adapters(weights: object) -> bool:
    return hasattr(inner_module(weights), "peft_config")


def base_name(name: str) -> str:
    """What a tensor was called before PEFT wrapped the model and its layers."""
    if not name.startswith(_PEFT_PREFIX):
        return name
    return ".".join(part for part in name.removeprefix(_PEFT_PREFIX).split(".") if part not in _PEFT_WRAPPERS)


def _peft_model(weights: object) -> Any:
    model = inner_module(weights)
    if not is_a(model, "PeftModel"):
        raise InputError(f"{option('lora', 'adapter')} needs a PeftModel, as `get_peft_model` gives")
    if len(model.active_adapters) != 1:
        raise InputError(f"{option('lora', 'adapter')} needs one active adapter, not {len(model.active_adapters)}")
    check_is_no_prompt(model)
    return model


def check_is_no_prompt(model: Any) -> None:
    if model.active_peft_config.is_prompt_learning:
        raise InputError("cannot publish a learned prompt from memory", hint="save it, and push that")


def check_base_can_be_remade(weights: object) -> None:
    alteration = base_alteration(_peft_model(weights).active_peft_config.to_dict())
    if alteration and alteration.startswith(UNREPEATABLE):
        raise InputError(
            "cannot publish this adapter alone",
            detail=f"init_lora_weights='{alteration}' has altered the base in a way that no loader can repeat",
            hint="publish it merged; or serve the altered base, and set init_lora_weights=True in the adapter's config",
        )


def adapter_conversion(weights: object) -> Callable[[State], State]:
    model = _peft_model(weights)
    from peft import get_peft_model_state_dict

    return functools.partial(get_peft_model_state_dict, model, adapter_name=model.active_adapters[0])


def check_takes_adapter(weights: object, config: bytes | None) -> None:
    """The same tensors are another model under another scaling, on an altered base, or beside a merged copy."""
    model = inner_module(weights)
    if not is_a(model, "PeftModel"):
        return
    if any(getattr(module, "merged_adapters", None) for module in model.modules() if is_a(module, "BaseTunerLayer")):
        raise InputError("cannot load into a model whose adapter is merged", hint="call `unmerge_adapter()` first")
    published = json.loads(config or "{}")
    for name in _SCALING:
        if name in published and (own := getattr(model.active_peft_config, name, None)) != published[name]:
            detail = f"its {name} is {published[name]}, and the model's is {own}"
            raise WrongBaseError("this adapter is for another configuration", detail=detail)
    needed, done = base_alteration(published), base_alteration(model.active_peft_config.to_dict())
    if published and needed != done:
        raise WrongBaseError(
            "this adapter is for another base",
            detail=f"its base was altered by {needed or 'nothing'}, and the model's by {done or 'nothing'}",
            hint="make the model with the trainer's `init_lora_weights`, or publish the adapter merged",
        )


def adapter_settings(weights: object) -> str:
    """All that `adapter_files` depends on."""
    return repr(_peft_model(weights).active_peft_config)


def adapter_files(weights: object) -> dict[str, bytes]:
    """What PEFT saves beside the adapter's tensors."""
    model = _peft_model(weights)
    stand_ins = {name: torch.zeros(1, 1) for name in model.state_dict()}  # the real ones may be on other ranks
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(
            folder, selected_adapters=model.active_adapters, state_dict=stand_ins, save_embedding_layers=False
        )
        files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ADAPTER_FILE)
        return {file.name: file.read_bytes() for file in files}
