"""Which models a save holds, and in which files. The files' names tell nearly all of it."""

import contextlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pulse_cli.checkpoints.completeness import missing_ranks
from pulse_cli.checkpoints.configs import ADAPTER_CONFIG, CONFIG, parsed_config
from pulse_cli.checkpoints.contents import InputFile, open_input
from pulse_cli.checkpoints.indexes import shards_named_by
from pulse_cli.checkpoints.leftovers import is_leftover
from pulse_cli.checkpoints.listing import Selection, list_files, matches
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import open_files
from pulse_cli.checkpoints.training_state import TRAINING_STATE, is_optimizer_tensor
from pulse_cli.formats import limits, safetensors
from pulse_cli.formats.errors import InputError, SetupError
from pulse_cli.formats.fields import MALFORMED, typed
from pulse_cli.formats.wording import option, some_of
from pulse_cli.saves import sharded, step_names, zero


class Kind(IntEnum):
    """Where a save has one model in several forms, the first of these is read."""

    RANKS = 0  # verl's safetensors of the same weights come last, and only if it is asked for them
    SAFETENSORS = 1
    DEEPSPEED = 2
    DISTRIBUTED = 3
    SLICES = 4
    TORCH = 5


_DEEPSPEED = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt|layer_\d+.*-model_states\.pt")
_RANK = re.compile(r"(.+?)(?:_world_size_(\d{1,9}))?[-_]rank[-_]?\d+\.(?:pt|pth|bin)")
_TITAN_RANK = re.compile(r"model_\d+\.pt")  # beside a metadata.pkl
_SHARD = re.compile(r"(?:shard-\d{5}-)?(.*?)(?:-\d+-of-(\d{1,9})|(?<=consolidated)\.\d+)?", re.DOTALL)
_INDEX = "model.safetensors.index.json"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_SETTINGS = ("training_args.bin", "meta.pt", "common.pt", "data.pt", "data_[0-9]*.pt", "dl_state_dict*.bin")
_LOADED = re.compile(r"(adapter_|diffusion_pytorch_)?model\.safetensors|(adapter|(diffusion_)?pytorch)_model\.bin")
_NAMELESS = re.compile(
    r"(adapter_|pytorch_|diffusion_pytorch_)?model|pytorch_model_fsdp(_0)?|consolidated|huggingface|(lora_)?adapter"
    r"|tokenizer|dist_ckpt|sharded|checkpoint|global_step\d+|mp_rank_[\d_]+|model_optim_rng|"
)
"""The names of files and folders that do not tell one model of a save from another."""
_ROLES = ("actor", "critic", "ref")
_PIPELINES = ("model_index.json", "modules.json")  # diffusers and sentence-transformers keep one model in many folders


class Model(NamedTuple):
    """`name`, such as `actor`, tells it from the others of its save. `parts` counts its ranks or shards, or is 0."""

    name: str
    kind: Kind
    folder: str
    stem: str
    parts: int
    files: list[str]

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    @property
    def is_found_by_loaders(self) -> bool:
        """Whether its files have the names that `save_pretrained` gives."""
        is_whole = self.kind in (Kind.SAFETENSORS, Kind.TORCH)
        return is_whole and bool(_LOADED.fullmatch(self.stem + posixpath.splitext(self.files[0])[1]))

    @property
    def precedence(self) -> tuple[bool, Kind, bool]:
        """Among the forms of one model. verl puts a copy of the adapter beside the whole."""
        return posixpath.basename(self.folder) == "lora_adapter", self.kind, not self.is_found_by_loaders


