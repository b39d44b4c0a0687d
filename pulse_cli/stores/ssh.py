"""A folder on another machine, over one SFTP connection.

asyncssh is used directly, because fsspec's SSH back ends do not check host keys. A server handles the requests for
a file in the order of their arrival, so those that need no answer from each other are sent together.
"""

import asyncio
import contextlib
import posixpath
import stat
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import unquote, urlsplit

import asyncssh
from fsspec.asyn import get_loop, sync

from pulse_cli.formats.errors import InputError, OutageError, StoreError
from pulse_cli.staging import token
from pulse_cli.stores.backend import FOLDER, Backend, MissingError, Stat, TakenError, chunks_of, size_of, timeout
from pulse_cli.stores.ssh_login import Way, hang_up, log_in

T = TypeVar("T")

_WINDOW = 4 << 20  # bytes on their way, for each file
_LARGEST_BLOCK = 1 << 18

_under_way: set[asyncio.Task[Any]] = set()  # the loop itself holds tasks only weakly


class SshBackend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urlsplit(url, allow_fragments=False)
        if not parts.hostname:
            raise InputError("an SSH URL is ssh://[user@]host[:port]/path")
        login = {"port": parts.port, "username": parts.username, "password": parts.password}
        self._host = parts.hostname
        self._options = {
            **{name: unquote(value) if isinstance(value, str) else value for name, value in login.items() if value},
            **options,
        }
        path = unquote(parts.path)
        self._root = f".{path[2:]}" if f"{path}/".startswith("/~/") else path or "."
        self._session: asyncio.Task[_Session] | None = None

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        is_at_end = False
        while not is_at_end:
            reading = self._run(partial(_Reading.of, self._path(key), offset))
            try:
                with self._translated():
                    while data := sync(get_loop(), reading.next_bytes, timeout=timeout(_WINDOW)):
                        yield data
            finally:
                get_loop().call_soon_threadsafe(reading.close)
            offset, is_at_end = reading.offset, reading.is_at_end

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        async def read(sftp: asyncssh.SFTPClient) -> bytes:
            file = await sftp.open(self._path(key), "rb")
            try:
                data = b""
                while len(data) < size and (more := await file.read(size - len(data), offset + len(data))):
                    data += cast(bytes, more)
                return data
            finally:
                _send(file.close())

        return self._run(read, size)

    def stat(self, key: str) -> Stat:
        return _stat(self._run(lambda sftp: sftp.stat(self._path(key))))

    def put(self, key: str, data: bytes | Path) -> None:
        async def replace(sftp: asyncssh.SFTPClient) -> None:
            async with _draft(sftp, self._path(key), data) as draft:
                await sftp.posix_rename(draft, self._path(key))

        self._run(replace, size_of(data))

    def create(self, key: str, data: bytes) -> None:
        async def exclusively(sftp: asyncssh.SFTPClient) -> None:
            async with _draft(sftp, path := self._path(key), data) as draft:
                renamed, found = _send(sftp.rename(draft, path)), _send(sftp.stat(path))  # this rename never replaces
                try:
                    await renamed
                except (asyncssh.SFTPFailure, asyncssh.SFTPFileAlreadyExists):
                    await found
                    raise TakenError("it exists") from None

        self._run(exclusively, len(data))

    def delete(self, key: str) -> None:
        self._run(lambda sftp: sftp.remove(self._path(key)))

    def list(self, folder: str) -> dict[str, Stat]:
        async def listed(sftp: asyncssh.SFTPClient) -> dict[str, Stat]:
            entries = [entry for entry in await sftp.readdir(path) if entry.filename not in (".", "..")]
            found = await asyncio.gather(*(_followed(sftp, path, entry) for entry in entries))
            return {str(entry.filename): _stat(attributes) for entry, attributes in zip(entries, found, strict=True)}

        path = self._path(folder)
        return self._run(listed, _WINDOW)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            get_loop().call_soon_threadsafe(_end, session)

    def _path(self, key: str) -> str:
        return posixpath.join(self._root, key)

    def _run(self, operation: Callable[[asyncssh.SFTPClient], Awaitable[T]], size: int = 0) -> T:
        async def connected() -> T:
            # All share one attempt to connect, since sshd drops clients that open many connections at once.
            if not (session := self._session) or _has_ended(session):
                session = self._session = _send(self._connect())
            sftp = (await asyncio.shield(session)).sftp
            return await asyncio.wait_for(operation(sftp), timeout(size))

        with self._translated():
            result: T = sync(get_loop(), connected)
        return result

    async def _connect(self) -> "_Session":
        way = await log_in(self._host, self._options)
        try:
            return _Session(way, await asyncio.wait_for(way[-1].start_sftp_client(path_errors="replace"), timeout()))
        except BaseException:
            hang_up(way)
            raise

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (asyncssh.SFTPNoSuchFile, asyncssh.SFTPNoSuchPath):
            raise MissingError from None
        except asyncssh.HostKeyNotVerifiable:
            hint = "check the key, and add it to known_hosts by connecting once with ssh"
            raise StoreError(f"the host key of {self._host} is unknown or has changed", hint=hint) from None
        except (asyncssh.PermissionDenied, asyncssh.SFTPPermissionDenied) as error:
            raise StoreError(f"access denied ({error})") from None
        except (asyncssh.SFTPFailure, asyncssh.SFTPOpUnsupported, asyncssh.SFTPBadMessage) as error:
            raise StoreError(f"the server refused ({error})") from None
        except (ValueError, TypeError, FileNotFoundError, IsADirectoryError) as error:
            raise InputError("the SSH options, config or keys are not usable", detail=str(error)) from None
        except (asyncssh.Error, OSError) as error:
            self.close()
            raise OutageError(str(error) or "timed out") from None


