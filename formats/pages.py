"""LoCo's state is cut into pages. Each is a safetensors file that carries its own checksum."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from pulse_cli.formats import safetensors
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.kernels.words import Bytes, DecodeError, as_bytes

PAGE = 1 << 21
"""The most weights in a page."""


class PagePart(NamedTuple):
    """The weights of a tensor from flat index `start` on, and where they lie in their page."""

    name: str
    shape: tuple[int, ...]
    start: int
    place: slice

    @property
    def weights(self) -> int:
        return int(self.place.stop - self.place.start)

    @property
    def spec(self) -> Spec:
        whole = tensor(self.name, "F32", self.shape)
        if whole.elements == self.weights:
            return whole
        return tensor(f"{self.name}[{self.start}:{self.start + self.weights}]", "F32", (self.weights,))


def paginate(tensors: Iterable[Spec]) -> list[list[PagePart]]:
    """Only a tensor that is larger than a page is cut, and then at multiples of a page."""
    pages: list[list[PagePart]] = []
    used = PAGE
    for spec in tensors:
        for start in range(0, spec.elements, PAGE):
            count = min(PAGE, spec.elements - start)
            if used + count > PAGE:
                pages.append([])
                used = 0
            pages[-1].append(PagePart(spec.name, spec.shape, start, slice(used, used + count)))
            used += count
    return pages


def page_digest(data: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(data.data)


def state_digest(page_digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(page_digests))


def page_header(specs: Sequence[Spec], digest: bytes) -> bytes:
    return safetensors.standard_header(specs, b'{"xxh3_128":"%b"}' % digest.hex().encode())


def page_body(file: bytes) -> Bytes:
    return as_bytes(file)[safetensors.header_size(file) :]


def check_page(file: bytes, specs: Sequence[Spec]) -> bytes:
    """Gives the digest of its body. Raises DecodeError."""
    body = page_body(file)
    digest = page_digest(body)
    if len(body) != sum(spec.size for spec in specs) or not file.startswith(page_header(specs, digest)):
        raise DecodeError("its checksum does not match")
    return digest
