"""Finds among a save's tensors the model that a config describes, under the names that transformers would save."""

import importlib.util
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.checkpoints.names import saved_names
from pulse_cli.checkpoints.training_state import is_optimizer_tensor
from pulse_cli.formats.errors import InputError, RefusedError
from pulse_cli.formats.torch_tensors import Keys
from pulse_cli.formats.wording import option, some_of
from pulse_cli.inputs import adapters
from pulse_cli.saves.models import one_of
from pulse_cli.saves.outlines import Outline, decoder_outline
from pulse_cli.saves.sharded import Whole, Wholes

log = logging.getLogger("pulse")

Config = dict[str, Any]

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TRAINERS_OWN = re.compile(r"(lr_schedulers?|loops|train_state|dataloader|rng(_states?)?|hyper_parameters)\.")
_TITAN = "tok_embeddings.weight"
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
    note: Callable[..., None]

    def model_in(self, saved: Mapping[Keys, Callable[[], Whole]], config: Config) -> tuple[Wholes, Config]:
        """The config is mended where it is wrong about the class or the tied head. It is empty if there is none."""
        saved = {keys: whole for keys, whole in saved.items() if not _is_training_state(keys)}
        named = {_WRAPPER.sub("", ".".join(keys)): whole for keys, whole in saved.items()}
        if any(map(_MEGATRON.search, named)):
            hint = "export it with Megatron-Bridge, or publish its `export_hf_weights` from the trainer"
            raise InputError(f"{self.label} has Megatron's names and layout, which no engine loads", hint=hint)
        if config and (prefixes := _prefixes(named, _TITAN)) and not config.get("auto_map"):
            named = self._from_torchtitan(self._under(self._chosen(prefixes, named), named), config)
        if config and (found := self._by_config(named, config)):
            return found
        return self._unchecked(saved, config), config

    def _from_torchtitan(self, tensors: Wholes, config: Config) -> dict[str, Callable[[], Whole]]:
        if not importlib.util.find_spec("torchtitan"):
            message = f"{self.label} has torchtitan's names and layout, and torchtitan is not installed"
            raise InputError(message, hint=f"install it; or {_HF_EXPORT}")
        from pulse_cli.weights.reworking import from_torchtitan

        try:
            return {name: _constant(whole) for name, whole in from_torchtitan(tensors, config).items()}
        except InputError as error:
            raise InputError(f"cannot read {self.label} as a model", detail=str(error), hint=_HF_EXPORT) from None

    def _by_config(self, named: Mapping[str, Callable[[], Whole]], config: Config) -> tuple[Wholes, Config] | None:
        """None if only the model's own code knows its tensors."""
        problems: list[list[str]] = []
        base_names, read = set(map(adapters.base_name, named)), dict[str, Wholes]()
        for outline in self._outlines(config, len(named), problems):
            if not (prefixes := _prefixes(base_names, outline.landmark)):
                problems.append([f"{name} is missing" for name in outline.shapes if name not in outline.ties])
                continue
            if (prefix := self._chosen(prefixes, base_names)) not in read:
                read[prefix] = self._under(prefix, named)
            tensors = {name: whole for name, whole in read[prefix].items() if outline.wants(name)}
            if misfits := outline.misfits(tensors):
                problems.append(misfits)
            elif untied := _untied(tensors, outline):
                return self._with_own_head(named, config, untied)
            else:
                once = {outline.ties.get(name, name): whole for name, whole in tensors.items()}
                return outline.as_saved(once), config | {"architectures": [outline.architecture]}
        if not problems:
            return None
        fewest = min(problems, key=len)
        detail = "; ".join(fewest[:3]) + (f", and {len(fewest) - 3:,} more" if len(fewest) > 3 else "")
        hint = f"give the model's own config by {option('files')}, and save the whole model"
        raise RefusedError(f"{self.label} is not the model that its config describes", detail=detail, hint=hint)

    def _outlines(self, config: Config, tensors: int, problems: list[list[str]]) -> Iterator[Outline]:
        """transformers is imported only if the first does not fit."""
        if plain := decoder_outline(config, most_layers=max(tensors, 1024)):
            yield plain
        if not config.get("model_type") or config.get("auto_map"):
            return
        if all(map(importlib.util.find_spec, ["torch", "transformers"])):
            from pulse_cli.weights.reworking import transformers_outlines

            if outlines := transformers_outlines(json.dumps(config).encode()):
                yield from outlines
                return
        if not problems:
            hint = "install pulse's transformers extra, or a transformers that has this model"
            raise InputError(f"cannot tell how a {config['model_type']} model is saved", hint=hint)

    def _with_own_head(
        self, named: Mapping[str, Callable[[], Whole]], config: Config, untied: str
    ) -> tuple[Wholes, Config] | None:
        """Some ways of sharding untie the head, and then it is trained apart."""
        if config.get("tie_word_embeddings") is False or config.get("is_encoder_decoder"):
            raise RefusedError(f"{self.label} has other values in {untied} than in the tensor that it is tied to")
        self.note("%s differs from the embeddings, so the config now says that they are not tied", untied)
        inner = (
            {"text_config": config["text_config"] | {"tie_word_embeddings": False}} if "text_config" in config else {}
        )
        return self._by_config(named, config | inner | {"tie_word_embeddings": False})

    def _chosen(self, prefixes: Collection[str], names: Collection[str]) -> str:
        paths = {prefix: prefix.split(".")[:-1] for prefix in prefixes}
        while len(paths) > 1 and all(paths.values()) and len({path[0] for path in paths.values()}) == 1:
            paths = {prefix: path[1:] for prefix, path in paths.items()}
        by_name = {".".join(path): prefix for prefix, path in paths.items()}
        prefix = by_name[one_of(by_name, self.wanted, self.label)]
        if others := sorted(name for name in names if not name.startswith(tuple(prefixes))):
            self.note("left out the tensors that are no part of the model: %s", some_of(others))
        return prefix

    def _under(self, prefix: str, named: Mapping[str, Callable[[], Whole]]) -> Wholes:
        own = {name: whole() for name, whole in named.items() if adapters.base_name(name).startswith(prefix)}
        return {name.removeprefix(prefix): whole for name, whole in adapters.merged(own, self.lora, self.label).items()}

    def _unchecked(self, saved: Mapping[Keys, Callable[[], Whole]], config: Config) -> Wholes:
        """The one state dict, under its own names."""
        holders = {"".join(f"{key}." for key in keys[:-1]): keys[:-1] for keys in saved}
        large = {keys[:-1] for keys, whole in saved.items() if len(holders) == 1 or len(whole().shape) > 1}
        if not (prefixes := [prefix for prefix, holder in holders.items() if holder in large]):
            raise InputError(f"{self.label} holds no weights")
        holder = holders[self._chosen(prefixes, [".".join(keys) for keys in saved])]
        own = {keys[-1]: whole() for keys, whole in saved.items() if keys[:-1] == holder}
        names = saved_names(own)
        tensors = adapters.merged({names[name]: whole for name, whole in own.items()}, self.lora, self.label)
        if config and holder == ("state_dict",) and len({name.partition(".")[0] for name in tensors}) == 1:
            hint = "save the model with `save_pretrained`, or publish from the trainer"
            raise RefusedError(f"cannot tell which prefix of {min(tensors)} the model's own code expects", hint=hint)
        return tensors


def _constant(whole: Whole) -> Callable[[], Whole]:
    return lambda: whole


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
