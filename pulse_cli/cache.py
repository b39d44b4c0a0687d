"""Local copies that only save time. Anything here may be deleted while pulse is not running."""

import os
import sys
from pathlib import Path

import xxhash

from pulse_cli.stores.store import Store


def cache_folder(purpose: str, store: Store) -> Path:
    if chosen := os.environ.get("PULSE_CACHE_DIR"):
        root = Path(chosen)
    elif sys.platform == "darwin":
        root = Path.home() / "Library/Caches/pulse"
    else:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pulse"
    place = store.url.rstrip("/") if "://" in store.url else os.path.realpath(store.url)
    return root / purpose / xxhash.xxh3_64_hexdigest(os.fsencode(place))
