"""Compression that needs no base: byte planes, each through zstd.

A float's mantissa is noise and its exponent is not. Apart, the exponents shrink to a third.
"""

import struct
import threading

import zstandard

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes, DecodeError, as_bytes

_LENGTH = struct.Struct("<I")
_SMALL = 1 << 16
_planes = Scratch()


class _Zstd(threading.local):
    def __init__(self) -> None:
        # Short matches in exponents are chance, and cost more than the Huffman codes they replace:
        # these settings give 0.335 of the plane where level 1 gives 0.368, in a third of the time.
        only_long_matches = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=21, write_content_size=1
        )
        self.entropy = zstandard.ZstdCompressor(compression_params=only_long_matches)
        self.general = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()


def compress(data: Bytes, width: int) -> bytes:
    """The smaller of the planes apart and, where that has a chance, the bytes as they are."""
    planes = data
    if width > 1:
        planes = _planes.take(len(data))
        kernel().split_planes(data, width, planes)
    apart = [_squeezed(plane, _zstd.entropy) for plane in planes.reshape(width, -1)]
    if len(data) > _SMALL and not _repeats(data):
        return _framed(apart)
    return min(_framed(apart), _framed([_squeezed(data, _zstd.general)]), key=len)


def decompress(payload: bytes, width: int, out: Bytes) -> None:
    """Fill `out`. Raises DecodeError."""
    count = payload[0] if payload else 0
    if count not in (1, width):
        raise DecodeError("a dense block has the wrong number of planes")
    planes = out if count == 1 else _planes.take(len(out))
    rest = memoryview(payload)[1:]
    for plane in planes.reshape(count, -1):
        end = _LENGTH.size + int.from_bytes(rest[: _LENGTH.size], "little")
        if end > len(rest):
            raise DecodeError("a dense block is cut off")
        _expand(rest[_LENGTH.size : end], plane)
        rest = rest[end:]
    if rest:
        raise DecodeError("bytes are left over")
    if count > 1:
        kernel().join_planes(planes, width, out)


def _repeats(data: Bytes) -> bool:
    """Whether a sample has the matches that text, tables and repeated rows have and weights lack."""
    sample = data[len(data) // 2 - _SMALL // 2 :][:_SMALL].data
    return len(_zstd.general.compress(sample)) < 0.95 * len(_zstd.entropy.compress(sample))


def _squeezed(plane: Bytes, compressor: zstandard.ZstdCompressor) -> bytes | memoryview:
    frame = compressor.compress(plane.data)
    return frame if len(frame) < len(plane) else plane.data


def _framed(planes: list[bytes | memoryview]) -> bytes:
    parts = [part for plane in planes for part in (_LENGTH.pack(len(plane)), plane)]
    return b"".join([bytes([len(planes)]), *parts])


def _expand(stored: memoryview, plane: Bytes) -> None:
    if len(stored) == len(plane):
        plane[:] = as_bytes(stored)
        return
    try:
        if zstandard.frame_content_size(stored) != len(plane):
            raise DecodeError("a plane has the wrong size")
        plane[:] = as_bytes(_zstd.decompressor.decompress(stored, allow_extra_data=False))
    except zstandard.ZstdError as error:
        raise DecodeError(str(error)) from error
