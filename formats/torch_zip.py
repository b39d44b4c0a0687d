"""Files of `torch.save`: a zip of one pickle and of raw storages. `.distcp` files are runs of them."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from pulse_cli.formats import limits, pickles
from pulse_cli.formats.fields import MALFORMED, natural, typed
from pulse_cli.formats.layout import DTYPE_BITS, Read, Spec, checked_spec, with_gaps
from pulse_cli.formats.pickles import Node

MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = 30
_DEEPEST = 32
_LONGEST_NAME = 2048
_DIRECTORY_ENTRY = b"PK\x01\x02"
_DTYPES = {
    **{"BFloat16Storage": "BF16", "HalfStorage": "F16", "FloatStorage": "F32", "DoubleStorage": "F64"},
    **{"LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8"},
    **{"BoolStorage": "BOOL", "ComplexFloatStorage": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}


class Item(NamedTuple):
    """One `torch.save` inside a `.distcp` file."""

    name: str
    offset: int
    size: int


def read_layout(read: Read, size: int, reads_dtensors: bool = True) -> list[Spec]:
    """Raises ValueError if the zip is broken. What is not understood inside it stays opaque."""
    return with_gaps(_storages(read, Item("", 0, size), reads_dtensors), size)


def read_distcp_layout(read: Read, size: int, items: list[Item]) -> list[Spec]:
    if any(item.offset + item.size > size for item in items):
        raise ValueError("it is truncated: .metadata names data past its end")
    if sum(item.size for item in items) > size:
        raise ValueError("the items that .metadata names overlap")
    zips = [item for item in items if item.size > len(MAGIC) and read(item.offset, len(MAGIC)) == MAGIC]
    return with_gaps((storage for item in zips for storage in _storages(read, item)), size)


def distcp_items(metadata: bytes) -> dict[str, list[Item]]:
    """The items of each file, from a distributed checkpoint's `.metadata`; none if it is unclear."""
    files: dict[str, list[Item]] = {}
    try:
        for index, place in pickles.outline(metadata).get("storage_data").items:
            item = Item(typed(index.get("fqn"), str), natural(place.get("offset")), natural(place.get("length")))
            files.setdefault(typed(place.get("relative_path"), str), []).append(item)
    except MALFORMED:
        return {}
    return files


class Archive:
    """One `torch.save`. Raises ValueError if the zip is broken."""

    def __init__(self, read: Read, item: Item) -> None:
        self._read, self._item = read, item
        try:
            with zipfile.ZipFile(_Window(read, item)) as archive:
                members = [member for member in archive.infolist() if member.compress_type == zipfile.ZIP_STORED]
        except (zipfile.BadZipFile, NotImplementedError, *MALFORMED) as error:
            raise ValueError(f"it is a truncated or broken zip ({error})") from None
        self._members = {member.filename.partition("/")[2]: member for member in members}

    def record(self, name: str) -> bytes | None:
        """None if it is absent, compressed or past the limit."""
        if name not in self._members or self._members[name].file_size > limits.PICKLE_BYTES:
            return None
        return self._read(*self._place_of(self._members[name]))

    def has_storage(self, key: str) -> bool:
        return f"data/{key}" in self._members

    def storage(self, key: str) -> tuple[int, int]:
        """Its offset in the file, and its size."""
        if not self.has_storage(key):
            raise ValueError("its data is missing or compressed")
        return self._place_of(self._members[f"data/{key}"])

    def _place_of(self, member: zipfile.ZipInfo) -> tuple[int, int]:
        item = self._item
        if not 0 <= member.header_offset <= item.size - _LOCAL_HEADER:
            raise ValueError("a member of its zip lies outside the file")
        header = self._read(item.offset + member.header_offset, _LOCAL_HEADER)
        names = int.from_bytes(header[26:28], "little") + int.from_bytes(header[28:30], "little")
        if member.header_offset + _LOCAL_HEADER + names + member.file_size > item.size:
            raise ValueError("a member of its zip is cut off")
        return item.offset + member.header_offset + _LOCAL_HEADER + names, member.file_size


def _storages(read: Read, item: Item, reads_dtensors: bool = False) -> Iterator[tuple[int, Spec]]:
    archive = Archive(read, item)
    if (pickle := archive.record("data.pkl")) is None:
        return
    for key, (name, dtype, shape) in _described(pickle, item.name, reads_dtensors).items():
        if archive.has_storage(key):
            offset, size = archive.storage(key)
            yield offset, _storage_spec(name, dtype, shape, size)


def _storage_spec(name: str, dtype: str, shape: Any, size: int) -> Spec:
    """The tensor if it fills its storage; else the storage as a flat run."""
    for kind, dimensions in ((dtype, shape), (dtype, [8 * size // DTYPE_BITS[dtype]])):
        try:
            return checked_spec(name, kind, dimensions, size)
        except ValueError:
            continue
    return Spec(name, "U8", (size,), size)


def _described(pickle: bytes, prefix: str, reads_dtensors: bool) -> dict[str, tuple[str, str, Any]]:
    """Name, dtype and shape of the first tensor of each storage, by the storage's key."""
    found: dict[str, tuple[str, str, Any]] = {}
    visited: set[int] = set()
    expanded: set[int] = set()  # many nodes can share one long list of arguments
    wrappers: list[Node] = []  # kept alive, so that their ids stay theirs

    def visit(value: Any, path: list[str], depth: int) -> None:
        if not isinstance(value, Node | list) or id(value) in visited or depth > _DEEPEST:
            return
        visited.add(id(value))
        if isinstance(value, list):
            for place, element in enumerate(value):
                visit(element, [*path, str(place)], depth + 1)
        elif reads_dtensors and (local := _local_tensor(value)):
            visit(local, path, depth + 1)
        elif value.name == "_rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
            wrappers.append(Node(value.args[0].name, value.args[2]))
            visit(wrappers[-1], path, depth + 1)
        elif value.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            _, kind, key = value.args[0].args[:3]
            dtype = _DTYPES.get(value.args[6].name if value.name.endswith("3") else kind.name, "U8")
            if len(name := ".".join(path)) > _LONGEST_NAME:
                raise ValueError("a tensor's name is past the limit")
            found.setdefault(typed(key, str), (name, dtype, value.args[2]))
        else:
            for key, element in value.items:
                visit(element, [*path, str(key)[:1024] if type(key) in (str, int) else "?"], depth + 1)
            arguments = [] if id(value.args) in expanded else value.args
            expanded.add(id(value.args))
            for element in [*arguments, value.state]:
                visit(element, path, depth + 1)

    try:
        visit(pickles.outline(pickle), [prefix] if prefix else [], 0)
    except MALFORMED:
        return {}
    return found


def _local_tensor(node: Node) -> Node | None:
    """Of a DTensor, this rank's slice."""
    if node.name != "_rebuild_from_type_v2" or getattr(node.args[1], "name", None) != "DTensor":
        return None
    local = Node("", state=node.args[3]).get("_local_tensor")
    return local if isinstance(local, Node) else None


class _Window(io.RawIOBase):
    """A range of bytes as the file that `zipfile` wants."""

    def __init__(self, read: Read, item: Item) -> None:
        self._read, self._item, self._at = read, item, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._item.size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._item.size - self._at, 0)
        size = left if size < 0 else min(size, left)
        if size > limits.MANIFEST_BYTES:
            raise ValueError("its directory is past the limit")
        self._at += size
        data = self._read(self._item.offset + self._at - size, size) if size else b""
        if data.count(_DIRECTORY_ENTRY) > limits.TENSORS:
            raise ValueError("the number of its members is past the limit")
        return data
