"""Brings a stream's version into memory before vLLM reads its config, and turns its arguments to that folder."""

import atexit
import contextlib
import itertools
import logging
import os
import re
import shlex
import socket
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from pulse_cli import disk, staging
from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.engines.vllm_worker import extension_beside
from pulse_cli.folders.cache import cache_folder
from pulse_cli.folders.hooks import Hook
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, PulseError
from pulse_cli.formats.stream import Version
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import options_from, path_of, redacted, split_selector
from pulse_cli.streams.stream import LATEST, Stream, opened_stream
from pulse_cli.streams.tags import check_name
from pulse_cli.sync.folder_update import FolderUpdater, opened_updater
from pulse_cli.sync.options import PullOptions
from pulse_cli.waiting import wait_for

log = logging.getLogger("pulse")

_RAM_DISK = Path("/dev/shm")
_SPARE_ROOM = 1.25  # for the journal and the changes, and for vLLM's own queues
_VERSIONS_TRIED = 8
_MIDDLEWARE = "pulse_cli.plugins.vllm_server.Following"
_WITHOUT_ONE_FOLLOWER = (
    *("headless", "grpc", "data_parallel_rank", "data_parallel_start_rank", "data_parallel_external_lb"),
    *("data_parallel_hybrid_lb", "data_parallel_multi_port_external_lb", "enable_elastic_ep"),
)


