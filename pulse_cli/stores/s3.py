"""S3 and its likes, through s3fs's client and so with its options and credentials.

The requests are made directly: the file-like layer hides which error occurred, and starts a
broken download again from its first byte.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import botocore.exceptions
import s3fs
from botocore.handlers import add_expect_header
from botocore.utils import determine_content_length
from fsspec.asyn import get_loop, sync

from pulse_cli.formats.errors import InputError, OutageError, StoreError
from pulse_cli.stores.backend import (
    CHUNK,
    FOLDER,
    REQUESTS_AT_ONCE,
    Backend,
    DeniedError,
    Renewable,
    Stat,
    error_for_status,
    size_of,
    timeout,
)

_PASSING = ("RequestTimeout", "IncompleteBody", "SlowDown", "BadDigest", "XAmzContentSHA256Mismatch")
_STALE_KEYS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # these come with status 400
_NO_KEYS = (
    botocore.exceptions.NoCredentialsError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.ProfileNotFound,
    botocore.exceptions.ConfigParseError,
)


class S3Backend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        if not self._bucket or ":" in self._bucket:
            raise InputError("an S3 URL is s3://bucket/prefix", hint="credentials go in the usual AWS variables")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        config = {
            "connect_timeout": timeout(),
            "read_timeout": timeout(),
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": REQUESTS_AT_ONCE,
            # The default checksums break several compatible stores, and objects carry their own.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }
        own = {"config_kwargs": config | options.get("config_kwargs", {}), "fixed_upload_size": True}
        logging.getLogger("s3fs").setLevel(logging.ERROR)
        self._client = Renewable(lambda: _filesystem({**options, **own}))

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        body = self._call("get_object", key, **({"Range": f"bytes={offset}-"} if offset else {}))["Body"]
        try:
            with _translated():
                while chunk := sync(get_loop(), body.read, CHUNK, timeout=timeout()):
                    yield chunk
        finally:
            get_loop().call_soon_threadsafe(body.close)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        body = self._call("get_object", key, Range=f"bytes={offset}-{offset + size - 1}")["Body"]
        try:
            with _translated():
                data: bytes = sync(get_loop(), _read_all, body, timeout=timeout(size))
        finally:
            get_loop().call_soon_threadsafe(body.close)
        return data if len(data) <= size else data[offset : offset + size]  # it ignores ranges

    def stat(self, key: str) -> Stat:
        head = self._call("head_object", key)
        return _stat(int(head["ContentLength"]), head)

    def put(self, key: str, data: bytes | Path) -> None:
        if isinstance(data, bytes):
            self._call("put_object", key, Body=data)
            return
        with self._client.use() as filesystem, _translated():
            filesystem.put_file(str(data), f"{self._bucket}/{self._prefix}{key}", timeout=timeout(size_of(data)))

    def create(self, key: str, data: bytes) -> None:
        self._call("put_object", key, Body=data, IfNoneMatch="*")

    def delete(self, key: str) -> None:
        self._call("delete_object", key)

    def list(self, folder: str) -> dict[str, Stat]:
        prefix = self._prefix + f"{folder}/".lstrip("/")
        found: dict[str, Stat] = {}
        more: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", None, Prefix=prefix, Delimiter="/", **more)
            found |= {entry["Prefix"][len(prefix) : -1]: FOLDER for entry in page.get("CommonPrefixes", [])}
            found |= {entry["Key"][len(prefix) :]: _stat(entry["Size"], entry) for entry in page.get("Contents", [])}
            if not page.get("IsTruncated"):
                return found
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def _call(self, method: str, key: str | None, **arguments: Any) -> Any:
        if key is not None:
            arguments["Key"] = self._prefix + key
        seconds = timeout(len(arguments.get("Body", b"")))
        with self._client.use() as filesystem, _translated():
            arguments |= filesystem.req_kw  # who pays; older releases of s3fs leave it out
            return filesystem.call_s3(method, Bucket=self._bucket, timeout=seconds, **arguments)


def _stat(size: int, fields: Mapping[str, Any]) -> Stat:
    changed = fields.get("LastModified")
    return Stat(size, changed.timestamp() if changed else None, fields.get("ETag", "").strip('"') or None)


async def _read_all(body: Any) -> bytes:
    """In one visit to the event loop."""
    chunks = []
    while chunk := await body.read(CHUNK):
        chunks.append(chunk)
    return b"".join(chunks)


def _filesystem(options: Mapping[str, Any]) -> Any:
    filesystem = s3fs.S3FileSystem(**{**options, "skip_instance_cache": True, "use_listings_cache": False})
    filesystem.retries = 1
    with _translated():
        events = filesystem.connect().meta.events
    events.unregister("before-call.s3", add_expect_header)
    events.register("before-call.s3", _ask_first_if_large)
    return filesystem


def _ask_first_if_large(model: Any, params: dict[str, Any], **_: Any) -> None:
    """botocore spends a round trip on leave to send any body. A large one needs that, or a refusal breaks the pipe."""
    if (determine_content_length(params.get("body")) or 0) > CHUNK:
        add_expect_header(model, params)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except _NO_KEYS as error:
        raise DeniedError(str(error)) from None
    except botocore.exceptions.SSLError as error:
        raise StoreError(str(error)) from None
    except (botocore.exceptions.ParamValidationError, TypeError) as error:
        raise InputError("the S3 URL or an option is not valid", detail=str(error)) from None
    except Exception as error:
        answer = error if isinstance(error, botocore.exceptions.ClientError) else error.__cause__
        if not isinstance(answer, botocore.exceptions.ClientError):
            raise OutageError(str(error) or "timed out") from None
        code, message = (answer.response.get("Error", {}).get(field, "") for field in ("Code", "Message"))
        if code == "NoSuchBucket":
            raise StoreError("the bucket does not exist") from None
        metadata = answer.response.get("ResponseMetadata", {})
        status = 503 if code in _PASSING else metadata.get("HTTPStatusCode", 500)
        if code in _STALE_KEYS or (status == 400 and answer.operation_name == "HeadObject"):  # HEAD gives no reason
            status = 403
        retry_after = metadata.get("HTTPHeaders", {}).get("retry-after")
        raise error_for_status(status, f"{code}: {message}", retry_after) from None
