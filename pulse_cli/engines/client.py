"""JSON requests to an inference server."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

import urllib3

from pulse_cli.formats.errors import PulseError
from pulse_cli.stores.urls import redacted, scrubbed

QUICK = 30.0  # seconds, for a request that loads nothing


class Client:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._root = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
        self.url, self._key = redacted(self._root), os.environ.get("PULSE_ENGINE_KEY")

    def get(self, route: str) -> dict[str, Any]:
        return self._request("GET", route, None, QUICK)

    def post(self, route: str, body: dict[str, Any], timeout: float = QUICK) -> dict[str, Any]:
        return self._request("POST", route, body, timeout)

    def _request(self, method: str, route: str, body: dict[str, Any] | None, timeout: float) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with urllib3.PoolManager(retries=False) as pool:
                limits = urllib3.Timeout(connect=QUICK, read=timeout)
                response = pool.request(method, self._root + route, json=body, headers=headers, timeout=limits)
            text = response.data.decode(errors="replace")
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {text[:300]}")
            answer = json.loads(text or "{}")
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            cause = scrubbed(str(error), filter(None, [self._key]))
            raise PulseError(f"{route.partition('?')[0]} failed", detail=cause) from None
        return answer if isinstance(answer, dict) else {}
