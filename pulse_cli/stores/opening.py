"""From a URL to a store. A back end's library is imported only when it is used."""

import os
import warnings
from pathlib import Path

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError, OutageError, StoreError
from pulse_cli.stores.backend import Backend
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import (
    StorageOptions,
    Url,
    check_is_plain,
    path_of,
    redacted,
    scheme_of,
    scrubbed,
    secrets_in,
)

_EXTRAS = {"s3": "s3", "gcs": "gcs", "ssh": "ssh", "hf": "hub"}


def open_store(url: Url, storage_options: StorageOptions | None = None) -> Store:
    text, options = os.fspath(url), dict(storage_options or {})
    single_writer = bool(options.pop("single_writer", False))
    if not text:
        raise InputError("the URL is empty")
    if path := path_of(text):
        check_is_plain(text)
        if path.is_file():
            raise InputError(f"{path} is a file, where a folder or a URL is needed")
        label = f"./{path}" if ":" in str(path).partition("/")[0] else str(path)  # so that it opens again
        return Store(FolderBackend(path.absolute()), label, single_writer=single_writer)

    scheme, secrets = text.partition("://")[0].lower(), secrets_in(text, options)
    try:
        return Store(_backend(scheme, text, options), redacted(text), secrets, single_writer=single_writer)
    except ImportError as error:
        hint = f"pip install 'pulse-delta[{extra}]'" if (extra := _EXTRAS.get(scheme_of(text))) else str(error)
        raise InputError(f"{scheme}:// needs a package that is not installed", hint=hint) from None
    except Exception as error:
        kind = next((kind for kind in (OutageError, StoreError) if isinstance(error, kind)), InputError)
        cause = scrubbed(str(error), secrets) or "a file that its options name is missing"
        raise kind(f"cannot use {redacted(text)}", detail=cause, hint=getattr(error, "hint", None)) from None


def _backend(scheme: str, url: str, options: StorageOptions) -> Backend:
    match scheme_of(url):
        case "s3":
            from pulse_cli.stores.s3 import S3Backend

            return S3Backend(url, options)
        case "ssh":
            with warnings.catch_warnings(action="ignore"):  # cryptography scolds asyncssh for old kinds of key
                from pulse_cli.stores.ssh import SshBackend

            return SshBackend(url, options)
        case "http":
            from pulse_cli.stores.http import HttpBackend

            return HttpBackend(url, options)
        case "gcs":
            from pulse_cli.stores.gcs import GcsBackend

            return GcsBackend(url, options)
        case _:
            import fsspec

            from pulse_cli.stores.fsspec import FsspecBackend

            fsspec.get_filesystem_class(scheme.partition("::")[0])  # an unknown one is bad input, not an outage
            return FsspecBackend.of(url, options)


def check_apart(checkpoint: StrPath, url: Url) -> None:
    if _resolved(url).is_relative_to(_resolved(checkpoint)):
        raise InputError(f"the stream {redacted(str(url))} would lie inside the checkpoint {redacted(str(checkpoint))}")


def _resolved(place: Url) -> Path:
    return path.resolve() if (path := path_of(place)) else Path(place)


def check_is_no_model(store: Store) -> None:
    """Swapped arguments must not turn a checkpoint's folder into a store."""
    if (folder := path_of(store.url)) and any(folder.glob("*.safetensors")):
        raise InputError(f"{store.url} holds a model", hint="a stream or run needs a URL of its own")
