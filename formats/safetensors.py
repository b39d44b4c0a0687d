"""The safetensors header: an 8-byte length, and JSON that says where each tensor lies.

The safetensors library gives tensors, and a lossless patch needs their offsets.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from json.encoder import encode_basestring as quoted
from typing import Any

from pulse_cli.formats import limits
from pulse_cli.formats.fields import MALFORMED, check_naturals, natural, parse_json, typed
from pulse_cli.formats.layout import DTYPE_BITS, Read, Spec, checked_specs, opaque

_PREFIX = 8
_METADATA = "__metadata__"
_METADATA_START = b'{"__metadata__":'
_SHARDING_INFO = "DCP_SHARDING_INFO"
_DTYPE_ORDER = {dtype: place for place, dtype in enumerate(DTYPE_BITS)}


def header_size(start: bytes) -> int:
    """The size of the header, length included, from a file's first 8 bytes."""
    return _PREFIX + int.from_bytes(start[:_PREFIX], "little")


def tensors_in(text: bytes) -> list[Spec]:
    """Those that a header's JSON lists, in the order of their data. Raises ValueError."""
    try:
        starts, specs = _entries(text)
    except MALFORMED as error:
        raise ValueError(f"its header is malformed ({error})") from None
    sizes = [spec.size for spec in specs]
    if starts == [0, *accumulate(sizes[:-1])]:  # as usual
        return specs
    places = list(zip(starts, sizes, strict=True))
    tensors, end = [], 0
    for number in sorted(range(len(specs)), key=places.__getitem__):
        start, size = places[number]
        if start != end:
            raise ValueError(f"there is a gap or an overlap before tensor {specs[number].name}")
        tensors.append(specs[number])
        end += size
    return tensors


def read_layout(read: Read, size: int, parse: Callable[[bytes], list[Spec]] = tensors_in) -> list[Spec]:
    """The header, then the tensors in the order of their data. Raises ValueError."""
    if size < _PREFIX:
        raise ValueError(f"it is truncated: it has only {size} bytes")
    start = header_size(read(0, _PREFIX))
    if start - _PREFIX > limits.HEADER_BYTES:
        raise ValueError(f"its header claims more than the limit of {limits.HEADER_BYTES:,} bytes")
    if start > size:
        raise ValueError("it is truncated inside its header")

    tensors = parse(read(_PREFIX, start - _PREFIX))
    end = sum([spec.size for spec in tensors])
    if start + end > size:
        raise ValueError(f"it is truncated: it has {size:,} of {start + end:,} bytes")
    if start + end < size:
        raise ValueError(f"{size - start - end:,} stray bytes follow its last tensor")
    return [opaque(start), *tensors]


def _parsed(text: bytes) -> dict[str, Any]:
    tensors = text.count(b'"data_offsets"')
    limits.require(tensors, limits.TENSORS, "the number of tensors")
    return typed(parse_json(text, limits.json_values_for(tensors)), dict)


def _entries(text: bytes) -> tuple[list[int], list[Spec]]:
    """Where each tensor starts, and what it is."""
    entries = _parsed(text)
    entries.pop(_METADATA, None)
    offsets = [entry["data_offsets"] for entry in entries.values()]
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    check_naturals(starts + ends)
    dtypes = [entry["dtype"] or None for entry in entries.values()]
    shapes = [entry["shape"] for entry in entries.values()]
    return starts, checked_specs(list(entries), dtypes, shapes, [end - start for start, end in offsets])


def in_standard_order(specs: Iterable[Spec]) -> list[Spec]:
    """Widest dtype first, which keeps every tensor aligned."""
    return sorted(specs, key=lambda spec: (-_DTYPE_ORDER.get(spec.dtype, 0), spec.name))


def standard_header(tensors: Sequence[Spec], metadata: bytes = b"") -> bytes:
    """The header that the safetensors library writes. `metadata` is JSON text, or empty."""
    kinds = [(spec.dtype, spec.shape) for spec in tensors]
    described = {kind: f'"dtype":{quoted(kind[0])},"shape":[{",".join(map(str, kind[1]))}]' for kind in set(kinds)}
    offsets = list(map(str, accumulate([spec.size for spec in tensors], initial=0)))
    entries = [
        f'{quoted(spec.name)}:{{{described[kind]},"data_offsets":[{start},{end}]}}'
        for spec, kind, start, end in zip(tensors, kinds, offsets, offsets[1:], strict=False)
    ]
    parts = [metadata and _METADATA_START[1:] + metadata, ",".join(entries).encode(errors="backslashreplace")]
    text = b"{%b}" % b",".join(filter(None, parts))
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_PREFIX, "little") + text


def metadata_of(header: bytes) -> bytes:
    """The JSON text of a header's metadata; empty if it has none. Raises ValueError."""
    if _METADATA.encode() not in header:
        return b""
    if header.startswith(_METADATA_START, _PREFIX):  # as usual; it spares parsing every tensor
        text = header[_PREFIX + len(_METADATA_START) :].decode().lstrip()
        return text[: json.JSONDecoder().raw_decode(text)[1]].encode()
    metadata = _parsed(header[_PREFIX:]).get(_METADATA)
    return b"" if metadata is None else json.dumps(metadata, separators=(",", ":")).encode()


def slice_offsets(header: bytes) -> dict[str, tuple[int, ...]]:
    """Where each tensor starts in a larger one, if torch's distributed checkpoints wrote the file and say so."""
    if _SHARDING_INFO.encode() not in header:
        return {}
    try:
        places = parse_json(parse_json(metadata_of(header))[_SHARDING_INFO].encode())
        return {name: tuple(map(natural, place["saved_offsets"])) for name, place in places.items()}
    except MALFORMED:
        return {}
