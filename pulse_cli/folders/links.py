"""The visible files of a destination: links through `.pulse/current`, so that all switch at once."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from pulse_cli import disk, staging
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.patches.displacing import displaced_in

log = logging.getLogger("pulse")


class Links:
    def __init__(self, root: Path) -> None:
        self._root = root

    def _target(self, path: str) -> str:
        return "../" * path.count("/") + f".pulse/current/{path}"

    def is_ours(self, path: str) -> bool:
        link = self._root / path
        return link.is_symlink() and str(link.readlink()) == self._target(path)

    def obstacle(self, path: str) -> Path | None:
        """Whatever has the link's name, or stands where it needs a folder."""
        for place in [*reversed(Path(path).parents), Path(path)][1:]:
            full = self._root / place
            if os.path.lexists(full) and (full.is_symlink() or not full.is_dir() or place == Path(path)):
                return full
        return None

    def check_free(self, paths: Collection[str]) -> None:
        """Before the first version: the user's own files must neither clash nor pass for the model."""
        for path in paths:
            if not self.is_ours(path) and (obstacle := self.obstacle(path)):
                raise _in_the_way(obstacle)
        self.check_no_other_model(paths)

    def check_no_other_model(self, paths: Collection[str]) -> None:
        for file in self._root.iterdir():
            is_model = file.suffix in WEIGHT_SUFFIXES and file.name.startswith(("model", "pytorch_model"))
            if is_model and file.name not in paths and not self.is_ours(file.name):
                raise _in_the_way(file)

    def add_free(self, paths: Collection[str]) -> None:
        self._add([path for path in paths if not self.obstacle(path)])

    def settle(self, paths: Collection[str], former: Collection[str]) -> None:
        """Make the links be exactly `paths`. A file of the user's that took a link's name is moved aside."""
        for path in set(former).difference(paths):
            if self.is_ours(path):
                disk.remove(self._root / path)
                disk.remove_empty_folders((self._root / path).parent, self._root)
        wrong = [path for path in paths if not self.is_ours(path)]
        for path in wrong:
            if obstacle := self.obstacle(path):
                aside = displaced_in(self._root) / staging.token() / obstacle.name
                disk.ensure_folder(aside.parent)
                disk.rename(obstacle, aside)
                disk.sync(aside.parent)
                log.warning("%s was not written by pulse, and is now %s", obstacle, aside)
        self._add(wrong)

    def replace(self, path: str) -> None:
        """Put a link in place of a file, in one step."""
        with staging.workspace(self._root / ".pulse") as folder:
            disk.symlink(self._target(path), folder / "link")
            staging.publish(folder / "link", self._root / path)

    def _add(self, paths: list[str]) -> None:
        for path in paths:
            disk.ensure_folder((self._root / path).parent)
            disk.symlink(self._target(path), self._root / path)
        for folder in sorted({(self._root / path).parent for path in paths}):
            disk.sync(folder)


def _in_the_way(path: Path) -> InputError:
    hint = f"pull into a new folder, with this one as {option('seed')}"
    return InputError(f"{path} was not written by pulse, and is in the way", hint=hint)
