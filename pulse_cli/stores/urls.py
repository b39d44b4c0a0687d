"""Telling URLs from paths, and keeping the credentials in them out of sight."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Url = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
_PASSWORD = re.compile(r"://([^/@:]*):(.*)@")
_USER_AS_TOKEN = re.compile(r"(https?://)[^/@]*@")
_QUERY = re.compile(r"(?<=\w)\?\S*=\S*")
_SECRET_NAME = re.compile(r"secret|token|pass|credential|sas|auth|key|connection", re.IGNORECASE)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def redacted(url: str) -> str:
    """A URL, or a line that quotes URLs, without passwords and query strings."""
    if "://" not in url:
        return url
    return _QUERY.sub("", _USER_AS_TOKEN.sub(r"\1", _PASSWORD.sub(r"://\1@", url)))


def secrets_in(url: str, options: Mapping[str, Any]) -> list[str]:
    """What a library's error message might repeat, the longest first."""
    found = [*_option_secrets(options), *(match[2] for match in _PASSWORD.finditer(url))]
    found += [pair.partition("=")[2] for pair in url.partition("?")[2].split("&")]
    return sorted({form for secret in found for form in (secret, unquote(secret)) if len(form) > 3}, key=len)[::-1]


def _option_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _option_secrets(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield value


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return redacted(text)
