"""Any static web server or CDN, for reading.

fsspec's HTTP file system reports every failure as a missing file, which would hide an outage.
"""

import contextlib
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

import urllib3

from pulse_cli.formats.errors import InputError, OutageError, StoreError
from pulse_cli.stores.backend import Backend, error_for_status, timeout

_READ_SIZE = 1 << 18
_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=0, read=0, other=0, status=0, redirect=5)


class HttpBackend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urlsplit(url)
        self._root = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=parts.path.rstrip("/"))
        # A cached 404 would hide new versions.
        self._headers = {"Cache-Control": "no-cache", **options.get("headers", {})}
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers |= urllib3.make_headers(basic_auth=login)
        proxy = urllib.request.getproxies().get(parts.scheme)
        if proxy and not urllib.request.proxy_bypass(self._root.netloc):
            self._pool: urllib3.PoolManager = urllib3.ProxyManager(proxy, maxsize=16)
        else:
            self._pool = urllib3.PoolManager(maxsize=16)

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        with self._request("GET", key, {"Range": f"bytes={offset}-"} if offset else {}) as response:
            skip = 0 if response.status == 206 else offset  # simple servers ignore ranges
            while chunk := response.read1(_READ_SIZE):
                yield chunk[skip:]
                skip = max(skip - len(chunk), 0)

    def size(self, key: str) -> int:
        with self._request("HEAD", key, {}) as response:
            length = response.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else sum(map(len, self.read(key, 0)))

    def put(self, key: str, data: bytes | Path) -> None:
        _read_only()

    def create(self, key: str, data: bytes) -> None:
        _read_only()

    def delete(self, key: str) -> None:
        _read_only()

    def list(self, folder: str) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._pool.clear()

    @contextlib.contextmanager
    def _request(self, method: str, key: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
        url = self._root._replace(path=f"{self._root.path}/{quote(key)}").geturl()
        try:
            response = self._pool.request(
                method, url, headers=self._headers | headers, retries=_ONLY_REDIRECTS, timeout=timeout(),
                preload_content=False,
            )  # fmt: skip
            with contextlib.closing(response):
                if response.status not in (200, 206):
                    response.drain_conn()
                    raise error_for_status(response.status, f"HTTP {response.status} {response.reason}")
                yield response
                response.drain_conn()
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            is_certificate = "CERTIFICATE_VERIFY_FAILED" in str(cause)
            raise (StoreError if is_certificate else OutageError)(str(cause)) from None


def _read_only() -> NoReturn:
    raise InputError("an HTTP URL is for reading only", hint="write to the folder or bucket behind it")
