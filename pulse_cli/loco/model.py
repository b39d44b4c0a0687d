"""Which tensors of a checkpoint are trained, and how they map to the pages of a run."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from pulse_cli.checkpoints.casting import retyped
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.checkpoints.sensitive import BIASES
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.pages import paginate
from pulse_cli.formats.wording import option

TRAINED_DTYPES = ("F32", "BF16", "F16")
_STATISTICS = {"running_mean", "running_var", "moving_mean", "moving_variance", "tokens_per_expert", *BIASES.split()}


def _name(path: str, segment: Segment) -> str:
    """Subfolders may hold models of their own, whose tensors share names."""
    folder, name = posixpath.dirname(path), unwrapped(segment.spec.name)
    return f"{folder}/{name}" if folder else name


def _is_trained(segment: Segment) -> bool:
    return segment.spec.dtype in TRAINED_DTYPES and segment.spec.size > 0


def trained_tensors(checkpoint: Checkpoint) -> dict[str, Segment]:
    """The float tensors of the safetensors files, by file and then by name."""
    tensors: dict[str, Segment] = {}
    for path, segments in checkpoint.files.items():
        if not is_safetensors(segments):
            continue
        for segment in sorted(filter(_is_trained, segments), key=lambda segment: segment.spec.name):
            if (name := _name(path, segment)) in tensors:
                raise InputError(f"{checkpoint.label} holds {name} twice", hint=f"try {option('exclude', path)}")
            tensors[name] = segment
    if not tensors:
        raise InputError(f"{checkpoint.label} has no FP32, BF16 or FP16 tensors in safetensors files")
    return tensors


def with_trained(checkpoint: Checkpoint, change: Callable[[str, Segment], Segment]) -> Checkpoint:
    """The checkpoint with others in place of its trained tensors."""
    return retyped(
        checkpoint, lambda path, tensor: change(_name(path, tensor), tensor) if _is_trained(tensor) else tensor
    )


def untrained_floats(checkpoint: Checkpoint) -> Iterator[tuple[str, Segment]]:
    for path, segments in checkpoint.files.items():
        may_train = is_safetensors(segments)
        for segment in segments:
            is_float = segment.spec.dtype.startswith(("F", "BF", "C")) and segment.spec.size > 0
            if is_float and not (may_train and _is_trained(segment)):
                yield path, segment


def statistics_in(template: Checkpoint, also: Globs) -> tuple[str, ...]:
    """The trained tensors that no gradient moves, by their names."""
    names = trained_tensors(template)
    if idle := [glob for glob in as_globs(also) if not any(fnmatchcase(name, glob) for name in names)]:
        raise InputError(f"{option('average', idle[0])} matches no trained tensor")
    return tuple(
        name
        for name in names
        if name.rpartition(".")[2] in _STATISTICS or any(fnmatchcase(name, glob) for glob in as_globs(also))
    )


class Model:
    """The trained tensors of a run. Those that are `averaged` come last, on pages of their own."""

    def __init__(self, template: Checkpoint, averaged: Iterable[str] = ()) -> None:
        self.template, self.averaged = template, tuple(averaged)
        self._averaged = frozenset(self.averaged)
        self.specs = {name: segment.spec._replace(name=name) for name, segment in trained_tensors(template).items()}
        statistics = [spec for spec in self.specs.values() if spec.name in self._averaged]
        self.pages = paginate(spec for spec in self.specs.values() if spec.name not in self._averaged)
        self.pages += paginate(statistics)
        self.sizes = [page[-1].place.stop for page in self.pages]
        self.averaged_weights = sum(spec.elements for spec in statistics)

    def is_averaged(self, number: int) -> bool:
        return self.pages[number][0].name in self._averaged
