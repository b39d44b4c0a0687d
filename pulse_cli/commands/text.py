"""Numbers and tables for people."""

import math
from collections.abc import Iterable, Sequence

HELD = "the stream is held until `pulse resume`"


def printable(text: str) -> str:
    """Names come from files and stores, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.{1 if abs(count) >= 10 * scale else 2}f} {unit}"
    return f"{count:.0f} B"


def percent(share: float) -> str:
    """Small shares keep two digits, so that only nothing is 0."""
    decimals = 2 if share >= 0.001 or not share else 1 - math.floor(math.log10(100 * share))
    return f"{share:.{decimals}%}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{seconds / 60:.0f} min"
    return f"{seconds:.{1 if seconds >= 10 else 2}f} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """The first `left` columns are text, and the others numbers. Nothing is wrapped or cut, so grep works."""
    cells = [list(heads), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = [f"{{:{'<' if place < left else '>'}{width}}}" for place, width in enumerate(widths)]
    return ["  ".join(aligned).format(*row).rstrip() for row in cells]


def facts(*pairs: tuple[str, object]) -> list[str]:
    width = max(len(name) for name, _ in pairs)
    return [f"{name:{width}}  {value}" for name, value in pairs]
