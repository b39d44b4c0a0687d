"""Small JSON documents with a format number, a checksum and, if wanted, a signature.

A record is a dataclass, and grows in two ways. A new field that older readers may ignore gets a default. One that
they must not ignore gets `since(format, default)`. Either is left out while it has its default, which therefore
never changes; so a record that uses nothing new has the bytes that it always had.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec
import xxhash

from pulse_cli.formats.errors import DamagedError, NewerFormatError
from pulse_cli.formats.fields import MALFORMED, natural, parse_json, typed

NEWEST_FORMAT = 2

Sign = Callable[[bytes], str]


class Record(Protocol):
    KIND: ClassVar[str]  # is stored, so it stays when the class is renamed


R = TypeVar("R", bound=Record)
T = TypeVar("T")


class Sealed(NamedTuple):
    """A record's envelope, opened. `message` is what the checksum and the signature cover."""

    message: bytes
    signature: str | None
    kind: str
    fields: dict[str, Any]


def since(format: int, default: T) -> T:
    """A field that raises its record to `format`, at any depth, unless it has its default."""
    assert format <= NEWEST_FORMAT, "this release could not read its own records"
    return dataclasses.field(default=default, metadata={"since": format})


def seal(record: Record, sign: Sign | None = None) -> bytes:
    """In the lowest format that can say what the record holds."""
    format = max((field.metadata.get("since", 1) for field, _ in _everything_in(record)), default=1)
    content = {"format": format, "kind": record.KIND, "record": record}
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
        if content["format"] > NEWEST_FORMAT:
            raise NewerFormatError.numbered(label, content["format"], NEWEST_FORMAT)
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
        for _, value in _everything_in(record):
            if type(value) is int:
                natural(value)
    except (msgspec.ValidationError, *MALFORMED) as error:
        raise DamagedError(f"{label} is malformed", detail=str(error)) from None
    return record


def _canonical(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, allow_nan=False, default=_as_object).encode()


def _as_object(record: Any) -> dict[str, Any]:
    return {field.name: value for field, value in _stored_fields(record)}


def _stored_fields(record: Any) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
    for field in dataclasses.fields(record):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(record, field.name)) != default:
            yield field, value


def _everything_in(record: Any) -> Iterator[tuple[dataclasses.Field[Any], Any]]:
    """Each value that a record stores, at any depth, with the field that holds it."""
    waiting = list(_stored_fields(record))
    while waiting:
        field, value = waiting.pop()
        yield field, value
        if isinstance(value, list | tuple | dict):
            waiting += [(field, inner) for inner in (value.values() if isinstance(value, dict) else value)]
        elif dataclasses.is_dataclass(value):
            waiting += _stored_fields(value)
