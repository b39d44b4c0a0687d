"""Telling URLs from paths, and keeping the credentials in them out of sight."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pulse_cli.formats.errors import InputError

Url = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
_SCHEMES = "s3a?|gc?s|https?|ssh|sftp|hf|az|abfss?"
_MISTYPED_URL = re.compile(
    rf"""(?!\.\.?/) (?:
        (?![^/:]*(?<![\d.])\d\d:\d\d(?!\d)) [^/:]*:  # as in r2:bucket or host:folder, but not a time of day
        | (?:{_SCHEMES})//  # the colon is missing
        | .*/(?:{_SCHEMES}):/  # it was joined to a folder
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_AFTER_SCHEME = re.compile(r"(\w+)://((?:(?!\w+://).)*)")
# Up to the last @ of the host part; or, since a password may hold slashes, any @ after a colon that starts no port.
# The colons of an IPv6 address start no password.
_LOGIN = re.compile(r"(?!\[[0-9A-Fa-f:.]+\](?::\d+)?/)([^/:\s]*)(?::([^/]*|(?!\d*[/\s]).*))?@")
_SELECTOR = re.compile(r"(.+)@([A-Za-z0-9][\w.-]{0,127})", re.ASCII | re.DOTALL)
_QUERY = re.compile(r"\?\S*=\S*")
_TEXT_OPTION = re.compile("key|secret|token|password|passphrase|username|profile")
_SECRET_NAME = re.compile(r"secret|token|pass|credential|sas|auth|key|connection", re.IGNORECASE)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def scheme_of(url: str) -> str:
    """One name for each kind of store."""
    scheme = url.partition("://")[0].lower()
    return {"s3a": "s3", "gs": "gcs", "sftp": "ssh", "https": "http"}.get(scheme, scheme)


def split_off_name(url: str) -> tuple[str, str] | None:
    """The URL of a file's folder, and the file's name. None if it cannot name a file."""
    path, mark, query = url.partition("?") if scheme_of(url) == "http" else (url, "", "")
    folder, _, name = path.rpartition("/")
    return (f"{folder}/{mark}{query}", name) if name and not folder.endswith(":/") else None


def split_selector(location: Url) -> tuple[str, str] | None:
    """The stream's URL and the step, tag or `latest` of URL@41. None if it has another form.

    The @ of a login or of the hub's revision starts no selector. Whether a path has this very name is not asked.
    """
    text = os.fspath(location)
    scheme = scheme_of(text) if is_url(text) else "file"
    path, mark, query = text.partition("?") if scheme == "http" else (text, "", "")
    if match := _SELECTOR.fullmatch(path):
        url, before = f"{match[1]}{mark}{query}", match[1]
    elif match := _SELECTOR.fullmatch(text):  # it follows a query
        url = before = match[1]
    if not match or scheme == "hf":
        return None
    rest = before.partition("://")[2]
    login = _LOGIN.match(f"{rest}@") if scheme != "file" else None
    is_bucket = scheme in ("s3", "gcs") and bool(rest) and ":" not in rest
    return None if login and login.end() > len(rest) and not is_bucket else (url, match[2])


def path_of(url: Url) -> Path | None:
    """The local path that it is, or that a file:// URL names."""
    if not isinstance(url, str) or not is_url(url):
        return Path(url)
    return Path(unquote(url.removeprefix("file://"))) if url.startswith("file://") else None


def check_is_plain(place: Url) -> None:
    """Refuse a path that was meant as a URL, since writing there would look like an upload."""
    if not is_url(place) and _MISTYPED_URL.match(os.fspath(place)):  # it is not quoted, as it may hold a password
        hint = "a URL starts as s3:// or ssh:// does, and is given as text; start a local path like this with ./"
        raise InputError("this is neither a URL nor a plain path", hint=hint)


def local_output(place: Url) -> Path:
    """For what can be written to this machine only."""
    if is_url(place):
        raise InputError(f"{redacted(os.fspath(place))} is a URL, where a local path is needed")
    check_is_plain(place)
    return Path(place)


def options_from(pairs: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs. A value that is JSON is read as such, and a dot in a key nests it."""
    options: dict[str, Any] = {}
    for pair in pairs or []:
        key, equals, text = pair.partition("=")
        *parents, name = key.split(".")
        inner = options
        for parent in parents:
            inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else inner
        if not equals or not name or not isinstance(inner, dict):
            raise InputError("a storage option must be KEY=VALUE")  # it may hold a secret, so it is not shown
        try:
            is_text = _TEXT_OPTION.fullmatch(name) and not text.startswith("{")
            inner[name] = text if is_text else json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            inner[name] = text
    return options


def redacted(url: str) -> str:
    """A URL, or a line that quotes URLs, without passwords and query strings."""

    def cleaned(match: re.Match[str]) -> str:
        scheme, rest = match.groups()
        if login := _LOGIN.match(rest):  # over HTTP, the user is often a token
            rest = ("" if scheme.lower() in ("http", "https") else f"{login[1]}@") + rest[login.end() :]
        return f"{scheme}://{_QUERY.sub('', rest)}"

    return _AFTER_SCHEME.sub(cleaned, url) if "://" in url else url


def secrets_in(url: str, options: Mapping[str, Any]) -> list[str]:
    """What a library's error message might repeat, the longest first."""
    login = _LOGIN.match(url.partition("://")[2])
    found = [*_option_secrets(options), login[2] or "" if login else ""]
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