def _stat(attributes: asyncssh.SFTPAttrs) -> Stat:
    return FOLDER if stat.S_ISDIR(attributes.permissions or 0) else Stat(attributes.size or 0, attributes.mtime)


async def _followed(sftp: asyncssh.SFTPClient, folder: str, entry: asyncssh.SFTPName) -> asyncssh.SFTPAttrs:
    """A pulled folder, and a snapshot in the hub's cache, are made of links."""
    if stat.S_ISLNK(entry.attrs.permissions or 0):
        with contextlib.suppress(asyncssh.SFTPNoSuchFile):  # a broken one fails when it is read
            return await sftp.stat(posixpath.join(folder, str(entry.filename)))
    return entry.attrs


class _Session(NamedTuple):
    way: Way
    sftp: asyncssh.SFTPClient


def _has_ended(session: asyncio.Task[_Session]) -> bool:
    return session.done() and (session.exception() is not None or session.result().way[-1].is_closed())


def _end(session: asyncio.Task[_Session]) -> None:
    if not session.done():
        session.add_done_callback(_end)
    elif not session.exception():
        hang_up(session.result().way)


class _Reading:
    """An open file. A small one is read in two round trips."""

    def __init__(self, file: asyncssh.SFTPClientFile, block: int, offset: int, size: int) -> None:
        self._file, self._block = file, block
        self._opened = _send(file.stat())  # `size` may be that of a file that has replaced this one
        self._unasked = deque(range(offset, max(size, offset) + 1, block))  # the last comes back short
        self._asked: deque[asyncio.Task[bytes]] = deque()
        self._is_open = True
        self.offset, self.is_at_end = offset, False

    @classmethod
    async def of(cls, path: str, offset: int, sftp: asyncssh.SFTPClient) -> "_Reading":
        found = _send(sftp.stat(path))
        file = await sftp.open(path, "rb", block_size=0)
        return cls(file, min(sftp.limits.max_read_len, _LARGEST_BLOCK), offset, (await found).size or 0)

    async def next_bytes(self) -> bytes:
        """Empty once it is over, which is before the end if the server sent a short block."""
        while self._unasked and len(self._asked) * self._block < _WINDOW:
            self._asked.append(_send(self._file.read(self._block, self._unasked.popleft())))
        if not self._unasked:
            self.close()
        if not self._asked:
            return b""
        data = await self._asked.popleft()
        self.offset += len(data)
        if len(data) < self._block:
            self.is_at_end = not data or self.offset == (await self._opened).size
            self._asked.clear()
            self._unasked.clear()
        return data

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            _send(self._file.close())


@contextlib.asynccontextmanager
async def _draft(sftp: asyncssh.SFTPClient, path: str, data: bytes | Path) -> AsyncIterator[str]:
    """A durable file with the data. It is named after its object, so that prune finds what a killed upload leaves."""
    draft = f"{path}.tmp-{token()}"
    try:
        file = await sftp.open(draft, "wb", block_size=0)
    except asyncssh.SFTPNoSuchFile:
        await _make_folder(sftp, posixpath.dirname(draft))
        file = await sftp.open(draft, "wb", block_size=0)
    try:
        await _fill(file, data, min(sftp.limits.max_write_len, _LARGEST_BLOCK))
        yield draft
    except (asyncssh.SFTPError, TakenError):
        _send(sftp.remove(draft))
        raise


async def _fill(file: asyncssh.SFTPClientFile, data: bytes | Path, block: int) -> None:
    writes: deque[asyncio.Task[int]] = deque()
    try:
        for number, piece in enumerate(chunks_of(data, block)):
            if len(writes) * block >= _WINDOW:
                await writes.popleft()
            writes.append(_send(file.write(piece, number * block)))
        synced = _send(file.fsync())
    finally:
        closed = _send(file.close())
    await asyncio.gather(*writes, closed)
    with contextlib.suppress(asyncssh.SFTPOpUnsupported):
        await synced


async def _make_folder(sftp: asyncssh.SFTPClient, path: str) -> None:
    """From the inside out, where `makedirs` asks about every folder from the root down."""
    with contextlib.suppress(asyncssh.SFTPFailure, asyncssh.SFTPFileAlreadyExists):  # another writer has made it
        try:
            await sftp.mkdir(path)
        except asyncssh.SFTPNoSuchFile:
            if (parent := posixpath.dirname(path)) == path:
                raise
            await _make_folder(sftp, parent)
            await sftp.mkdir(path)


def _send(request: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Requests leave in the order of these calls. Their answers need not be awaited."""

    def forget(task: asyncio.Task[T]) -> None:
        _under_way.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it

    task = asyncio.create_task(request)
    _under_way.add(task)
    task.add_done_callback(forget)
    return task
