"""A trainer's weights, matched to the tensors of a run."""

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Content, copy_block
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.places import PathOrUrl
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.formats.layout import BLOCK, Spec
from pulse_cli.formats.loco import TRAINER_DTYPES, Start
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.wording import option, some_of
from pulse_cli.inputs.reading import AsModel, SaveReader
from pulse_cli.kernels.loco_reference import Floats, widened
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.model import Model, trained_tensors, untrained_floats
from pulse_cli.loco.page_files import Page
from pulse_cli.pools import Threads, all_of
from pulse_cli.saves.gate import Gate


def open_trained(
    path: PathOrUrl, include: Globs, exclude: Globs, view: AsModel, gate: Gate | None = None
) -> Checkpoint:
    return SaveReader(None, (), as_globs(include), as_globs(exclude), gate or Gate(), view).open(path)[0]


class Trained:
    """Without the `start` of a run, the checkpoint is the one that `model` was made from."""

    def __init__(self, checkpoint: Checkpoint, model: Model, start: Start | None) -> None:
        self.checkpoint, self.model = checkpoint, model
        saved = trained_tensors(checkpoint)
        sources = _sources(checkpoint.label, saved, model, start) if start else {name: name for name in saved}
        if start:
            _check_the_rest_is_the_runs(checkpoint, saved, model)
        self.tensors = {name: saved[source] for name, source in sources.items()}
        sharing: dict[str, list[str]] = {}
        for name, source in sources.items():
            sharing.setdefault(source, []).append(name)
        self._tied = [names for names in sharing.values() if len(names) > 1]  # saved once, and used for all
        self._global_digests: dict[str, dict[int, bytes]] = {name: {} for names in self._tied for name in names}
        self._page, self._halves = Scratch(), Scratch()

    def page(self, number: int) -> Floats:
        """As FP32, and valid until this thread's next call."""
        page = self._page.take(4 * self.model.sizes[number]).view(np.float32)
        for piece in self.model.pages[number]:
            spec, content, _ = self.tensors[piece.name]
            if spec.dtype == "F32":
                _read(content, piece.start, page[piece.place])
            else:
                halves = self._halves.take(2 * piece.weights).view(np.float16)
                _read(content, piece.start, halves)
                page[piece.place] = halves if spec.dtype == "F16" else widened(halves.view(np.uint16))
        return page

    def page_beside(self, number: int, theta: Floats) -> Page:
        """It notes what `check_after_gating` needs of the global weights."""
        for piece in self.model.pages[number]:
            if piece.name in self._global_digests:
                self._global_digests[piece.name][piece.start] = Page.of(theta[piece.place]).digest
        return Page.of(self.page(number))

    def check_after_gating(self) -> None:
        """Tensors that were equal at the start and are so no longer cannot stand in for each other."""
        self.checkpoint.check_unchanged()
        for first, *others in self._tied:
            if any(self._global_digests[name] != self._global_digests[first] for name in others):
                detail = f"it has only one of {first} and {', '.join(others)}, which are not tied"
                raise WrongBaseError(f"{self.checkpoint.label} is not the run's model", detail=detail)

    def checked_digest(self, threads: Threads) -> str:
        def check(number: int) -> bytes:
            if not np.isfinite(values := self.page(number)).all():
                raise self.not_finite(number)
            return Page.of(values).digest

        return state_digest(all_of(check, range(len(self.model.pages)), threads.count))

    def not_finite(self, number: int) -> InputError:
        values, pieces = self.page(number), self.model.pages[number]
        worst = max(pieces, key=lambda piece: np.nan_to_num(abs(values[piece.place]), nan=np.inf).max())
        return InputError(f"{self.checkpoint.label} has NaN or infinity, or overflows, in {worst.name}")


def _read(content: Content, start: int, out: np.ndarray) -> None:
    first, data = start * out.itemsize // BLOCK, out.view(np.uint8)
    for number, offset in enumerate(range(0, len(data), BLOCK), first):
        copy_block(content, number, data[offset : offset + BLOCK])


def _sources(label: str, saved: dict[str, Segment], model: Model, start: Start) -> dict[str, str]:
    sources = check_fits(label, {name: segment.spec for name, segment in saved.items()}, model, start)
    tensors = {name: saved[source] for name, source in sources.items()}
    strangers = (name for name in saved if name not in tensors and not _is_copy(saved[name], tensors))
    _raise_any(label, [f"{name} is not in the run" for name in strangers])
    return sources


def _check_the_rest_is_the_runs(checkpoint: Checkpoint, saved: dict[str, Segment], model: Model) -> None:
    """Floats that a run cannot train, such as those of `torch.save`, must not hold what a trainer has learnt."""
    if not (others := list(untrained_floats(checkpoint))):
        return
    sizes = {segment.spec.size for _, segment in others}
    harmless = [*saved.values(), *(segment for _, segment in untrained_floats(model.template))]
    known = set(_digests([segment for segment in harmless if segment.spec.size in sizes]))
    digests = _digests([segment for _, segment in others])
    if lost := [other for other, digest in zip(others, digests, strict=True) if digest not in known]:
        raise WrongBaseError(
            f"{checkpoint.label} has new or changed tensors that the run does not train",
            detail=some_of([f"{segment.spec.name} in {path}" for path, segment in lost]),
            hint=f"start a run that has them in safetensors, or leave them out with {option('exclude', lost[0][0])}",
        )


def check_fits(label: str, saved: dict[str, Spec], model: Model, start: Start) -> dict[str, str]:
    """The name of the saved tensor for each of the run's. Tied weights may be saved once or twice."""
    sources = {name: name for name in model.specs if name in saved}
    for names in start.twins:
        if twin := next((name for name in names if name in sources), None):
            sources = dict.fromkeys(names, twin) | sources
    specs = {name: saved[source] for name, source in sources.items()}

    problems = [f"{name} is missing" for name in model.specs if name not in specs]
    problems += [
        f"{name} is {list(spec.shape)}, not {list(model.specs[name].shape)}"
        for name, spec in specs.items()
        if spec.shape != model.specs[name].shape
    ]
    _raise_any(label, problems)
    for name, spec in specs.items():
        if spec.dtype not in ("F32", TRAINER_DTYPES[start.trainer_dtype]):
            raise InputError(
                f"{label} is too coarse for a run of {start.trainer_dtype} trainers",
                detail=f"{name} is {spec.dtype}",
                hint=f"save the FP32 master weights; BF16 trainers need a run with {option('trainer_dtype', 'bf16')}",
            )
    return sources


def _raise_any(label: str, problems: list[str]) -> None:
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise WrongBaseError(f"{label} is not the run's model", detail="; ".join(problems[:3]) + more)


def _is_copy(segment: Segment, tensors: dict[str, Segment]) -> bool:
    alike = [other for other in tensors.values() if other.spec[1:] == segment.spec[1:]]
    own, *others = _digests([segment, *alike])
    return own in others


def _digests(segments: list[Segment]) -> list[bytes]:
    return list(scan(Checkpoint("", {"": segments}), Threads(), "hash"))
