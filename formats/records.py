"""Small JSON documents with a format number, a checksum and, if wanted, a signature.

A record is a dataclass. A new field gets a default, and is left out while it has that, so a default never changes.
If earlier releases would go wrong by ignoring the field, FORMAT rises too, and they refuse the record.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec
import xxhash

from pulse_cli.formats.errors import DamagedError, NewerFormatError
from pulse_cli.formats.fields import MALFORMED, natural, parse_json, typed

FORMAT = 3

Sign = Callable[[bytes], str]


class Record(Protocol):
    KIND: ClassVar[str]  # is stored, so it stays when the class is renamed


R = TypeVar("R", bound=Record)


class Sealed(NamedTuple):
    """A record's envelope, opened. `message` is what the checksum and the signature cover."""

    message: bytes
    signature: str | None
    kind: str
    fields: dict[str, Any]


def seal(record: Record, sign: Sign | None = None) -> bytes:
    content = {"format": FORMAT, "kind": record.KIND, "record": record}
    message = _canonical(content)
    proofs = {"checksum": xxhash.xxh3_128_hexdigest(message), "signature": sign(message) if sign else None}
    return _canonical(content | proofs) + b"\n"


def open_envelope(data: bytes, label: str) -> Sealed:
    try:
        content = typed(parse_json(data), dict)
        checksum, signature = content.pop("checksum"), content.pop("signature")
        message = _canonical(content)
        if checksum != xxhash.xxh3_128_hexdigest(message):
            raise ValueError("its checksum does not match")
        if not natural(content["format"]):
            raise ValueError("there is no format 0")
        if content["format"] > FORMAT:
            raise NewerFormatError.numbered(label, content["format"], FORMAT)
        return Sealed(message, signature and typed(signature, str), content["kind"], content["record"])
    except MALFORMED as error:
        raise DamagedError(f"{label} is damaged, or is no record of pulse", detail=str(error)) from None


def unseal(data: bytes, kind: type[R], label: str) -> R:
    """Fields that this release does not know are ignored, so that later ones can add some."""
    sealed = open_envelope(data, label)
    try:
        if sealed.kind != kind.KIND:
            raise ValueError(f"it is no {kind.KIND} record")
        record = msgspec.convert(sealed.fields, kind)
        for value in _everything_in(record):
            if type(value) is int:
                natural(value)
    except (msgspec.ValidationError, *MALFORMED) as error:
        raise DamagedError(f"{label} is malformed", detail=str(error)) from None
    return record


def _canonical(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, allow_nan=False, default=_as_object).encode()


def _as_object(record: Any) -> dict[str, Any]:
    stored = {}
    for field in dataclasses.fields(record):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(record, field.name)) != default:
            stored[field.name] = value
    return stored


def _everything_in(record: Any) -> Iterator[Any]:
    """Each value that a record stores, at any depth."""
    waiting = [record]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, list | tuple | dict):
            waiting += value.values() if isinstance(value, dict) else value
        elif dataclasses.is_dataclass(value):
            waiting += _as_object(value).values()
