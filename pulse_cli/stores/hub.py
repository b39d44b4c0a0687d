"""Models on the Hugging Face Hub, through huggingface_hub and its cache."""

import contextlib
import logging
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.file_types import OTHER_RUNTIMES, WEIGHT_SUFFIXES
from pulse_cli.checkpoints.places import Entry, RemotePath, folders_of
from pulse_cli.formats.errors import InputError, OutageError, SetupError, StoreError
from pulse_cli.stores.backend import error_for_status, timeout
from pulse_cli.stores.urls import redacted

try:
    import huggingface_hub
    from huggingface_hub import constants, errors
except ImportError:
    raise SetupError("hf:// needs a package that is not installed", hint="pip install 'pulse-delta[hub]'") from None

log = logging.getLogger("pulse")

_URL = re.compile(r"hf://([\w.-]+(?:/[\w.-]+)?)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")


class _Address(NamedTuple):
    repository: str
    revision: str | None
    key: str

    @classmethod
    def of(cls, url: str) -> "_Address":
        if not (match := _URL.fullmatch(url)):
            raise InputError(f"{redacted(url)} names no model", hint="write it as hf://org/model@revision")
        return cls(match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/"))


class HubTree:
    """These files of one commit. A file is downloaded when it is opened, unless the hub's cache has it."""

    def __init__(self, repository: str, commit: str, keys: Sequence[str]) -> None:
        self.url = f"hf://{repository}@{commit}"
        self._repository, self._commit = repository, commit
        self._folders = folders_of(dict.fromkeys(keys, 0))

    def entries(self, folder: str) -> Mapping[str, Entry]:
        return self._folders.get(folder, {})

    def open(self, path: RemotePath) -> InputFile:
        with _translated(self.url):
            file = InputFile(Path(huggingface_hub.hf_hub_download(self._repository, path.key, revision=self._commit)))
        file.shown = path
        return file

    def anew(self) -> "HubTree":
        return self


def on_hub(url: str) -> RemotePath:
    """The file or the model at this URL, which is pinned to the commit that it now names."""
    address = _Address.of(url)
    try:
        commit, keys = _listed_on_hub(url, address)
    except OutageError:
        commit, keys = _listed_in_cache(address)
        if not any(key == address.key or _is_weights_in(address.key, key) for key in keys):
            raise
        if not constants.HF_HUB_OFFLINE:
            log.warning("cannot reach %s; using the files of commit %s that the hub's cache has", url, commit)
    if address.key not in keys:
        prefix = f"{address.key}/".lstrip("/")
        keys = [prefix + name for name in _one_model([k.removeprefix(prefix) for k in keys if k.startswith(prefix)])]
    return RemotePath(HubTree(address.repository, commit, keys), address.key)


def pinned_on_hub(url: str, paths: Sequence[str]) -> RemotePath:
    """These files of a folder that `on_hub` has pinned. If they are cached, the hub is not asked."""
    repository, commit, key = _Address.of(url)
    return RemotePath(HubTree(repository, commit or "", [posixpath.join(key, path) for path in paths]), key)


def _listed_on_hub(url: str, address: _Address) -> tuple[str, list[str]]:
    with _translated(url):
        info = huggingface_hub.model_info(address.repository, revision=address.revision, timeout=timeout())
    return str(info.sha), [file.rfilename for file in info.siblings or []]


def _listed_in_cache(address: _Address) -> tuple[str, list[str]]:
    """The commit that the revision last named, and those of its files that have been downloaded."""
    root = Path(constants.HF_HUB_CACHE, "--".join(["models", *address.repository.split("/")]))
    revision = address.revision or "main"
    commit = reference.read_text().strip() if (reference := root / "refs" / revision).is_file() else revision
    folder = root / "snapshots" / commit
    files = folder.rglob("*") if re.fullmatch("[0-9a-f]{40}", commit) else ()
    return commit, [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def _is_weights_in(folder: str, key: str) -> bool:
    return key.startswith(f"{folder}/".lstrip("/")) and key.endswith(WEIGHT_SUFFIXES)


def _one_model(names: list[str]) -> list[str]:
    """A repository often holds its weights several times over, in other formats and in subfolders."""
    top = [name for name in names if "/" not in name and name != ".gitattributes"]
    weights = [name for name in top if name.endswith(".safetensors")]
    if not weights:
        return [name for name in names if not name.endswith(OTHER_RUNTIMES)]
    if not all(name.startswith("consolidated") for name in weights):  # Mistral's second copy
        top = [name for name in top if not name.startswith("consolidated")]
    others = tuple({*WEIGHT_SUFFIXES, *OTHER_RUNTIMES} - {".safetensors"})
    return [name for name in top if not name.removesuffix(".index.json").endswith(others)]


@contextlib.contextmanager
def _translated(url: str) -> Iterator[None]:
    """The library's own messages run over many lines, and may quote signed URLs."""
    try:
        yield
    except errors.GatedRepoError:
        raise StoreError(f"access to {url} is denied", hint="accept its terms on the hub, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise StoreError(f"{url} does not exist, or HF_TOKEN does not give access to it") from None
    except errors.HFValidationError as error:
        raise InputError(f"{url} names no model", detail=str(error)) from None
    except Exception as error:
        if isinstance(error, OSError) and error.filename:  # the cache's disk
            raise
        status = getattr(getattr(error, "response", None), "status_code", 503)
        meaning = error_for_status(status, redacted(str(error).strip().partition("\n")[0]))
        if isinstance(meaning, OutageError):
            raise OutageError(f"cannot reach {url}", detail=str(meaning)) from None
        raise StoreError(f"cannot use {url}", detail=str(meaning) or "a file is missing") from None