class Settings(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """What `--model-loader-extra-config` may hold."""

    trust: str | list[str] | None = None
    seed: str | None = None
    mode: Literal["keep", "wait", "abort"] = "keep"
    name: str | None = None
    report: bool = True
    interval: float = 0.1
    wait: float = 3600.0
    folder: str | None = None
    audit_every: int | None = None
    threads: int | None = None
    storage_options: dict[str, Any] = {}


@dataclass(frozen=True, repr=False)
class Served:
    """What a server follows, and where it keeps that. It is handed on to vLLM's API processes."""

    url: str
    tag: str | None
    step: int | None
    settings: Settings
    name: str
    dest: Path
    cache: Path

    def updater(self, *hooks: Hook) -> contextlib.AbstractContextManager[FolderUpdater]:
        settings = self.settings
        options: PullOptions = {
            "tag": self.tag,
            "seed": None if hooks else settings.seed,
            "trust": settings.trust or (),
            "report": self.name if hooks and settings.report else None,
            "threads": settings.threads,
            "storage_options": settings.storage_options,
        }
        return opened_updater(self.url, self.dest, options, own_hooks=hooks, cache=self.cache)


def set_secrets_aside(arguments: Namespace) -> None:
    """vLLM logs the model and all its own arguments before it makes its config."""
    urls = {}
    for name in ("model", "model_tag"):
        if given := getattr(arguments, name, None):
            setattr(arguments, name, shown := redacted(given))
            urls[shown] = given
    arguments.pulse_aside, arguments.model_loader_extra_config = (urls, arguments.model_loader_extra_config), {}


def start_from_stream(arguments: Namespace) -> None:
    show_messages()
    urls, config = vars(arguments).pop("pulse_aside", ({}, {}))
    try:
        _check_has_one_follower(arguments)
        served = _pulled(
            urls.get(arguments.model, arguments.model), _settings(arguments.model_loader_extra_config or config)
        )
    except (PulseError, OSError) as error:
        raise SystemExit(report(error)) from None
    arguments.served_model_name = arguments.served_model_name or [redacted(arguments.model)]
    arguments.model = arguments.model_tag = str(served.dest)
    arguments.load_format, arguments.model_loader_extra_config = "auto", {}
    arguments.worker_extension_cls = extension_beside(arguments.worker_extension_cls)
    arguments.middleware = [*arguments.middleware, _MIDDLEWARE]
    arguments.pulse_served = served


def show_messages() -> None:
    """Beside vLLM's own, and in their form."""
    log.handlers, log.propagate = logging.getLogger("vllm").handlers, False
    log.setLevel(logging.INFO)


def report(error: Exception) -> int:
    """Gives the exit code."""
    hint = f"; {error.hint}" if isinstance(error, PulseError) and error.hint else ""
    log.error("pulse: %s%s", redacted(str(error)), hint)
    return error.exit_code if isinstance(error, PulseError) else PulseError.exit_code


def _check_has_one_follower(arguments: Namespace) -> None:
    """All ranks must switch together, so one process must drive them all, and they must see its folder."""
    hint = "serve a pulled folder, and let `pulse pull` follow the stream beside the server"
    if not hasattr(arguments, "middleware") or os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise InputError("--load-format pulse needs the Python front end of `vllm serve`", hint=hint)
    values = {name: getattr(arguments, name, None) for name in _WITHOUT_ONE_FOLLOWER}
    given = [name for name, value in values.items() if value is not None and value is not False]  # a rank may be 0
    if given or getattr(arguments, "nnodes", 1) > 1:
        flag = [*given, "nnodes"][0].replace("_", "-")
        raise InputError(f"--load-format pulse cannot go with --{flag}", hint=hint)


def _settings(given: object) -> Settings:
    try:
        settings = msgspec.convert(given, Settings, strict=False)
    except msgspec.ValidationError as error:
        hint = f"its keys are {', '.join(Settings.__struct_fields__)}"
        raise InputError("cannot use --model-loader-extra-config", detail=str(error), hint=hint) from None
    if settings.interval <= 0 or (settings.audit_every is not None and settings.audit_every < 1):
        raise InputError("`interval` and `audit_every` must be more than zero")
    if settings.name is not None:
        check_name(settings.name, "a worker")
    if settings.trust is not None and not settings.trust:  # as from a variable that is not set
        raise InputError("`trust` is empty, and would accept anything")
    storage_options = options_from(_words_of("PULSE_STORAGE_OPTION")) | settings.storage_options
    trust = settings.trust or _words_of("PULSE_TRUST")
    return msgspec.structs.replace(settings, trust=trust, storage_options=storage_options)


def _words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError:
        raise InputError(f"{variable} has a quote that is not closed") from None


def _pulled(given: str, settings: Settings) -> Served:
    is_literal = (path := path_of(given)) is not None and path.exists()
    url, selector = (not is_literal and split_selector(given)) or (given, LATEST)
    step = int(selector) if selector.isdecimal() else None
    tag = selector if step is None and selector != LATEST else None
    atexit.register((for_life := contextlib.ExitStack()).close)
    with opened_stream(url, settings.storage_options, settings.trust or ()) as stream:
        if url != given and tag is None:
            wait_for(partial(_check_is_no_tag, stream, selector), settings.wait)
        version = wait_for(partial(stream.select, step=step, tag=tag, is_waiting=True), settings.wait)
        slot, cache = _own_cache(stream.store, for_life)
        dest = for_life.enter_context(staging.workspace(_room_for(version, settings, cache))) / "model"
        name = settings.name or f"{re.sub(r'[^A-Za-z0-9._-]', '-', socket.gethostname())}-{slot}"
        with (served := Served(url, tag, step, settings, name, dest, cache)).updater() as updater:
            _pull_last_good(updater, _fallbacks(stream, version) if selector == LATEST else iter(()), served)
    if not (dest / CONFIG).exists():
        hint = "publish the model with its config, and with any adapter merged"
        raise InputError(f"{redacted(given)} has no {CONFIG}", hint=hint)
    return served


def _check_is_no_tag(stream: Stream, selector: str) -> None:
    """A tag may have any name. Even one that is on the same version now will part from it."""
    with contextlib.suppress(DamagedError):
        if selector in stream.tags().tags:
            detail = "the stream also has a tag of that name"
            raise ConflictError(f"{stream.url}@{selector} has two meanings", detail=detail, hint="rename the tag")


def _own_cache(store: Store, for_life: contextlib.ExitStack) -> tuple[int, Path]:
    """Each server of a host takes the first that is free, so a restart finds what it had."""
    for slot in itertools.count():
        folder = cache_folder(f"served-{slot}", store)
        if for_life.enter_context(disk.locked(folder, wait=False)) is not False:
            break
    return slot, folder


def _room_for(version: Version, settings: Settings, cache: Path) -> Path:
    if settings.folder:
        return Path(settings.folder).absolute()
    if _RAM_DISK.is_dir() and disk.has_space(_RAM_DISK, int(_SPARE_ROOM * version.size)):
        return _RAM_DISK
    log.warning("%s has no room for the model, so each step is written to disk; give it more, or a `folder`", _RAM_DISK)
    return cache.parent


def _fallbacks(stream: Stream, head: Version) -> Iterator[int]:
    """The versions before the head, but none that a rollback or a rewind has given up."""
    standing = (version.number for version in stream.history(head) if not stream.is_abandoned(version, head))
    return itertools.islice(standing, 1, _VERSIONS_TRIED)


def _pull_last_good(updater: FolderUpdater, fallbacks: Iterator[int], served: Served) -> None:
    """A server that has outlived a damaged version must also come back after it."""
    number = None
    while True:
        try:
            wait_for(partial(updater.update, served.step, number), served.settings.wait)
            return
        except DamagedError as error:
            if (number := next(fallbacks, None)) is None:
                raise
            log.warning("%s; starting from version %d", error, number)
