"""A folder on another machine, over one SFTP connection.

asyncssh is used directly, because fsspec's SSH back ends do not check host keys.
"""

import asyncio
import contextlib
import posixpath
import stat
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import asyncssh
from fsspec.asyn import get_loop, sync

from pulse_cli.formats.errors import InputError, OutageError, StoreError
from pulse_cli.staging import token
from pulse_cli.stores.backend import Backend, MissingError, TakenError, chunks_of, size_of, timeout

T = TypeVar("T")

_READ_SIZE = 4 << 20
_FAST_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"  # asyncssh's ChaCha20 is several times slower


class SshBackend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urlsplit(url, allow_fragments=False)
        if not parts.hostname:
            raise InputError("an SSH URL is ssh://[user@]host[:port]/path")
        login = {"port": parts.port, "username": parts.username, "password": parts.password}
        self._host = parts.hostname
        self._options = {
            **{"connect_timeout": timeout(), "keepalive_interval": timeout() / 3, "compression_algs": None},
            "encryption_algs": _FAST_CIPHERS,
            **{name: unquote(value) if isinstance(value, str) else value for name, value in login.items() if value},
            **options,
        }
        path = unquote(parts.path)
        self._root = f".{path[2:]}" if f"{path}/".startswith("/~/") else path or "."
        self._session: tuple[asyncssh.SSHClientConnection, asyncssh.SFTPClient] | None = None
        self._lock = threading.Lock()

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        async def piece(sftp: asyncssh.SFTPClient) -> tuple[bytes, int]:
            async with sftp.open(self._path(key), "rb") as file:
                size = (await file.stat()).size or 0
                data: bytes = await file.read(min(_READ_SIZE, size - offset), offset) if size > offset else b""
                return data, size

        while True:
            data, size = self._run(piece, _READ_SIZE)
            yield data
            offset += len(data)
            if offset >= size or not data:
                return

    def size(self, key: str) -> int:
        return self._run(lambda sftp: sftp.stat(self._path(key))).size or 0

    def put(self, key: str, data: bytes | Path) -> None:
        self._run(lambda sftp: self._upload(sftp, key, data, sftp.posix_rename), size_of(data))

    def create(self, key: str, data: bytes) -> None:
        async def exclusively(sftp: asyncssh.SFTPClient) -> None:
            try:
                await self._upload(sftp, key, data, sftp.rename)  # SFTP's own rename never replaces
            except (asyncssh.SFTPFailure, asyncssh.SFTPFileAlreadyExists):
                await sftp.stat(self._path(key))
                raise TakenError from None

        self._run(exclusively, len(data))

    def delete(self, key: str) -> None:
        self._run(lambda sftp: sftp.remove(self._path(key)))

    def list(self, folder: str) -> dict[str, int]:
        entries = self._run(lambda sftp: sftp.readdir(self._path(folder)), _READ_SIZE)
        sizes = {str(e.filename): -1 if stat.S_ISDIR(e.attrs.permissions or 0) else e.attrs.size or 0 for e in entries}
        return {name: size for name, size in sizes.items() if name not in (".", "..")}

    def close(self) -> None:
        with self._lock:
            if self._session:
                get_loop().call_soon_threadsafe(self._session[0].abort)
            self._session = None

    def _path(self, key: str) -> str:
        return posixpath.join(self._root, key)

    async def _upload(
        self, sftp: asyncssh.SFTPClient, key: str, data: bytes | Path, rename: Callable[[str, str], Awaitable[None]]
    ) -> None:
        # Named after its object, so that prune finds what a killed upload leaves.
        draft = f"{self._path(key)}.tmp-{token()}"
        try:
            file = await sftp.open(draft, "wb")
        except asyncssh.SFTPNoSuchFile:
            await sftp.makedirs(posixpath.dirname(draft), exist_ok=True)
            file = await sftp.open(draft, "wb")
        try:
            async with file:
                for chunk in chunks_of(data, _READ_SIZE):
                    await file.write(chunk)
                with contextlib.suppress(asyncssh.SFTPOpUnsupported):
                    await file.fsync()
            await rename(draft, self._path(key))
        except asyncssh.SFTPError:
            with contextlib.suppress(asyncssh.SFTPError):
                await sftp.remove(draft)
            raise

    async def _connect(self) -> tuple[asyncssh.SSHClientConnection, asyncssh.SFTPClient]:
        connection = await asyncssh.connect(self._host, **self._options)
        return connection, await asyncio.wait_for(connection.start_sftp_client(path_errors="replace"), timeout())

    def _run(self, operation: Callable[[asyncssh.SFTPClient], Awaitable[T]], size: int = 0) -> T:
        async def on(sftp: asyncssh.SFTPClient) -> T:
            return await operation(sftp)

        try:
            with self._lock:  # sshd drops clients that open many connections at once
                if not self._session or self._session[0].is_closed():
                    self._session = sync(get_loop(), self._connect)
                sftp = self._session[1]
            result: T = sync(get_loop(), on, sftp, timeout=timeout(size))
        except asyncssh.SFTPNoSuchFile:
            raise MissingError from None
        except asyncssh.HostKeyNotVerifiable:
            hint = "check the key, and add it to known_hosts by connecting once with ssh"
            raise StoreError(f"the host key of {self._host} is unknown or has changed", hint=hint) from None
        except (asyncssh.PermissionDenied, asyncssh.SFTPPermissionDenied) as error:
            raise StoreError(f"access denied ({error})") from None
        except (asyncssh.SFTPFailure, asyncssh.SFTPOpUnsupported, asyncssh.SFTPBadMessage) as error:
            raise StoreError(f"the server refused ({error})") from None
        except (ValueError, TypeError) as error:
            raise InputError("the SSH options, config or keys are not usable", detail=str(error)) from None
        except (asyncssh.Error, OSError) as error:
            self.close()
            raise OutageError(str(error) or "timed out") from None
        return result
