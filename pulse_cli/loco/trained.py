"""A trainer's weights, matched to the tensors of a run."""

from typing import NamedTuple

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.checkpoints.saves import SaveReader
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.formats.loco import TRAINER_DTYPES, Start
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.wording import option
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.loco_reference import Floats, Gate, Gated, Halves
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Positions
from pulse_cli.loco.model import Model, read_page, trained_tensors
from pulse_cli.loco.shelf import Page
from pulse_cli.workers import Workers, all_of

_RUN = 1 << 18
_page, _sent, _visible, _after = Scratch(), Scratch(), Scratch(), Scratch()


def open_trained(path: StrPath, include: Globs, exclude: Globs) -> Checkpoint:
    return SaveReader(None, (), as_globs(include), as_globs(exclude), training_state=False).open(path)[0]


class Sent(NamedTuple):
    visible: Halves  # bf16(theta), valid until this thread's next page
    positions: Positions
    values: Floats


def gate_page(settings: Gate, theta: Floats, trained: Floats, buffer: Floats) -> Sent | None:
    """None if an update is not finite. It goes in runs whose dense results stay in the cache."""
    visible, positions, values = _visible.take(theta.nbytes // 2).view(np.uint16), [], []
    for start in range(0, len(theta), _RUN):
        run = slice(start, start + _RUN)
        before = visible[run]
        out = Gated(_sent.take(2 * before.nbytes).view(np.float32), before, _after.take(before.nbytes).view(np.uint16))
        if not kernel().gate(settings, theta[run], trained[run], buffer[run], out):
            return None
        found = kernel().differences(before.view(np.uint8), out.after.view(np.uint8), 2)
        positions.append(found + np.uint32(start))
        values.append(out.sent.take(found))
    return Sent(visible, np.concatenate(positions), np.concatenate(values))


class Trained:
    def __init__(self, model: Model, tensors: dict[str, Segment], checkpoint: Checkpoint) -> None:
        self.model, self.tensors, self.checkpoint = model, tensors, checkpoint
        sharing: dict[int, list[str]] = {}
        for name, segment in tensors.items():
            sharing.setdefault(id(segment), []).append(name)
        self._tied = [names for names in sharing.values() if len(names) > 1]  # saved once, and used for all
        self._global_digests: dict[str, dict[int, bytes]] = {name: {} for names in self._tied for name in names}

    def page(self, number: int) -> Floats:
        """Valid until this thread's next call."""
        return read_page(self.tensors, self.model.pages[number], _page)

    def gate(self, number: int, settings: Gate, theta: Floats, buffer: Floats) -> tuple[Sent, bytes]:
        """What is sent of a page, and the digest of the trainer's page. The rest goes into `buffer`."""
        page = Page.of(self.page(number))
        if (sent := self._gate(number, settings, theta, page.values, buffer)) is None:
            raise self.not_finite(number)
        for piece in self.model.pages[number]:
            if piece.name in self._global_digests:
                self._global_digests[piece.name][piece.start] = Page.of(theta[piece.place]).digest
        return sent, page.digest

    def check_after_gating(self) -> None:
        """Tensors that were equal at the start and are so no longer cannot stand in for each other."""
        self.checkpoint.check_unchanged()
        for first, *others in self._tied:
            if any(self._global_digests[name] != self._global_digests[first] for name in others):
                detail = f"it has only one of {first} and {', '.join(others)}, which are not tied"
                raise WrongBaseError(f"{self.checkpoint.label} is not the run's model", detail=detail)

    def _gate(self, number: int, settings: Gate, theta: Floats, trained: Floats, buffer: Floats) -> Sent | None:
        return gate_page(settings, theta, trained, buffer)

    def checked_digest(self, workers: Workers) -> str:
        def check(number: int) -> bytes:
            if not np.isfinite(values := self.page(number)).all():
                raise self.not_finite(number)
            return Page.of(values).digest

        return state_digest(all_of(check, range(len(self.model.pages)), workers.threads))

    def not_finite(self, number: int) -> InputError:
        values, pieces = self.page(number), self.model.pages[number]
        worst = max(pieces, key=lambda piece: np.nan_to_num(abs(values[piece.place]), nan=np.inf).max())
        return InputError(f"{self.checkpoint.label} has NaN or infinity, or overflows, in {worst.name}")


def matched(checkpoint: Checkpoint, model: Model, start: Start) -> dict[str, Segment]:
    """The checkpoint's tensor for each of the run's. Tied weights may be saved once or twice."""
    saved = trained_tensors(checkpoint)
    tensors = {name: saved[name] for name in model.specs if name in saved}
    for names in start.twins:
        if twin := next((tensors[name] for name in names if name in tensors), None):
            tensors = dict.fromkeys(names, twin) | tensors

    problems = [f"{name} is missing" for name in model.specs if name not in tensors]
    problems += [
        f"{name} is {list(segment.spec.shape)}, not {list(model.specs[name].shape)}"
        for name, segment in tensors.items()
        if segment.spec.shape != model.specs[name].shape
    ]
    if not problems:
        strangers = (name for name in saved if name not in tensors and not _is_copy(saved[name], tensors))
        problems = [f"{name} is not in the run" for name in strangers]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise WrongBaseError(f"{checkpoint.label} is not the run's model", detail="; ".join(problems[:3]) + more)

    for name, (spec, *_) in tensors.items():
        if spec.dtype not in ("F32", TRAINER_DTYPES[start.trainer_dtype]):
            raise InputError(
                f"{checkpoint.label} is too coarse for a run of {start.trainer_dtype} trainers",
                detail=f"{name} is {spec.dtype}",
                hint=f"save the FP32 master weights; BF16 trainers need a run with {option('trainer_dtype', 'bf16')}",
            )
    return tensors


def _is_copy(segment: Segment, tensors: dict[str, Segment]) -> bool:
    alike = [other for other in tensors.values() if other.spec[1:] == segment.spec[1:]]
    own, *others = scan(Checkpoint("", {"": [segment, *alike]}), Workers(), "hash")
    return own in others
