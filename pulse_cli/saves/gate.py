"""The one place that decides what a version may hold. Patches and runs are handed on too, and share its secrets."""

import logging
import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.checkpoint import Checkpoint, literal
from pulse_cli.checkpoints.completeness import refuse_any
from pulse_cli.checkpoints.listing import Globs, Selection, as_globs, matches
from pulse_cli.checkpoints.training_state import TRAINING_STATE
from pulse_cli.formats.errors import InputError, RefusedError
from pulse_cli.formats.wording import option
from pulse_cli.saves import wrong_models
from pulse_cli.saves.secrets import secret_in

if TYPE_CHECKING:  # `diff` starts without the records of streams
    from pulse_cli.formats.stream import NonFinite

log = logging.getLogger("pulse")

PRIVATE = (
    *(".*", "*.env", "_netrc", "credentials*", "secrets*", "token", "kaggle.json", "training_args.bin", "__pycache__"),
    *("*.log", "*.log.*", "*.out", "*.err", "log", "logs", "log.txt", "log.jsonl", "*_log.jsonl", "*_log.txt"),
    *("logging.jsonl", "stdout*", "stderr*", "*_results.json", "*predictions.json*", "completions", "*.tfevents.*"),
    *("wandb", "*.wandb", "swanlog", "mlruns", "mlartifacts", "runs", "tensorboard", "tensorboard_log*", "tb_logs"),
    *("tb", "lightning_logs", "dvclive", "trackio"),
)
"""No loader needs these, and they hold credentials, prompts and the names of machines."""

_NEEDED = (".metadata",)  # of a distributed checkpoint
_NAMES_SHOWN = 16


@dataclass(frozen=True)
class Gate:
    """Its fields are the options of the same names. `allow_missing` is None for a caller that has no such option."""

    allow_files: Globs = ()
    allow_secrets: Globs = ()
    training_state: bool = False
    allow_missing: bool | None = None
    allow_nan: bool = False
    refuse_nan: bool = False

    def __post_init__(self) -> None:
        if self.allow_nan and self.refuse_nan:
            raise InputError(f"{option('allow_nan', True)} cannot go with {option('refuse_nan', True)}")
        for name in ("allow_files", "allow_secrets"):
            object.__setattr__(self, name, as_globs(getattr(self, name)))

    def selection(self, include: Globs = (), exclude: Globs = ()) -> Selection:
        """Which of a folder's files are sent."""
        unasked = PRIVATE if self.training_state else PRIVATE + TRAINING_STATE
        return Selection(as_globs(include), as_globs(exclude), unasked, (*self.allow_files, *_NEEDED))

    def note_on(self, left_out: Collection[str]) -> str:
        names = sorted({_shown(path) for path in left_out})
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        return f"left out {', '.join(names[:_NAMES_SHOWN])}{more}; {option('allow_files')} sends a named one"

    def chosen(self, paths: Collection[str]) -> list[str]:
        """For files that are not opened as a save. It says which are left out."""
        selection = self.selection()
        if left_out := [path for path in paths if path not in selection]:
            log.info("%s", self.note_on(left_out))
        return [path for path in paths if path in selection]

    def check_files(self, checkpoint: Checkpoint) -> None:
        """Before any byte leaves."""
        if checkpoint.inputs:
            self.check_links(Path(checkpoint.label), checkpoint.files)
        for path, segments in checkpoint.files.items():
            name = path or posixpath.basename(checkpoint.label)
            if not matches(name, self.allow_secrets) and (secret := secret_in(name, segments)):
                hint = f"take it out of the save, or send it all the same by {option('allow_secrets', name)}"
                raise RefusedError(f"{checkpoint.shown(path)} holds {secret}", hint=hint)

    def check_meta(self, meta: Mapping[str, str]) -> None:
        """`allow_secrets` names a pair by its key."""
        for key, value in meta.items():
            if matches(key, self.allow_secrets):
                continue
            if secret := secret_in("", [literal(key.encode())]):
                raise RefusedError(f"a key of {option('meta')} is {secret}")
            if secret := secret_in("", [literal(f"{key}={value}".encode(errors="replace"))]):
                hint = f"leave it out, or send it all the same by {option('allow_secrets', key)}"
                raise RefusedError(f"the value of {key} in {option('meta')} holds {secret}", hint=hint)

    def check_links(self, root: Path, paths: Collection[str]) -> None:
        """A file may be a link, as in the hub's cache. A linked folder brings along whatever comes to lie in it."""
        real_root = os.path.realpath(root)
        for folder in sorted({posixpath.dirname(path) for path in paths if not matches(path, self.allow_files)}):
            if not Path(os.path.realpath(root / folder)).is_relative_to(real_root):
                upwards = [Path(folder), *Path(folder).parents[:-1]]
                link = next(str(part) for part in reversed(upwards) if (root / part).is_symlink())
                hint = f"leave it out by {option('exclude', link)}, or send it by {option('allow_files', link)}"
                raise RefusedError(f"{root / link} is a link to a folder outside the save", hint=hint)

    def check_is_one_model(self, save: Checkpoint) -> None:
        refuse_any(chain(wrong_models.several_saves(save), wrong_models.stale_models(save)), self.allow_missing)

    def check_tensors(self, version: Checkpoint, before: Callable[[], Checkpoint | None]) -> None:
        """It reads only names, shapes and configs. `before` gives the version that this one follows."""
        refuse_any(wrong_models.wrapped_model(version), self.allow_missing)
        if not self.allow_missing and (earlier := before()):
            refuse_any(wrong_models.lost_tensors(earlier, version), self.allow_missing)

    def check_values(self, label: str, found: "NonFinite | None", *, may_be_masks: bool) -> None:
        """`may_be_masks` says that all are infinities, in tensors that the stream did not have."""
        if found and not self.allow_nan and (self.refuse_nan or not may_be_masks):
            raise RefusedError(f"{label} has {found}", hint=f"{option('allow_nan', True)} sends it all the same")


def _shown(path: str) -> str:
    """A folder that is left out whole stands for its files."""
    parts = path.split("/")
    depth = next((n for n, part in enumerate(parts[:-1], 1) if matches(part, PRIVATE + TRAINING_STATE)), None)
    return path if depth is None else "/".join(parts[:depth]) + "/"
