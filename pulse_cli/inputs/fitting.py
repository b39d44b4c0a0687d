"""Finds among a save's tensors the model that a config describes, under the names that transformers would save."""

import importlib.util
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.checkpoints.names import saved_names
from pulse_cli.checkpoints.training_state import is_optimizer_tensor
from pulse_cli.formats.errors import InputError, RefusedError, SetupError
from pulse_cli.formats.torch_tensors import Keys
from pulse_cli.formats.wording import option, some_of
from pulse_cli.inputs import adapters
from pulse_cli.saves.models import one_of
from pulse_cli.saves.outlines import Outline, decoder_outline
from pulse_cli.saves.sharded import Whole, Wholes

Config = dict[str, Any]
Named = Mapping[str, Callable[[], Whole]]

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TRAINERS_OWN = re.compile(
    r"(optimizer_\d+|ema\.state|lr_schedulers?|loops|train_state|dataloader|rng(_states?)?|hyper_parameters)\."
)
_MEGATRON = re.compile(
    r"\.self_attention\.linear_(qkv|proj)\.|(^|\.)language_model\.encoder\.layers\.\d+\.self_attention\."
)
_HF_EXPORT = "have torchtitan export it (last_save_in_hf), or publish from the trainer"


@dataclass(frozen=True)
class Fitting:
    """`wanted` chooses among several models. `lora` has the settings of an adapter, if there are any."""

    label: object
    wanted: str | None
    lora: Mapping[str, Any]
    is_of_lightning: bool
    note: Callable[..., None]

    def model_in(self, saved: Mapping[Keys, Callable[[], Whole]], config: Config) -> tuple[Wholes, Config]:
        """The config is mended where it is wrong about the class or the tied head. It is empty if there is none."""
        saved = {keys: whole for keys, whole in saved.items() if not _is_training_state(keys)}
        named = {_name_of(keys): whole for keys, whole in saved.items()}
        if any(map(_MEGATRON.search, named)):
            hint = "export it with Megatron-Bridge, or publish its `export_hf_weights` from the trainer"
            raise InputError(f"{self.label} has Megatron's names and layout, which no engine loads", hint=hint)
        if config and (prefixes := _titan_prefixes(named)):
            tensors = self._from_torchtitan(self._under(self._chosen(prefixes), prefixes, named), config)
            return replace(self, wanted=None)._by_config(tensors, config)
        if config.get("model_type"):
            try:
                return self._by_config(named, config)
            except InputError as error:
                if isinstance(error, SetupError) or not config.get("auto_map"):
                    raise
            self.note("the model has code of its own, so the names and shapes of its tensors are not checked")
        return self._unchecked(saved, has_config=bool(config)), config

    def _from_torchtitan(self, tensors: Wholes, config: Config) -> Named:
        if not importlib.util.find_spec("torchtitan"):
            message = f"{self.label} has torchtitan's names and layout, and torchtitan is not installed"
            raise InputError(message, hint=f"install it; or {_HF_EXPORT}")
        from pulse_cli.weights.reworking import from_torchtitan

        try:
            converted = from_torchtitan(tensors, config)
        except InputError as error:
            raise InputError(f"cannot read {self.label} as a model", detail=str(error), hint=_HF_EXPORT) from None
        return {name: partial(converted.__getitem__, name) for name in converted}

    def _by_config(self, named: Named, config: Config) -> tuple[Wholes, Config]:
        problems: list[list[str]] = []
        names = set(adapters.base_names(named).values())
        for outline in _outlines(config, len(named)):
            if not (prefixes := _prefixes(names, outline.landmark)):
                problems.append([f"{name} is missing" for name in outline.shapes if name not in names])
                continue
            found = self._under(self._chosen(prefixes), prefixes, named)
            tensors = {name: whole for name, whole in found.items() if outline.wants(name)}
            if misfits := outline.misfits(tensors):
                problems.append(misfits)
                continue
            if untied := _untied(tensors, outline):
                return self._with_own_head(named, config, untied)
            self._note_others(name for name in names if not name.startswith(tuple(prefixes)) or "v_head." in name)
            once = {outline.ties.get(name, name): whole for name, whole in tensors.items()}
            return outline.as_saved(once), config | {"architectures": [outline.architecture]}
        if not problems:
            hint = "install pulse's transformers extra, or a transformers that has this model"
            raise InputError(f"cannot tell how a {config.get('model_type')} model is saved", hint=hint)
        fewest = min(problems, key=len)
        detail = "; ".join(fewest[:3]) + (f", and {len(fewest) - 3:,} more" if len(fewest) > 3 else "")
        hint = f"save the whole model, or give its config by {other_config()}"
        raise RefusedError(f"{self.label} is not the model that its config describes", detail=detail, hint=hint)

    def _with_own_head(self, named: Named, config: Config, untied: str) -> tuple[Wholes, Config]:
        """Some ways of sharding untie the head, and then it is trained apart."""
        if config.get("tie_word_embeddings") is False or config.get("is_encoder_decoder"):
            raise RefusedError(f"{self.label} has other values in {untied} than in the tensor that it is tied to")
        self.note("%s differs from the embeddings, so the config now says that they are not tied", untied)
        mended = config | {"tie_word_embeddings": False}
        if isinstance(inner := config.get("text_config"), dict):
            mended["text_config"] = inner | {"tie_word_embeddings": False}
        return self._by_config(named, mended)

    def _chosen(self, prefixes: Collection[str]) -> str:
        paths = {prefix: prefix.split(".")[:-1] for prefix in prefixes}
        while len(paths) > 1 and all(paths.values()) and len({path[0] for path in paths.values()}) == 1:
            paths = {prefix: path[1:] for prefix, path in paths.items()}
        by_name = {".".join(path): prefix for prefix, path in paths.items()}
        return by_name[one_of(by_name, self.wanted, self.label)]

    def _under(self, prefix: str, prefixes: Collection[str], named: Named) -> Wholes:
        """Without the other models that lie within it."""
        inner = tuple(other for other in prefixes if len(other) > len(prefix))
        names = adapters.base_names(named).items()
        own = {name: named[name]() for name, base in names if base.startswith(prefix) and not base.startswith(inner)}
        return {name.removeprefix(prefix): whole for name, whole in adapters.merged(own, self.lora, self.label).items()}

    def _note_others(self, names: Iterable[str]) -> None:
        if others := sorted(names):
            self.note("left out the tensors that are no part of the model: %s", some_of(others))

    def _unchecked(self, saved: Mapping[Keys, Callable[[], Whole]], has_config: bool) -> Wholes:
        """The one state dict, under its own names."""
        holders = {keys[:-1] for keys in saved}
        large = [keys for keys, whole in saved.items() if len(holders) == 1 or len(whole().shape) > 1]
        if not large:
            raise InputError(f"{self.label} holds no weights")
        modules = {(*keys[:-1], _name_of(keys[-1:]).partition(".")[0]) for keys in large}
        if has_config and (self.is_of_lightning or [keys[:-1] for keys in modules] == [("state_dict",)]):
            return self._module_of_lightning({_name_of(keys): whole for keys, whole in saved.items()}, modules)
        by_prefix = {"".join(f"{key}." for key in keys[:-1]): keys[:-1] for keys in large}
        holder = by_prefix[self._chosen(by_prefix)]
        self._note_others(".".join(keys) for keys in saved if keys[:-1] not in by_prefix.values())
        own = {keys[-1]: whole() for keys, whole in saved.items() if keys[:-1] == holder}
        names = saved_names(own)
        return adapters.merged({names[name]: whole for name, whole in own.items()}, self.lora, self.label)

    def _module_of_lightning(self, named: Named, modules: Collection[Keys]) -> Wholes:
        """The config describes an attribute of the LightningModule, and only the user knows which."""
        prefixes = [f"{'.'.join(keys)}." for keys in modules]
        if self.wanted is None and len(prefixes) == 1:
            hint = f"if the config describes that module, say so by {option('model', min(modules)[-1])}"
            raise SetupError(f"cannot tell whether {min(modules)[-1]} is the model in {self.label}", hint=hint)
        prefix = self._chosen(prefixes)
        own = {name.removeprefix(prefix): whole() for name, whole in named.items() if name.startswith(prefix)}
        return adapters.merged(own, self.lora, self.label)


