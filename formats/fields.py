"""Checked reading of JSON that came from outside. Everything here raises ValueError."""

import json
from typing import Any, TypeVar

from pulse_cli.formats import limits

T = TypeVar("T")

_CHUNK = 1 << 20

MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)
"""What reading well-formed JSON of the wrong structure can raise."""


class UnknownError(ValueError):
    """A well-formed name or number that only a later release can know the meaning of."""


def parse_json(text: bytes, most_values: int = limits.JSON_VALUES) -> Any:
    """The values are counted first, since two bytes of JSON can take ninety in memory."""
    if _count_marks(text) > most_values and _count_values(text) > most_values:
        raise ValueError(f"its JSON has more than the limit of {most_values:,} values")
    try:
        return json.loads(text.decode())
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _count_marks(text: bytes) -> int:
    """Every key and every value but the first follows one of these marks."""
    return sum(map(text.count, b"[{,:"))


def _count_values(text: bytes) -> int:
    """The marks outside strings."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = quotes = 0
    for start in range(0, len(unescaped), _CHUNK):
        pieces = unescaped[start : start + _CHUNK].split(b'"')
        count += _count_marks(b"".join(pieces[quotes % 2 :: 2]))
        quotes += len(pieces) - 1
    return count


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
