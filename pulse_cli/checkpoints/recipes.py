"""Recipes for the native batches: the blocks that can be made without Python, and their payloads."""

from collections.abc import Sequence

from pulse_cli.checkpoints.contents import Content, Overlay, Piece, Route, origin_of
from pulse_cli.formats.layout import Read
from pulse_cli.kernels.batches import Recipe
from pulse_cli.kernels.words import BYTE

MOST_PAYLOAD_BYTES = 4 << 20
"""What one call may hold of a long chain's payloads."""


def route_of(content: Content, index: int) -> Route | None:
    if origin := origin_of(content, index):
        return origin, BYTE, ()
    route = content.route(index) if isinstance(content, Overlay) else None
    return route if route and payload_bytes(route) <= MOST_PAYLOAD_BYTES else None


def payload_bytes(route: Route) -> int:
    return sum([size for _, _, size in route[2]]) if route[2] else 0


def recipes_of(routes: Sequence[Route]) -> list[Recipe]:
    """Reads the payloads. Those of neighbouring blocks lie end to end in a patch, and take one read."""
    pieces = [piece for _, _, own in routes for piece in own]
    payloads = _read(pieces).__getitem__
    return [(origin, words, tuple(map(payloads, own))) for origin, words, own in routes]


def _read(pieces: list[Piece]) -> dict[Piece, bytes]:
    runs: list[list[Piece]] = []
    ends: dict[tuple[Read, int], list[Piece]] = {}
    for piece in pieces:
        read, offset, size = piece
        if (run := ends.pop((read, offset), None)) is None:
            runs.append(run := [])
        run.append(piece)
        ends[read, offset + size] = run
    payloads = {}
    for run in runs:
        (read, start, _), (_, last, size) = run[0], run[-1]
        data = read(start, last + size - start)
        for piece in run:
            payloads[piece] = data[piece[1] - start : piece[1] - start + piece[2]]
    return payloads