def other_config() -> str:
    """The options that put another config in the place of a save's own."""
    return f"{option('files')}, with {option('exclude', CONFIG)} if the save has one"


def _outlines(config: Config, tensors: int) -> Iterator[Outline]:
    """transformers is imported only if the first does not fit."""
    if plain := decoder_outline(config, most_layers=max(tensors, 1024)):
        yield plain
    if all(map(importlib.util.find_spec, ["torch", "transformers"])):
        from pulse_cli.weights.reworking import transformers_outlines

        yield from transformers_outlines(json.dumps(config).encode())


def _name_of(keys: Keys) -> str:
    return _WRAPPER.sub("", ".".join(keys))


def _titan_prefixes(names: Collection[str]) -> list[str]:
    """ModernBERT and InternLM2 also have `tok_embeddings`, but not beside their heads."""
    heads = {*_prefixes(names, "lm_head.weight"), *_prefixes(names, "output.weight")}
    return [prefix for prefix in _prefixes(names, "tok_embeddings.weight") if prefix in heads]


def _is_training_state(keys: Keys) -> bool:
    name = ".".join(keys)
    return is_optimizer_tensor(name) or (len(keys) > 1 and bool(_TRAINERS_OWN.match(name)))


def _prefixes(names: Collection[str], landmark: str) -> list[str]:
    return [name.removesuffix(landmark) for name in names if f".{name}".endswith(f".{landmark}")]


def _untied(tensors: Wholes, outline: Outline) -> str | None:
    pairs = ((name, first) for name, first in outline.ties.items() if name in tensors and first in tensors)
    return next((name for name, first in pairs if not _are_equal(tensors[name], tensors[first])), None)


def _are_equal(one: Whole, other: Whole) -> bool:
    if one == other or one.dtype != other.dtype:
        return one == other
    return all(map(np.array_equal, blocks_of(one.run), blocks_of(other.run)))
