"""Local copies that only save time. Anything here may be deleted while pulse is not running."""

import os
import sys
from pathlib import Path

import xxhash

from pulse_cli.stores.store import Store


def cache_root() -> Path:
    if chosen := os.environ.get("PULSE_CACHE_DIR"):
        return Path(chosen).absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches/pulse"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pulse"


def cache_folder(purpose: str, store: Store) -> Path:
    place = store.url.rstrip("/") if "://" in store.url else os.path.realpath(store.url)
    return cache_root() / purpose / xxhash.xxh3_64_hexdigest(os.fsencode(place))
