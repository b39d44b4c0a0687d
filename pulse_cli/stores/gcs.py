"""Google Cloud Storage, through gcsfs."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import aiohttp
from gcsfs.core import (
    GCSFileSystem,  # the registered subclass first asks Google about the bucket, whatever the endpoint
)

from pulse_cli.formats.errors import StoreError
from pulse_cli.stores.backend import Stat, error_for_status, timeout
from pulse_cli.stores.fsspec import PAST_THE_END, UNCACHED, FsspecBackend, stat_from, translated


class GcsBackend(FsspecBackend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
        session = {"trust_env": True, "raise_for_status": _raise_for_status, **options.get("session_kwargs", {})}
        settings = {**UNCACHED, **options, "session_kwargs": session}
        super().__init__(lambda: GCSFileSystem(**settings), url.partition("://")[2])

    def stat(self, key: str) -> Stat:
        """Without `info`, which lists: that needs another permission, and is billed as a write is."""
        bucket, _, name = self._path(key).partition("/")
        with self._client.use() as filesystem, translated():
            return stat_from(filesystem.call("GET", "b/{}/o/{}", bucket, name, json_out=True, timeout=timeout()))


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    """Sees each answer before gcsfs does, which would drop its reason, and retry on its own for half a minute."""
    status = response.status
    if status < 400 or status == PAST_THE_END:
        return
    reason = f"HTTP {status}: {_message_in(await response.text(errors='replace'))}"
    if status == 404 and "bucket does not exist" in reason:
        raise StoreError("the bucket does not exist")
    if status == 412 and "constraint" in reason:  # an organisation's policy, and no lost race
        raise StoreError(reason)
    if status != 404:  # gcsfs expects its own error for that, when it lists
        raise error_for_status(status, reason, response.headers.get("Retry-After"))


def _message_in(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return " ".join(body.split())[:300]
