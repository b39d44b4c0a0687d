"""JSON requests to an inference server."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

import urllib3

from pulse_cli.formats.errors import PulseError
from pulse_cli.stores.urls import redacted, scrubbed

QUICK = 30.0  # seconds, for a request that loads nothing
_CONNECTING = 5.0
_TURNED_AWAY = (401, 403, 404, 405, 422)


class RequestError(PulseError):
    """`status` is None if no answer came, so that the server may or may not have done the work."""

    def __init__(self, route: str, status: int | None, cause: str) -> None:
        super().__init__(f"{route.partition('?')[0]} failed", detail=cause)
        self.status = status
        self.was_turned_away = status in _TURNED_AWAY  # so that the request never reached the model


class Client:
    """A request carries the API key, or with `as_admin` the admin key. Either key stands in for a missing other."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._root = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
        self.url = redacted(self._root)
        key, admin_key = (os.environ.get(name, "").strip() for name in ("PULSE_ENGINE_KEY", "PULSE_ENGINE_ADMIN_KEY"))
        self._key, self._admin_key = key or admin_key, admin_key or key

    def get(self, route: str, timeout: float = QUICK) -> dict[str, Any]:
        return _as_object(self.call("GET", route, None, timeout))

    def post(self, route: str, body: dict[str, Any], timeout: float = QUICK) -> dict[str, Any]:
        return _as_object(self.call("POST", route, body, timeout))

    def call(
        self,
        method: str,
        route: str,
        body: dict[str, Any] | None = None,
        timeout: float = QUICK,
        *,
        as_admin: bool = False,
    ) -> Any:
        try:
            return json.loads(self.text(method, route, body, timeout, as_admin=as_admin) or "{}")
        except ValueError:
            raise RequestError(route, None, "the answer is not JSON") from None

    def text(
        self,
        method: str,
        route: str,
        body: dict[str, Any] | None = None,
        timeout: float = QUICK,
        *,
        as_admin: bool = False,
    ) -> str:
        key = self._admin_key if as_admin else self._key
        headers, secrets = {"Authorization": f"Bearer {key}"} if key else {}, [key] if key else []
        try:
            with urllib3.PoolManager(retries=False) as pool:
                limits = urllib3.Timeout(connect=_CONNECTING, read=timeout)
                response = pool.request(
                    method, self._root + route, json=body, headers=headers, timeout=limits, redirect=False
                )
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise RequestError(route, None, scrubbed(str(error), secrets)) from None
        text = response.data.decode(errors="replace")
        if response.status != 200:
            raise RequestError(route, response.status, f"HTTP {response.status}: {scrubbed(text, secrets)[:300]}")
        return text


def _as_object(answer: Any) -> dict[str, Any]:
    return answer if isinstance(answer, dict) else {}
