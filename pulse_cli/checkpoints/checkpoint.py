"""The one model of a checkpoint, be it on disk, in memory, cast, or a patch over another."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import NamedTuple

from pulse_cli.checkpoints.contents import Content, InputFile, Memory, file_behind, read_all
from pulse_cli.formats import safetensors
from pulse_cli.formats.digests import Fingerprint, fingerprint
from pulse_cli.formats.layout import Spec, opaque
from pulse_cli.kernels.words import as_bytes


class Segment(NamedTuple):
    spec: Spec
    content: Content
    tag: int | None = None  # what the content must hash to, where that is known


def literal(data: bytes) -> Segment:
    return Segment(opaque(len(data)), Memory(as_bytes(data)))


@dataclass(frozen=True)
class Checkpoint:
    """Files by relative path, in the order of those paths."""

    label: str
    files: dict[str, list[Segment]] = field(default_factory=dict)
    inputs: Sequence[InputFile] = ()
    expected: Fingerprint | None = None
    last_check: Callable[[], None] | None = None  # no scan passes before it has
    view: str | None = None  # the name by which a patch records that the weights were quantised
    is_tensors_only: bool = False  # a model in memory; patches over it leave out all side files

    @property
    def size(self) -> int:
        return sum([segment.spec.size for segments in self.files.values() for segment in segments])

    @property
    def is_local(self) -> bool:
        return all(file.encoded_path for file in self.inputs)

    def shown(self, path: str) -> str:
        """One of its files or folders, as a message names it."""
        is_single_file = self.label.rpartition("/")[2] == path and len(self.files) == 1
        return self.label if not path or is_single_file else f"{self.label.rstrip('/')}/{path}".removeprefix("./")

    def segments(self) -> Iterator[tuple[str, Segment]]:
        return chain.from_iterable(zip(repeat(path), segments) for path, segments in self.files.items())

    def tensors(self) -> dict[str, Segment]:
        return {segment.spec.name: segment for _, segment in self.segments() if segment.spec.is_tensor}

    def files_that_feed(self, target: "Checkpoint") -> set[str]:
        """Those of this checkpoint's files that the target is read or decoded from."""
        used = {file_behind(segment.content) for _, segment in target.segments()} - {None}
        return {path for path, segment in self.segments() if file_behind(segment.content) in used}

    def mapped(self, change: Callable[[Segment], Segment]) -> "Checkpoint":
        files = {path: [change(segment) for segment in segments] for path, segments in self.files.items()}
        return replace(self, files=files, expected=None)

    def without(self, paths: Collection[str]) -> "Checkpoint":
        files = {path: segments for path, segments in self.files.items() if path not in paths}
        return replace(self, files=files, expected=None)

    def fingerprint(self, digests: Sequence[bytes]) -> Fingerprint:
        layouts = [(path, [segment.spec for segment in segments]) for path, segments in self.files.items()]
        return fingerprint(layouts, digests)

    def is_as_expected(self, found: Fingerprint) -> bool:
        if self.expected and self.is_tensors_only:
            return found.weights == self.expected.weights
        return self.expected in (None, found)

    def check_unchanged(self) -> None:
        for file in self.inputs:
            file.check_unchanged()
        if self.last_check:
            self.last_check()


def is_safetensors(segments: Sequence[Segment]) -> bool:
    if len(segments) < 2 or segments[0].spec.is_tensor or not all(s.spec.dtype for s in segments[1:]):
        return False
    return safetensors.header_size(read_all(segments[0].content)) == segments[0].spec.size


def safetensors_file(tensors: Sequence[Segment], metadata: bytes = b"") -> list[Segment]:
    """The file that the safetensors library would write."""
    by_name = {segment.spec.name: segment for segment in tensors}
    specs = safetensors.in_standard_order(segment.spec for segment in tensors)
    return [literal(safetensors.standard_header(specs, metadata)), *(by_name[spec.name] for spec in specs)]
