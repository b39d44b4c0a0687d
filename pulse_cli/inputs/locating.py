"""From what a user gives as a checkpoint, a path or a URL, to the place that it is read from."""

import contextlib
import os

from pulse_cli.checkpoints.places import Place, RemotePath
from pulse_cli.formats.errors import InputError
from pulse_cli.stores.urls import StorageOptions, Url, is_url, path_of, redacted, scheme_of, split_off_name


class Locator(contextlib.ExitStack):
    """Its places can be read until its block ends.

    If the command also has a store at the URL `beside`, the options are that store's, and serve only its own kind.
    """

    def __init__(self, storage_options: StorageOptions | None, threads: int, beside: object = None) -> None:
        super().__init__()
        self._options, self._threads = storage_options, threads
        self._scheme = scheme_of(str(beside)) if is_url(beside) and not path_of(str(beside)) else None

    def __call__(self, checkpoint: Url) -> Place:
        if not (url := os.fspath(checkpoint)):
            raise InputError("an empty path does not exist")
        if path := path_of(checkpoint):
            return path
        if scheme_of(url) == "hf":
            from pulse_cli.stores.hub import on_hub

            return on_hub(url)
        if scheme_of(url) == "http":
            hint = "download it first, or name it by s3://, gs://, ssh:// or hf://"
            raise InputError(f"{redacted(url)} is on a web server, which cannot list a checkpoint's files", hint=hint)
        folder = self._in_store(url)
        if folder.exists() or not (parts := split_off_name(url)):
            return folder
        file = self._in_store(*parts)
        return file if file.is_file() else folder

    def _in_store(self, url: str, name: str = "") -> RemotePath:
        from pulse_cli.stores.opening import open_store  # stores would slow the start of a local diff
        from pulse_cli.stores.remote_files import StoreTree

        store = self.enter_context(open_store(url, self._options if self._scheme in (None, scheme_of(url)) else None))
        only = None
        if name:
            only = {name: stat} if (stat := store.stat(name)) else {}
        tree = self.enter_context(contextlib.closing(StoreTree(store, self._threads, only)))
        return RemotePath(tree, name)
