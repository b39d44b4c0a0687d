"""GGUF, versions 2 and 3: typed metadata, a table of tensors, and their aligned data."""

from pulse_cli.formats import limits
from pulse_cli.formats.layout import Read, Spec, tensor, with_gaps

MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_DTYPES = {0: "F32", 1: "F16", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 30: "BF16"}
_CHUNK = 1 << 20


class _Header:
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size = read, size
        self._data = bytearray()
        self.at = 0

    def take(self, size: int) -> bytearray:
        self.at += size
        if self.at > len(self._data):
            if self.at > min(self._size, limits.HEADER_BYTES):
                raise ValueError("it is truncated inside its header, or the header is past the limit")
            self._data += self._read(len(self._data), min(self.at + _CHUNK, self._size) - len(self._data))
        return self._data[self.at - size : self.at]

    def number(self, size: int, most: int = 1 << 63) -> int:
        value = int.from_bytes(self.take(size), "little")
        if value > most:
            raise ValueError("a count in its header is past the limit")
        return value

    def string(self) -> bytearray:
        return self.take(self.number(8))

    def value(self, kind: int, depth: int = 0) -> bytearray:
        """A scalar's bytes. Strings and arrays are skipped."""
        if kind in _VALUE_SIZES:
            return self.take(_VALUE_SIZES[kind])
        if kind == _STRING:
            self.string()
        elif kind == _ARRAY and depth < 4:
            element, count = self.number(4), self.number(8, limits.HEADER_BYTES // 8)
            if element in _VALUE_SIZES:
                self.take(count * _VALUE_SIZES[element])
            else:
                for _ in range(count):
                    self.value(element, depth + 1)
        else:
            raise ValueError("its header has a value of an unknown type")
        return bytearray()


def is_readable(start: bytes) -> bool:
    return start[:4] == MAGIC and start[4:8] in (b"\2\0\0\0", b"\3\0\0\0")


def read_layout(read: Read, size: int) -> list[Spec]:
    """A quantised tensor counts as bytes, up to where the next one starts. Raises ValueError."""
    header = _Header(read, size)
    header.take(8)
    tensors, values, alignment = header.number(8, limits.TENSORS), header.number(8, limits.TENSORS), 32
    for _ in range(values):
        key, value = header.string(), header.value(header.number(4))
        if key == b"general.alignment":
            alignment = int.from_bytes(value, "little") or alignment

    table = []
    for _ in range(tensors):
        name = header.string().decode(errors="replace")
        shape = tuple(header.number(8) for _ in range(header.number(4, limits.DIMENSIONS)))[::-1]
        kind, offset = header.number(4), header.number(8)
        table.append((offset, name, shape, kind))
    start = header.at + -header.at % alignment
    table.sort()

    placed = []
    for (offset, name, shape, kind), end in zip(table, [row[0] for row in table[1:]] + [size - start], strict=False):
        spec = tensor(name, _DTYPES[kind], shape) if kind in _DTYPES else tensor(name, "U8", (end - offset,))
        if spec.size < 0 or start + offset + spec.size > size:
            raise ValueError(f"it is truncated: tensor {name} lies past its end")
        placed.append((start + offset, spec))
    return with_gaps(placed, size)
