"""Slips that would put a stream or a run where a model is."""

from pathlib import Path

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import Url, path_of, redacted


def check_apart(checkpoint: StrPath, url: Url) -> None:
    if _resolved(url).is_relative_to(_resolved(checkpoint)):
        raise InputError(f"the stream {redacted(str(url))} would lie inside the checkpoint {redacted(str(checkpoint))}")


def _resolved(place: Url) -> Path:
    return path.resolve() if (path := path_of(place)) else Path(place)


def check_is_no_model(store: Store) -> None:
    """Swapped arguments must not turn a checkpoint's folder into a store."""
    if (folder := path_of(store.url)) and any(folder.glob("*.safetensors")):
        raise InputError(f"{store.url} holds a model", hint="a stream or run needs a URL of its own")
