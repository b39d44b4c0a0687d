"""Which model a server was started with, though its folder may have moved on since."""

import contextlib
from pathlib import Path

from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.engines.outlines import Outline
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.pools import Threads


def outline_at_start(name: str | None, started: float | None, *, is_restart: bool) -> Outline | None:
    """`name` is a folder or a model of the hub. None if this machine cannot tell."""
    with contextlib.suppress(InputError, OSError):
        if folder := _local_folder(name):
            pulled = PulledFolder(
                folder.parents[1] if folder.parts[-2:] == (".pulse", "current") else folder, Threads(1)
            )
            if pulled.receipt():
                return Outline.of(_version_at_start(pulled, started, is_restart))
            if not _has_changed_since(folder, started):
                return Outline.of(folder)
    return None


def _local_folder(name: str | None) -> Path | None:
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    with contextlib.suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(config := try_to_load_from_cache(name, CONFIG), str):
            return Path(config).parent
    return None


def _version_at_start(pulled: PulledFolder, started: float | None, is_restart: bool) -> Path:
    """A pull keeps the time of a config that stays the same, so a version that is gone can be judged by the next."""
    versions = sorted((pulled.pulled_at(folder), folder) for folder, _ in pulled.kept())
    if started is None:  # a restart is how a server gets the newest config
        return versions[-1 if is_restart else 0][1]
    earlier = [folder for pulled_at, folder in versions if pulled_at <= started]
    folder = earlier[-1] if earlier else versions[0][1]
    if _has_changed_since(folder, started):
        raise PulseError(f"{CONFIG} in {pulled.path} has changed since the server read it", detail="restart the server")
    return folder


def _has_changed_since(folder: Path, started: float | None) -> bool:
    return started is not None and (folder / CONFIG).exists() and (folder / CONFIG).stat().st_mtime > started
