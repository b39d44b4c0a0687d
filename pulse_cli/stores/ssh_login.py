"""Connecting to an SSH host, through any jumps on the way."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncssh

from pulse_cli.stores.backend import timeout
from pulse_cli.stores.ssh_config import readable_config

_FAST_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"  # asyncssh's ChaCha20 is several times slower
_MOST_JUMPS = 16

Way = list[asyncssh.SSHClientConnection]
"""The connections to each jump, and last the one to the host."""


async def log_in(host: str, options: Mapping[str, Any]) -> Way:
    """Config and keys are read anew each time."""
    way: Way = []
    try:
        with readable_config(options.get("config", ())) as config:
            await _connect(host, {**options, "config": config}, way)
    except BaseException:
        hang_up(way)
        raise
    return way


def hang_up(way: Way) -> None:
    for connection in reversed(way):
        connection.abort()


async def _connect(host: str, given: Mapping[str, Any], way: Way, depth: int = 0) -> None:
    if depth > _MOST_JUMPS:
        raise ValueError(f"the jumps to {host} lead in a circle")
    options: dict[str, Any] = {"connect_timeout": timeout(), "keepalive_interval": timeout() / 3}
    options |= {"compression_algs": None, "encryption_algs": _FAST_CIPHERS, **given}
    login = {name: given[name] for name in ("config", "port", "username") if name in given}
    config: Any = asyncssh.SSHClientConnectionOptions(host=host, client_keys=None, **login).config

    # OpenSSH passes over a key that is not there.
    named = config.get("IdentityFile", [])
    present = [key for key in named if Path(key).expanduser().exists()]
    if present != named:
        options = {"client_keys": present, "ignore_encrypted": "client_keys" not in given, **options}
    if not config.get("PreferredAuthentications") and "preferred_auth" not in given:
        options = {"client_factory": _KeysFirst, **options}

    # asyncssh would make the jumps itself, but without the above.
    jumps = options.get("tunnel", config.get("ProxyJump"))
    if isinstance(jumps, str):
        for number, jump in enumerate(jumps.split(",")):
            jump_host, hop = _parsed(jump)
            hop |= {name: given[name] for name in ("config", "passphrase") if name in given}
            await _connect(jump_host, hop | {"tunnel": way[-1]} if number else hop, way, depth + 1)
        options["tunnel"] = way[-1]
    way.append(await asyncssh.connect(host, **options))


def _parsed(jump: str) -> tuple[str, dict[str, Any]]:
    """[user@]host[:port]. An alias keeps its case, which `hostname` would lose."""
    parts = urlsplit(jump if "://" in jump else f"ssh://{jump}")
    host = parts.netloc.rpartition("@")[2].removesuffix(f":{parts.port}").strip("[]")
    login = {"port": parts.port, "username": parts.username}
    return host, {name: value for name, value in login.items() if value}


class _KeysFirst(asyncssh.SSHClient):
    """Offers a key before asking which ways to log in there are, which saves a round trip."""

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        conn._auth_methods = [b"publickey", b"none"]
