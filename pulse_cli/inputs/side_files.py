"""The config, the tokenizer and the other files that go with the weights of a save."""

import posixpath
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.configs import ADAPTER_CONFIG, CONFIG, parsed_config
from pulse_cli.checkpoints.file_types import OTHER_RUNTIMES, WEIGHT_SUFFIXES
from pulse_cli.checkpoints.listing import matches
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import open_files
from pulse_cli.formats.errors import SetupError
from pulse_cli.formats.wording import option
from pulse_cli.inputs import adapters
from pulse_cli.saves.gate import Gate
from pulse_cli.saves.models import Model, TrainerSave

OF_THE_TRAINER = ("zero_to_*.py", "latest", "fsdp_config.json", "metadata.pkl", ".metadata", "lora_train_meta.json")

_VOCABULARY = ("tokenizer.json", "tokenizer.model*", "vocab.*", "spiece.model", "sentencepiece*.model", "tekken.json")
_TOKENIZER = (
    *(*_VOCABULARY, "tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template*", "additional_chat_templates"),
)
FOR_SERVING = (*_TOKENIZER, "*.tiktoken", "*processor_config.json", "generation_config.json")
_WEIGHTS = (*WEIGHT_SUFFIXES, *OTHER_RUNTIMES, ".pth.tar", ".index.json")


class SideFiles:
    """The save's own come first. `given` is a folder with those that it may lack."""

    def __init__(self, save: TrainerSave, model: Model, given: Place | None, gate: Gate) -> None:
        if given is not None and not given.is_dir():
            raise SetupError(f"{option('files')} needs a folder, and {given} is none")
        self._save, self._gate, self._folders = save, gate, save.folders_of(model)
        self._is_adapter = model.is_adapter and save.is_pretrained(model)
        self._given = [] if given is None else [TrainerSave(given, gate.selection())]

    def opened(self) -> Checkpoint:
        """All that lies beside the config, and what completes it."""
        config = ADAPTER_CONFIG if self._is_adapter else CONFIG
        found = Checkpoint(str(self._save.place))
        homes = [folder for folder in self._folders if posixpath.join(folder, config) in self._save.files]
        for folder in homes[:1]:
            found = self._with(found, self._save, folder, self._names_in(self._save, folder))
        return self.completed(found)

    def completed(self, found: Checkpoint) -> Checkpoint:
        """With what serving needs from the model's other folders, and then with the given files."""
        for folder in self._folders:
            names = [name for name in self._names_in(self._save, folder) if _is_one_of(name, FOR_SERVING)]
            found = self._with(found, self._save, folder, names)
        for given in self._given:
            # Its config is taken even so, since that is how a save's own is replaced.
            excluded = self._save.selection.exclude
            names = [name for name in self._names_in(given, "") if name == CONFIG or not matches(name, excluded)]
            found = self._with(found, given, "", names)
        return found

    def lora_settings(self) -> dict[str, Any]:
        """Where several files state a setting, the save's own comes first."""
        places = [(self._save, folder) for folder in self._folders] + [(given, "") for given in self._given]
        settings: dict[str, Any] = {}
        for save, folder in places:
            for path in (posixpath.join(folder, name) for name in adapters.SETTINGS):
                if path in save.files:
                    settings = parsed_config(save.small_file(path)) | settings
        return settings

    def _names_in(self, save: TrainerSave, folder: str) -> list[str]:
        """Without weights, and the folders that hold any. A loader tells an adapter from a model by its config."""
        prefix, unwanted = folder and f"{folder}/", (*OF_THE_TRAINER, CONFIG if self._is_adapter else ADAPTER_CONFIG)
        within = [path.removeprefix(prefix) for path in save.files if path.startswith(prefix)]
        holders = {name.partition("/")[0] for name in within if name.endswith((*_WEIGHTS, f"/{CONFIG}"))}
        names = [name for name in within if name.partition("/")[0] not in holders and not matches(name, unwanted)]
        return [name for name in names if prefix + name in save.selection]

    def _with(self, found: Checkpoint, save: TrainerSave, folder: str, names: Collection[str]) -> Checkpoint:
        """A tokenizer comes from one folder, since another's template or special tokens would overrule its own."""
        has_vocabulary = any(_is_one_of(name, _VOCABULARY) for name in found.files)
        unwanted = _TOKENIZER if has_vocabulary and "tokenizer_config.json" in found.files else ()
        new = [name for name in names if name not in found.files and not _is_one_of(name, unwanted)]
        if isinstance(root := save.at(folder), Path):
            self._gate.check_links(root, new)
        return together(found, open_files(root, new)) if new else found


def _is_one_of(path: str, globs: Collection[str]) -> bool:
    """Loaders do not look into other folders."""
    return matches(path.partition("/")[0], globs)


def together(first: Checkpoint, second: Checkpoint) -> Checkpoint:
    """The second's files take the place of the first's."""
    files = dict(sorted((first.files | second.files).items()))
    return replace(first, files=files, inputs=[*first.inputs, *second.inputs], expected=None)
