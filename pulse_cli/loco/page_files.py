"""The pages of a snapshot, a buffer or a cached state, in a store."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.formats.pages import PAGE, PagePart, check_page, page_body, page_digest, page_header
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.kernels.words import Bytes, DecodeError
from pulse_cli.stores.objects import DRAFT_SUFFIX, PART_SUFFIX, discard
from pulse_cli.stores.store import Store

_LARGEST_FILE = 8 * PAGE + (100 << 20)
_KINDS = r"(?:(?:shard|template)\.pulse" + PART_SUFFIX + r"|hashes\.bin|[a-z]+-\d{5,7}\.safetensors)"
_OWN_NAME = re.compile(r"(\d{10})-([0-9a-f]{16})-" + _KINDS + DRAFT_SUFFIX)


class Page(NamedTuple):
    values: Floats
    digest: bytes

    @classmethod
    def of(cls, values: Floats) -> "Page":
        return cls(values, page_digest(values.view(np.uint8)))


def owner_of(name: str) -> tuple[int, str] | None:
    """The number and the id in the name or key of a page or a shard. None for a name that pulse does not give."""
    match = _OWN_NAME.fullmatch(name.rpartition("/")[2])
    return (int(match[1]), match[2]) if match else None


class PageFiles:
    """Files named FOLDER/NUMBER-ID-KIND-PAGE.safetensors. Reading raises DamagedError."""

    def __init__(self, store: Store, folder: str, number: int, id: str, pages: Sequence[Sequence[PagePart]]) -> None:
        self._store, self._prefix, self._pages = store, f"{folder}/{number:010}-{id}", pages
        self._written: list[str] = []

    def put(self, kind: str, number: int, page: Page) -> None:
        self._put(self._key(kind, number), self._specs(number), page.values.view(np.uint8), page.digest)

    def get(self, kind: str, number: int) -> Page:
        """The values must not be changed."""
        body, digest = self._get(self._key(kind, number), lambda _: self._specs(number))
        return Page(body.view(np.float32), digest)

    def put_sent(self, number: int, sent: Delta) -> None:
        body = np.concatenate([sent.indices.view(np.uint8), sent.values.view(np.uint8)])
        self._put(self._key("sent", number), _sent_specs(len(body)), body, page_digest(body))

    def get_sent(self, number: int) -> Delta:
        positions, values = np.split(self._get(self._key("sent", number), _sent_specs)[0], 2)
        return Delta(positions.view(np.uint32), values.view(np.float32))

    def discard(self) -> None:
        """Delete what was put."""
        discard(self._store, self._written)

    def _key(self, kind: str, page: int) -> str:
        return f"{self._prefix}-{kind}-{page:05}.safetensors"

    def _specs(self, number: int) -> list[Spec]:
        return [piece.spec for piece in self._pages[number]]

    def _put(self, key: str, specs: Sequence[Spec], body: Bytes, digest: bytes) -> None:
        self._written.append(key)
        self._store.put(key, page_header(specs, digest) + body.data)

    def _get(self, key: str, specs_for: Callable[[int], Sequence[Spec]]) -> tuple[Bytes, bytes]:
        if (file := self._store.get(key, _LARGEST_FILE)) is None:
            raise DamagedError(f"{self._store.label(key)} is missing")
        try:
            return page_body(file), check_page(file, specs_for(len(page_body(file))))
        except DecodeError as error:
            raise DamagedError(f"{self._store.label(key)} is damaged", detail=str(error)) from None


def _sent_specs(size: int) -> list[Spec]:
    return [tensor("positions", "U32", (size // 8,)), tensor("values", "F32", (size // 8,))]
