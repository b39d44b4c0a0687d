"""What headers and indexes say, remembered while their files are in use. A base's and a target's are often equal."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import xxhash

from pulse_cli.checkpoints.contents import InputFile

T = TypeVar("T")


class _Parse(Generic[T]):
    def __init__(self, result: T) -> None:
        self.result = result


class Parses(Generic[T]):
    """Parses equal bytes once. The results are shared, so nobody may change them."""

    def __init__(self, parse: Callable[[bytes], T]) -> None:
        self._parse = parse
        self._by_file = weakref.WeakKeyDictionary[InputFile, _Parse[T]]()  # this keeps them alive
        self._by_digest = weakref.WeakValueDictionary[bytes, _Parse[T]]()

    def of(self, file: InputFile, data: bytes) -> T:
        """`data` was read from `file`."""
        digest = xxhash.xxh3_128_digest(data)
        parse = self._by_digest.get(digest) or _Parse(self._parse(data))
        self._by_file[file] = self._by_digest[digest] = parse
        return parse.result
