"""Small JSON documents with a format number, a checksum and, if wanted, a signature."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import xxhash

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.fields import MALFORMED, natural, parse_json, typed

R = TypeVar("R")

FORMAT = 1

Sign = Callable[[bytes], str]


class Sealed(NamedTuple):
    """A record's envelope, opened. `message` is what the checksum and the signature cover."""

    message: bytes
    signature: str | None
    kind: str
    fields: dict[str, Any]


def _canonical(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def seal(record: Any, sign: Sign | None = None) -> bytes:
    """`record` is a dataclass, and its class's name is the record's kind."""
    content = {"format": FORMAT, "kind": type(record).__name__, "record": dataclasses.asdict(record)}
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
        if content["format"] != FORMAT:
            raise InputError(f"{label} is of a newer format", hint="upgrade pulse")
        return Sealed(message, signature and typed(signature, str), content["kind"], content["record"])
    except MALFORMED as error:
        raise DamagedError(f"{label} is damaged, or is no record of pulse", detail=str(error)) from None


def unseal(data: bytes, kind: type[R], label: str) -> R:
    """Fields that this release does not know are ignored, so that later ones can add some."""
    sealed = open_envelope(data, label)
    try:
        if sealed.kind != kind.__name__:
            raise ValueError(f"it is no {kind.__name__} record")
        record: R = _built(kind, sealed.fields)
    except MALFORMED as error:
        raise DamagedError(f"{label} is malformed", detail=str(error)) from None
    return record


_hints = functools.cache(typing.get_type_hints)


def _built(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _built(arguments[0], value)
    if origin is list:
        return [_built(arguments[0], element) for element in typed(value, list)]
    if origin is dict:
        return {key: _built(arguments[1], element) for key, element in typed(value, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _built(hint, value[name]) for name, hint in _hints(kind).items()})
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    return natural(value) if kind is int else typed(value, kind)
