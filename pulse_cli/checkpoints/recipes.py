"""Recipes for the native batches: the blocks that can be made without Python, and their payloads."""

from collections.abc import Iterator, Sequence
from typing import cast

from pulse_cli.checkpoints.contents import Content, Overlay, PayloadRange, Route, origin_of
from pulse_cli.formats.layout import Read
from pulse_cli.kernels.batches import Recipe
from pulse_cli.kernels.words import BYTE

MOST_PAYLOAD_BYTES = 4 << 20
"""What one call may hold of a long chain's payloads."""


def route_of(content: Content, index: int) -> Route | None:
    if isinstance(content, Overlay):
        return content.route(index)
    origin = origin_of(content, index)
    return origin and (origin, BYTE, ())


def runs(kinds: Sequence[object], *sides: Sequence[Route | None]) -> Iterator[tuple[slice, bool]]:
    """Cuts a batch into runs of one kind, and says of each whether one native call can make it.

    `sides` have the routes of the batch's blocks. A block that has none must have a false kind.
    """
    payload_bytes = [0] * len(kinds)
    for routes in sides:
        for number, route in enumerate(routes):
            for _, _, size in route[2] if route else ():
                payload_bytes[number] += size
    if kinds.count(kinds[0]) == len(kinds) and sum(payload_bytes) <= MOST_PAYLOAD_BYTES:  # as usual
        yield slice(len(kinds)), bool(kinds[0])
        return
    start = 0
    while start < len(kinds):
        end, held = start + 1, payload_bytes[start]
        while end < len(kinds) and kinds[end] == kinds[start] and held + payload_bytes[end] <= MOST_PAYLOAD_BYTES:
            end, held = end + 1, held + payload_bytes[end]
        yield slice(start, end), bool(kinds[start]) and held <= MOST_PAYLOAD_BYTES
        start = end


def recipes_of(routes: Sequence[Route | None]) -> list[Recipe]:
    """Reads the payloads of a run. Those of neighbouring blocks lie end to end in a patch, and take one read."""
    whole = cast(list[Route], routes)
    if not (pieces := [piece for _, _, own in whole for piece in own]):
        return cast(list[Recipe], routes)
    payloads = _read(pieces).__getitem__
    return [(origin, words, tuple(map(payloads, own))) for origin, words, own in whole]


def _read(pieces: list[PayloadRange]) -> dict[PayloadRange, bytes]:
    rows: list[list[PayloadRange]] = []
    ends: dict[tuple[Read, int], list[PayloadRange]] = {}
    for piece in pieces:
        read, offset, size = piece
        if (row := ends.pop((read, offset), None)) is None:
            rows.append(row := [])
        row.append(piece)
        ends[read, offset + size] = row
    payloads = {}
    for row in rows:
        (read, start, _), (_, last, size) = row[0], row[-1]
        data = read(start, last + size - start)
        for piece in row:
            payloads[piece] = data[piece[1] - start : piece[1] - start + piece[2]]
    return payloads