class TrainerSave:
    """A folder, or one file, as a trainer has left it."""

    def __init__(self, place: Place, selection: Selection) -> None:
        self.place, self.selection, self._is_file = place, selection, not place.is_dir()
        present = [place.name] if self._is_file else list_files(place)
        self.files = dict.fromkeys(path for path in present if not is_leftover(path))

    @cached_property
    def models(self) -> list[Model]:
        """In the order of their precedence."""
        found = defaultdict[tuple[str, Kind, str, str, int], list[str]](list)
        for path in self.files:
            for stem, kind, parts in self._kinds_of(path):
                folder = posixpath.dirname(path)
                found["" if self._is_file else _name_of(f"{folder}/{stem}"), kind, folder, stem, parts].append(path)
        models = [Model(*key, files) for key, files in found.items()]
        return sorted((model for model in models if not self._is_stale(model, models)), key=lambda m: m.precedence)

    def at(self, path: str) -> Place:
        return self.place if self._is_file or not path else self.place / path

    @property
    def is_servable(self) -> bool:
        """Whether loaders take it as it lies, as far as names tell."""
        return self._is_in_safetensors or any(model.is_found_by_loaders and not model.folder for model in self.models)

    @property
    def can_be_cast(self) -> bool:
        """As it lies. Beside its safetensors, the Trainer leaves a second copy of an FSDP model."""
        has_copy = any(model.kind is Kind.TORCH and not model.name for model in self.models)
        return self._is_in_safetensors and not has_copy

    @property
    def _is_in_safetensors(self) -> bool:
        """Or in no form at all that is read as a model. verl's `huggingface` folder lies too deep to count."""
        plain = [model for model in self.models if model.kind is Kind.SAFETENSORS]
        if any(not model.folder for model in plain) or self.files.keys() & _PIPELINES:
            return True
        return all(model in plain and "huggingface" not in model.folder.split("/") for model in self.models)

    def is_pretrained(self, model: Model) -> bool:
        """Whether it lies with its config as `save_pretrained` leaves it, and so has the right names."""
        config = posixpath.join(model.folder, ADAPTER_CONFIG if model.is_adapter else CONFIG)
        return model.is_found_by_loaders and config in self.files and config in self.selection

    def chosen(self, wanted: str | None) -> tuple[Model, str | None] | None:
        """The model, and the name that is still to choose within its files. None where the save is a whole of parts."""
        if not self.models or self.files.keys() & _PIPELINES:
            return None
        for model in self.models if wanted is None else ():
            if model.kind is Kind.SAFETENSORS and not model.folder and self.is_pretrained(model):
                return model, None
        by_name = self._by_name()
        # verl writes the roles in turn, and deletes each on its own. So a watcher must not stop at this.
        if by_name.keys() <= set(_ROLES) and (role := wanted or "actor") in _ROLES and role not in by_name:
            hint = f"wait until it is saved, or choose by {option('model', min(by_name))}"
            raise InputError(f"{self.place} has no {role}, but only {some_of(sorted(by_name))}", hint=hint)
        if len(by_name) > 1:
            return by_name[one_of(by_name, wanted, self.place)], None
        (only,) = by_name.values()
        is_named = wanted in (only.name, *_words(only.name)) or (wanted in _ROLES and wanted == self.place.name)
        return only, None if is_named else wanted

    def _by_name(self) -> dict[str, Model]:
        """The first form of each model. Where several come first, as two steps of DeepSpeed do, paths name them."""
        forms = defaultdict[str, list[Model]](list)
        for model in self.models:
            if not forms[model.name] or forms[model.name][0].precedence == model.precedence:
                forms[model.name].append(model)
        models = [model for alike in forms.values() for model in alike]
        if len(models) > 1:
            models = list(filter(self._has_weights, models)) or models
        by_name = {}
        for model in models:
            folders = [other.folder for other in models if other.name == model.name]
            path = model.folder if model.folder and folders.count(model.folder) == 1 else model.files[0]
            name = model.name if len(folders) == 1 else path
            by_name[name] = model._replace(name=name)
        return by_name

    def open(self, model: Model) -> tuple[sharded.Saved, list[InputFile]]:
        if missing := next(missing_ranks(model.files, self.files), None):
            raise InputError(f"a rank of {self.place} is missing: {missing}", hint="wait until it is saved")
        files = [open_input(self.at(path)) for path in model.files]
        match model.kind:
            case Kind.DEEPSPEED:
                return zero.of_deepspeed(files), files
            case Kind.DISTRIBUTED if files[0].shown.name != ".metadata":
                detail = "torch writes that file last, and loads nothing without it"
                raise InputError(f"{self.at(model.folder)} has .distcp files but no .metadata", detail=detail)
            case Kind.DISTRIBUTED:
                return sharded.of_distributed(files), files
            case Kind.SAFETENSORS | Kind.SLICES:
                return sharded.of_safetensors(files), files
        return sharded.of_torch_files(files), files

    def folders_of(self, model: Model) -> list[str]:
        """Those that may hold its config and tokenizer, the model's own first."""
        folders = {posixpath.dirname(path) for path in self.files} if not self._is_file else set()
        own = (folder for folder in folders if _name_of(folder) in (_name_of(model.folder), ""))
        return sorted(own, key=lambda folder: (folder != model.folder, not _name_of(folder), folder))

    def small_file(self, path: str) -> bytes:
        file = open_input(self.at(path))
        limits.require(file.size, limits.CONFIG_BYTES, f"the size of {file.shown}")
        return file.read(0, file.size)

    def stated_step(self, model: Model | None) -> int | None:
        """By the model's name, that of the save which it is a part of, or else its metadata."""
        inner = [name for name in model.name.split("/") if step_names.is_labelled(name)] if model else []
        place = self.place
        for path in (os.path.abspath(place), place.resolve()) if isinstance(place, Path) else (place,):  # noqa: PTH100
            if (step := _step_in([*str(path).rstrip("/").split("/"), *inner])) is not None:
                return step
        return self.recorded_step(model)

    def recorded_step(self, model: Model | None = None) -> int | None:
        if not model and len({other.name for other in self.models}) == 1:
            model = self.models[0]
        return record.step if model and (record := self._record_of(model)) else None

    def is_of_lightning(self, model: Model) -> bool:
        return bool((record := self._record_of(model)) and record.is_of_lightning)

    def _record_of(self, model: Model) -> sharded.TorchFile | None:
        """Lightning and DeepSpeed keep their own state with the weights, or in `meta.pt`."""
        if model.kind in (Kind.DEEPSPEED, Kind.TORCH):
            path = min(model.files, key=lambda path: "optim_states" in path)
        else:
            path = posixpath.join(model.folder, "meta.pt")
        with contextlib.suppress(InputError):
            return sharded.TorchFile(open_input(self.at(path))) if path in self.files else None
        return None

    def _is_stale(self, model: Model, models: list[Model]) -> bool:
        """A run that restarts on other ranks saves a step again, beside the old files."""
        path = posixpath.join(model.folder, "fsdp_config.json")
        if model.kind is not Kind.RANKS or path not in self.files:
            return False
        sizes = [other.parts for other in models if other[:4] == model[:4] and other is not model]
        return bool(sizes) and parsed_config(self.small_file(path)).get("world_size") in sizes

    def _kinds_of(self, path: str) -> Iterator[tuple[str, Kind, int]]:
        """If the file is a part of a model: that model's stem, its kind, and its stated number of ranks or shards."""
        folder, name = posixpath.split(path)
        stem, suffix = posixpath.splitext(name)
        stem, shards = typed(_SHARD.fullmatch(stem), re.Match).groups("0")
        if _DEEPSPEED.fullmatch(name):  # its weights are in files that are training state by their names
            if path in replace(self.selection, unasked=()):
                yield "", Kind.DEEPSPEED, 0
        elif not self._is_file and (path not in self.selection or matches(path, TRAINING_STATE + _SETTINGS)):
            return
        elif suffix == ".distcp" or name == ".metadata":
            yield "", Kind.DISTRIBUTED, 0
        elif suffix == ".safetensors" and self._holds_slices(path):
            yield stem, Kind.SLICES, int(shards)
        elif suffix == ".safetensors":
            yield "model" if stem != "model" and path in self._indexed else stem, Kind.SAFETENSORS, int(shards)
        elif rank := _RANK.fullmatch(name):
            yield rank[1], Kind.RANKS, int(rank[2] or 0)
        elif _TITAN_RANK.fullmatch(name) and posixpath.join(folder, "metadata.pkl") in self.files:
            yield "", Kind.RANKS, 0
        elif suffix in _TORCH_SUFFIXES or name.endswith(".pth.tar"):
            yield stem, Kind.TORCH, int(shards)

    @cached_property
    def _indexed(self) -> set[str]:
        """An index may give its shards any names."""
        shards = set[str]()
        for path in (path for path in self.files if posixpath.basename(path) == _INDEX and not self._is_file):
            with contextlib.suppress(InputError, *MALFORMED):
                shards |= shards_named_by(path, open_files(self.place, [path]).files[path])
        return shards

    def _holds_slices(self, path: str) -> bool:
        if not posixpath.basename(path).startswith("shard-") or not self.at(path).is_file():
            return False
        file = open_input(self.at(path))
        size = min(safetensors.header_size(file.read(0, min(file.size, 8))), file.size, limits.HEADER_BYTES)
        return bool(safetensors.slice_offsets(file.read(0, size)))

    def _has_weights(self, model: Model) -> bool:
        """A file of `torch.save` may hold anything. One that does not open may be a model that is being written."""
        with contextlib.suppress(InputError):
            if model.kind is Kind.TORCH:
                tensors = self.open(model)[0].tensors.items()
                return any(not is_optimizer_tensor(".".join(keys)) and len(w().shape) > 1 for keys, w in tensors)
        return True


