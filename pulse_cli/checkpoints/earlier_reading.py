"""Files as release 0.1.0 read them, which is what its patches and digests describe.

It left a file of DTensors as opaque bytes, and counted leftovers as files of the checkpoint.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import FileRange
from pulse_cli.checkpoints.file_types import LayoutReader
from pulse_cli.checkpoints.leftovers import is_leftover
from pulse_cli.checkpoints.reading import open_files, segments_of
from pulse_cli.formats.layout import Spec


def as_published(checkpoint: Checkpoint, elements: int) -> Checkpoint:
    """A version's count of words shows how its publisher read it. A receipt of that release has 0."""
    others = [path for path in checkpoint.files if not path.endswith(".safetensors")]
    if not any(segment.spec.is_tensor for path in others for segment in checkpoint.files[path]):
        return checkpoint
    if elements == sum(segment.spec.words for _, segment in checkpoint.segments() if segment.spec.is_tensor):
        return checkpoint
    return _with_opaque_dtensors(checkpoint, others)


def _with_opaque_dtensors(checkpoint: Checkpoint, paths: Collection[str]) -> Checkpoint:
    reader = LayoutReader(reads_dtensors=False)

    def reread(segments: list[Segment]) -> list[Segment]:
        first = segments[0].content if segments else None
        return segments_of(first.file, reader) if isinstance(first, FileRange) else segments

    return replace(checkpoint, files=checkpoint.files | {path: reread(checkpoint.files[path]) for path in paths})


def with_sources(base: Checkpoint, sources: Iterable[tuple[str, Spec]]) -> Checkpoint:
    """The base, read the earlier way wherever only that gives a segment that a patch is coded against."""
    absent = set(sources) - {(path, segment.spec) for path, segment in base.segments()}
    root, lacking = Path(base.label), {path for path, _ in absent} - base.files.keys()
    if leftovers := [path for path in sorted(lacking) if is_leftover(path) and (root / path).is_file()]:
        more = open_files(root, leftovers)
        base = replace(base, files=more.files | base.files, inputs=[*base.inputs, *more.inputs])
    paths = {path for path, spec in absent if not spec.is_tensor} & base.files.keys()
    earlier = _with_opaque_dtensors(base, paths).files
    fitting = {path: earlier[path] for path in paths if any((path, s.spec) in absent for s in earlier[path])}
    return replace(base, files=base.files | fitting)
