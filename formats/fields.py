"""Checked reading of JSON that came from outside. Everything here raises ValueError."""

import json
from typing import Any, TypeVar

T = TypeVar("T")

MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)
"""What reading well-formed JSON of the wrong structure can raise."""


class UnknownError(ValueError):
    """A well-formed name or number that only a later release can know the meaning of."""


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def natural(value: Any) -> int:
    number = typed(value, int)
    if not 0 <= number < 1 << 63:
        raise ValueError("a number is out of range")
    return number
