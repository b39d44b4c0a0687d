"""Checked reading of JSON that came from outside. Everything here raises ValueError."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, TypeVar

from pulse_cli.formats import limits

T = TypeVar("T")
Row = TypeVar("Row", bound=tuple[Any, ...])

_CHUNK = 1 << 20
_LONG_TEXT, _MANY_ROWS = 1 << 16, 1000  # from here on, msgspec's speed is worth its import

MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)
"""What reading well-formed JSON of the wrong structure can raise."""


class UnknownError(ValueError):
    """A well-formed name or number that only a later release can know the meaning of."""


def parse_json(text: bytes, most_values: int = limits.JSON_VALUES) -> Any:
    """The values are counted first, since two bytes of JSON can take ninety in memory."""
    if len(text) > most_values and _count_marks(text) > most_values and _count_values(text) > most_values:
        raise ValueError(f"its JSON has more than the limit of {most_values:,} values")
    if len(text) > _LONG_TEXT:
        import msgspec

        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):  # json also takes NaN and surrogates
            return msgspec.json.decode(text)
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
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


def table_json(value: Any, rows: int) -> bytes:
    """`compact_json` of a value without floats, in a tenth of the time if it has many rows."""
    if rows >= _MANY_ROWS:
        import msgspec

        with contextlib.suppress(UnicodeEncodeError, TypeError):  # json also takes surrogates and subclasses of str
            text = msgspec.json.encode(value)
            if text.isascii() and b"\x7f" not in text:  # json escapes the rest, and msgspec does not
                return text
    return compact_json(value)


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def natural(value: Any) -> int:
    number = typed(value, int)
    if not 0 <= number < 1 << 63:
        raise ValueError("a number is out of range")
    return number


def check_typed(values: Sequence[Any], kind: type) -> None:
    """`typed` for a whole column, with no Python call for each value."""
    if set(map(type, values)) - {kind}:
        for value in values:
            typed(value, kind)


def check_naturals(values: Sequence[Any]) -> None:
    check_typed(values, int)
    natural(min(values, default=0))
    natural(max(values, default=0))


def from_columns(kind: type[Row], *columns: Iterable[Any]) -> list[Row]:
    """Named tuples, from a column for every field. Calling their class takes three times as long."""
    return list(map(tuple.__new__, repeat(kind), zip(*columns, strict=True)))
