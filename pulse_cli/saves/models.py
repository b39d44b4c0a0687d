"""Which models a save holds, and in which files. The files' names tell nearly all of it."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from pulse_cli.checkpoints.completeness import missing_ranks
from pulse_cli.checkpoints.configs import parsed_config
from pulse_cli.checkpoints.contents import InputFile, open_input
from pulse_cli.checkpoints.leftovers import is_leftover
from pulse_cli.checkpoints.listing import Selection, list_files, matches
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.training_state import TRAINING_STATE, is_optimizer_tensor
from pulse_cli.formats import limits, safetensors
from pulse_cli.formats.errors import InputError, SetupError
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
_SHARD = re.compile(r"^shard-\d{5}-|-\d+-of-\d+$")
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_SETTINGS = ("training_args.bin", "meta.pt", "data.pt", "common.pt")
_NAMELESS = re.compile(
    r"(adapter_|pytorch_)?model|pytorch_model_fsdp(_0)?|consolidated(\.\d+)?|huggingface|(lora_)?adapter"
    r"|dist_ckpt|sharded|checkpoint|global_step\d+|mp_rank_[\d_]+|model_optim_rng|"
)
"""The names of files and folders that do not tell one model of a save from another."""
_ROLES = ("actor", "critic", "ref")
_PIPELINES = ("model_index.json", "modules.json")  # diffusers and sentence-transformers keep one model in many folders


class Model(NamedTuple):
    """`name` tells it from the other models of its save, such as `actor`. `ranks` is 0 unless the files state it."""

    name: str
    kind: Kind
    is_adapter: bool
    folder: str
    ranks: int
    files: list[str]


class TrainerSave:
    """A folder, or one file, as a trainer has left it."""

    def __init__(self, place: Place, selection: Selection) -> None:
        self.place, self.selection, self._is_file = place, selection, not place.is_dir()
        present = [place.name] if self._is_file else list_files(place)
        self.files = dict.fromkeys(path for path in present if not is_leftover(path))
        self.models = self._models()

    def at(self, path: str) -> Place:
        return self.place if self._is_file or not path else self.place / path

    @property
    def is_servable(self) -> bool:
        """Whether loaders take it as it lies, as far as names tell."""
        return self.is_in_safetensors or any(_is_bin(model) and not model.folder for model in self.models)

    @property
    def is_in_safetensors(self) -> bool:
        """Or in no form at all that is read as a model. verl's `huggingface` folder lies too deep to count."""
        plain = [model for model in self.models if model.kind is Kind.SAFETENSORS]
        if any(not model.folder for model in plain) or self.files.keys() & _PIPELINES:
            return True
        return all(model in plain and "huggingface" not in model.folder.split("/") for model in self.models)

    def chosen(self, wanted: str | None) -> tuple[Model, str | None] | None:
        """The model, and the name that is still to choose within its files. None where the save is a whole of parts."""
        if not self.models or self.files.keys() & _PIPELINES:
            return None
        by_name = {model.name: model for model in reversed(self.models)}
        if wanted is None and (top := by_name.get("")) and top.kind is Kind.SAFETENSORS and not top.folder:
            return top, None
        if len(by_name) > 1:
            by_name = {name: model for name, model in by_name.items() if self._has_weights(model)} or by_name
        if len(by_name) == 1 and wanted not in by_name:
            return next(iter(by_name.values())), wanted
        return by_name[one_of(by_name, wanted, self.place)], None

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

    def stated_step(self) -> int | None:
        """By its name, that of the save which it is a part of, or else its metadata."""
        names = (self.place.resolve() if isinstance(self.place, Path) else Path(str(self.place))).parts
        for name in reversed([*names[:-1], self.place.name or names[-1]]):
            stem = posixpath.splitext(name)[0] if name.endswith((*_TORCH_SUFFIXES, ".safetensors")) else name
            if step_names.is_labelled(stem):
                with contextlib.suppress(InputError):
                    return step_names.step_in(stem)
            if not _NAMELESS.fullmatch(stem) and stem not in _ROLES:
                break
        return self.recorded_step()

    def recorded_step(self) -> int | None:
        """Lightning and DeepSpeed keep it with the weights, or in `meta.pt`."""
        first = next((model.files for model in self.models if model.kind in (Kind.DEEPSPEED, Kind.TORCH)), [])
        paths = ["meta.pt"] if "meta.pt" in self.files else [path for path in first if "optim_states" not in path]
        with contextlib.suppress(InputError):
            return sharded.TorchFile(open_input(self.at(paths[0]))).step if paths else None
        return None

    def _models(self) -> list[Model]:
        found = defaultdict[tuple[str, Kind, bool, str, int], list[str]](list)
        for path in self.files:
            for stem, kind, ranks in self._kinds_of(path):
                folder = posixpath.dirname(path)
                is_adapter = stem == "adapter_model" and posixpath.basename(folder) == "lora_adapter"
                found[_name_of(f"{folder}/{stem}"), kind, is_adapter, folder, ranks].append(path)
        models = [Model(*key, files) for key, files in found.items()]
        worlds = [model for model in models if model.ranks]
        stale = [a for a in worlds for b in worlds if a[:4] == b[:4] and a.ranks != b.ranks and self._is_stale(a)]
        return sorted((model for model in models if model not in stale), key=lambda m: (m.is_adapter, m.kind))

    def _is_stale(self, model: Model) -> bool:
        """A run that restarts on other ranks saves a step again, beside the old files."""
        path = posixpath.join(model.folder, "fsdp_config.json")
        if path not in self.files or not (ranks := parsed_config(self.small_file(path)).get("world_size")):
            raise InputError(f"{self.at(model.folder)} has the files of two world sizes", hint="delete the stale ones")
        return bool(ranks != model.ranks)

    def _kinds_of(self, path: str) -> Iterator[tuple[str, Kind, int]]:
        """If the file is a part of a model: that model's stem, its kind, and its stated number of ranks."""
        folder, name = posixpath.split(path)
        stem, suffix = posixpath.splitext(name)
        if _DEEPSPEED.fullmatch(name):  # its weights are in files that are training state by their names
            if path in replace(self.selection, unasked=()):
                yield "", Kind.DEEPSPEED, 0
        elif not self._is_file and (path not in self.selection or matches(path, TRAINING_STATE + _SETTINGS)):
            return
        elif suffix == ".distcp" or name == ".metadata":
            yield "", Kind.DISTRIBUTED, 0
        elif suffix == ".safetensors":
            yield _SHARD.sub("", stem), Kind.SLICES if self._holds_slices(path) else Kind.SAFETENSORS, 0
        elif rank := _RANK.fullmatch(name):
            yield rank[1], Kind.RANKS, int(rank[2] or 0)
        elif _TITAN_RANK.fullmatch(name) and posixpath.join(folder, "metadata.pkl") in self.files:
            yield "", Kind.RANKS, 0
        elif suffix in _TORCH_SUFFIXES or name.endswith(".pth.tar"):
            yield "" if self._is_file else _SHARD.sub("", stem), Kind.TORCH, 0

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


def _is_bin(model: Model) -> bool:
    return posixpath.basename(model.files[0]).startswith(("pytorch_model.", "pytorch_model-", "adapter_model."))


def is_as_transformers_saves(model: Model) -> bool:
    return model.kind is Kind.SAFETENSORS or _is_bin(model)


def _name_of(path: str) -> str:
    return "/".join(part for part in path.split("/") if not _NAMELESS.fullmatch(part))


def one_of(names: Collection[str], wanted: str | None, label: object) -> str:
    """The name that is `wanted`, or of which that is one part. A model without a name is called `model`."""
    shown = {name or "model": name for name in names}
    if wanted is None and len(names) == 1:
        return next(iter(names))
    near = [name for name in shown if wanted in re.split(r"[./]", name)]
    if wanted in shown or len(near) == 1:
        return shown[wanted if wanted in shown else near[0]]
    problem = "holds several models" if wanted is None else f"has no one model named {wanted}"
    hint = f"choose by {option('model', min(shown))}, or the like"
    raise SetupError(f"{label} {problem}", detail=f"it has {some_of(sorted(shown))}", hint=hint)
