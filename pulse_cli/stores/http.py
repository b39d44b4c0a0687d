"""Any static web server or CDN, for reading.

fsspec's HTTP file system reports every failure as a missing file, which would hide an outage.
"""

import contextlib
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import urllib3

from pulse_cli.formats.errors import InputError, OutageError, SetupError, StoreError
from pulse_cli.stores.backend import REQUESTS_AT_ONCE, Backend, Stat, error_for_status, time_in_header, timeout

_READ_SIZE = 1 << 18
_AS_WRITTEN = "/%!$&'()*+,;=:@"  # the name of a patch comes from a URL, whose signature may cover its spelling
_MOST_REDIRECTS = 5
_UNCACHED = {"Cache-Control": "no-cache"}  # a cached 404 would hide new versions


class HttpBackend(Backend):
    can_list = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urlsplit(url)
        self._root = _without_login(parts)._replace(path=parts.path.rstrip("/"))
        self._headers = {**options.get("headers", {})}
        if login := _login(parts):
            self._headers |= urllib3.make_headers(basic_auth=login)
        proxy = urllib.request.getproxies().get(parts.scheme)
        is_direct = not proxy or urllib.request.proxy_bypass(self._root.netloc)
        self._pool = urllib3.PoolManager(maxsize=REQUESTS_AT_ONCE) if is_direct else _through(str(proxy))

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        with self._request("GET", key, {"Range": f"bytes={offset}-"} if offset else {}) as response:
            skip = 0 if response.status == 206 else offset  # simple servers ignore ranges
            while chunk := response.read1(_READ_SIZE):
                yield chunk[skip:]
                skip = max(skip - len(chunk), 0)

    def stat(self, key: str) -> Stat:
        with self._request("HEAD", key, {}) as response:
            headers = response.headers
        length = headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else sum(map(len, self.read(key, 0)))
        return Stat(size, time_in_header(headers.get("Last-Modified")), headers.get("ETag"))

    def put(self, key: str, data: bytes | Path) -> None:
        _read_only()

    def create(self, key: str, data: bytes) -> None:
        _read_only()

    def delete(self, key: str) -> None:
        _read_only()

    def list(self, folder: str) -> dict[str, Stat]:
        return {}

    def close(self) -> None:
        self._pool.clear()

    @contextlib.contextmanager
    def _request(self, method: str, key: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
        url = self._root._replace(path=f"{self._root.path}/{quote(key, _AS_WRITTEN)}").geturl()
        try:
            response = self._follow(method, url, headers)
            with contextlib.closing(response):
                if response.status not in (200, 206):
                    response.drain_conn()
                    reason = f"HTTP {response.status} {response.reason}"
                    raise error_for_status(response.status, reason, response.headers.get("Retry-After"))
                yield response
                response.drain_conn()
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            is_lasting = any(sign in str(cause) for sign in ("CERTIFICATE_VERIFY_FAILED", "connection failed: 407"))
            raise (StoreError if is_lasting else OutageError)(str(cause)) from None
        except (ValueError, TypeError):  # its text would quote the header, which may be a token
            raise InputError("the HTTP URL or a header is not valid") from None

    def _follow(self, method: str, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        """Any header of the user's may be a credential, so none goes on once a redirect has left the origin."""
        private = self._headers
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._pool.request(
                method, url, headers=_UNCACHED | private | headers, retries=False, redirect=False, timeout=timeout(),
                preload_content=False,
            )  # fmt: skip
            if not (location := response.get_redirect_location()):
                return response
            response.drain_conn()
            following = urljoin(url, location)
            if _origin(following) != _origin(url):
                private = {}
            url = following
        raise OutageError("too many redirects")


def _origin(url: str) -> tuple[str | None, str | None, int]:
    parts = urllib3.util.parse_url(url)  # the parser that decides where the request goes
    return parts.scheme, parts.host, parts.port or (443 if parts.scheme == "https" else 80)


def _through(proxy: str) -> urllib3.PoolManager:
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=_login(parts))
    return urllib3.ProxyManager(_without_login(parts).geturl(), proxy_headers=headers, maxsize=REQUESTS_AT_ONCE)


def _login(url: SplitResult) -> str | None:
    return f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else None


def _without_login(url: SplitResult) -> SplitResult:
    return url._replace(netloc=url.netloc.rpartition("@")[2])


def _read_only() -> NoReturn:
    raise SetupError("an HTTP URL is for reading only", hint="write to the folder or bucket behind it")