def _step_in(path: list[str]) -> int | None:
    """The last part states it, or the save above it."""
    for name in reversed(path):
        stem = posixpath.splitext(name)[0] if name.endswith((*_TORCH_SUFFIXES, ".safetensors")) else name
        if step_names.is_labelled(stem):
            with contextlib.suppress(InputError):
                return step_names.step_in(stem)
        if not _NAMELESS.fullmatch(stem) and stem not in _ROLES:
            break
    return None


def _words(name: str) -> list[str]:
    return re.split(r"[./]", name)


def _name_of(path: str) -> str:
    return "/".join(part for part in path.split("/") if not _NAMELESS.fullmatch(part))


def one_of(names: Collection[str], wanted: str | None, label: object) -> str:
    """The name that is `wanted`, or of which that is one part. A model without a name is called `model`."""
    shown = {name or "model": name for name in names}
    if wanted is None and len(names) == 1:
        return next(iter(names))
    near = [name for name in shown if wanted in _words(name)]
    if wanted in shown or len(near) == 1:
        return shown[wanted if wanted in shown else near[0]]
    problem = "holds several models" if wanted is None else f"has no one model named {wanted}"
    hint = f"choose by {option('model', min(shown))}, or the like"
    raise SetupError(f"{label} {problem}", detail=f"it has {some_of(sorted(shown))}", hint=hint)
