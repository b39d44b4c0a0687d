"""What transformers does to a model's tensors when it saves them, and what it declares about them."""

import contextlib
import copy
import importlib.util
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.weights.conversions import Conversion, without_data
from pulse_cli.weights.tensors import Named, State, Weights
from pulse_cli.weights.wrappers import transformers_model


def conversions(model: Any, tensors: Sequence[Named]) -> Iterator[Conversion]:
    """The model's own first. That depends on the checkpoint that it was loaded from, so others may differ."""
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        yield partial(_unconverted, model)
        return
    from transformers.conversion_mapping import get_model_conversion_mapping

    yield partial(_converted, model, tensors, getattr(model, "_weight_conversions", None))
    yield partial(_converted, model, tensors, None)
    yield partial(_converted, model, tensors, get_model_conversion_mapping(model, add_legacy=False))


def _unconverted(model: Any, state: State) -> State:
    if getattr(model, "_checkpoint_conversion_mapping", None):
        raise ValueError("it renames its tensors, which needs transformers 5")
    return state


def _converted(model: Any, tensors: Sequence[Named], mapping: object, state: State) -> State:
    from transformers.core_model_loading import revert_weight_conversion

    # Conversions ask the model for shapes, which under ZeRO-3 or PEFT it would not give.
    stand_in: Any = object.__new__(type(model))
    by_name = {name: named for named in tensors for name in named.names}
    vars(stand_in).update(vars(model), _weight_conversions=mapping)
    vars(stand_in)["get_parameter"] = lambda name: without_data(by_name[name])
    converted: State = revert_weight_conversion(stand_in, state)
    return converted


def saved_places(model: Any, tensors: Sequence[Named]) -> dict[str, int]:
    """The names that the model saves, one for each tensor but those that it leaves out."""
    from transformers.modeling_utils import _get_tied_weight_keys

    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer and not type(quantizer).get_state_dict_and_metadata.__qualname__.startswith("HfQuantizer."):
        raise ValueError("its quantiser saves other tensors than it holds")
    ignored, duplicates = set(model._keys_to_ignore_on_save or ()), _get_tied_weight_keys(model)
    places = {}
    for place, named in enumerate(tensors):
        if names := [name for name in named.names if name not in ignored]:
            originals = [name for name in names if len(names) == 1 or not _matches(name, duplicates)]
            if len(originals) > 1:  # `save_pretrained` refuses it too
                raise ValueError(f"{originals[0]} and {originals[1]} are one tensor, which no loader would know")
            places[originals[0] if originals else max(names)] = place
    return places


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def declared_fp32(model: Any, tensors: Sequence[Named]) -> set[str]:
    """The names of the FP32 tensors that stay so when this model is loaded in BF16."""
    names = {name for named in tensors if named.tensor.dtype == torch.float32 for name in named.names}
    if not names:
        return names
    is_half = any(named.tensor.dtype in (torch.bfloat16, torch.float16) for named in tensors)
    # The second list is for FP16 alone, and has tensors as large as T5's `wo`. It counts where a trainer follows it.
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * is_half]
    modules = [module for module in model.modules() if hasattr(module, "_keep_in_fp32_modules")]
    globs = {glob for module in modules for name in lists for glob in getattr(module, name, None) or ()}
    patterns = [glob.replace("*", ".*") for glob in globs]
    # Some models declare nothing, and just build a tensor as FP32, such as Zamba's A_log.
    if new := outline(model):
        built = {name for name, value in new.items() if value.dtype == torch.float32}
    else:  # a weight or bias in FP32 is a trainer's doing
        built = {name for name in names if is_half and not name.endswith((".weight", ".bias", "_proj"))}
    return {name for name in names if name in built or _matches(name, patterns)}


def own_config(weights: Weights) -> dict[str, Any]:
    """That of the transformers model which these weights are or hold. Empty if there is none."""
    modules = weights.modules() if isinstance(weights, torch.nn.Module) else ()
    model = next(filter(None, map(transformers_model, modules)), None)
    return dict(model.config.to_dict()) if model is not None else {}


def model_of(config: bytes) -> Any:
    """The model that a `config.json` describes, without data. None unless transformers itself has that."""
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.device("meta"),
        tempfile.TemporaryDirectory() as folder,
    ):
        import transformers
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        fields = json.loads(config)
        # A model that was built from its config, and not loaded, does not name its class there.
        names = fields.get("architectures") or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[fields["model_type"]]]
        if issubclass(kind := getattr(transformers, names[0]), transformers.PreTrainedModel):
            Path(folder, CONFIG).write_bytes(config)  # only its reader of files decodes infinities
            return kind(kind.config_class.from_json_file(Path(folder, CONFIG)))
    return None


def outline(model: Any) -> State:
    """A new BF16 model with the same config, without data. Empty where that says nothing about this one."""
    from transformers.modeling_utils import set_zero3_state

    if getattr(model.config, "quantization_config", None) is None:
        with (
            contextlib.suppress(Exception),  # a subclass may need more than its config
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            torch.device("meta"),
            _Bf16ByDefault(),
            set_zero3_state(),  # or ZeRO-3 would partition the new model's parts
        ):
            state = type(model)(_without_dtypes(copy.deepcopy(model.config))).state_dict()
            return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {}


def _without_dtypes(config: Any) -> Any:
    config.dtype = None
    for inner in vars(config).values():
        if hasattr(inner, "sub_configs"):
            _without_dtypes(inner)
    return config


class _Bf16ByDefault(torch.overrides.TorchFunctionMode):
    """`torch.set_default_dtype` would do this to the trainer's other threads too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_fp32(result) or not isinstance(result, torch.Tensor) or func is torch.Tensor.float:
            return result
        return result if any(map(_is_fp32, tree_leaves((args, kwargs)))) else result.bfloat16()


def _is_fp32(value: object) -> bool:
    return (value.dtype if isinstance(value, torch.Tensor) else value) is torch.float32
