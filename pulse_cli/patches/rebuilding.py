"""Runs patches over a base, and finds out whose fault it is when the result is wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pulse_cli.checkpoints.casting import rounded
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.earlier_reading import with_sources
from pulse_cli.checkpoints.fp8 import FP8, quantised
from pulse_cli.checkpoints.hashing import scan, tagged
from pulse_cli.formats.blocks import Mode
from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.manifest import FP8_VIEW
from pulse_cli.formats.patch import Patch
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.views import Catalog, patched
from pulse_cli.pools import Threads
from pulse_cli.staging import Stage


def rebuild(base: Checkpoint, chain: Chain, sink: Stage[Checkpoint], threads: Threads) -> int:
    """Stage the last target, and give the number of patches that it needed. Each is opened before that.

    At first the base is taken on trust, since a right result proves it right, and hashing it would cost a whole pass.
    """
    base = _as_the_patch_sees_it(base, chain.open(0))
    try:
        _check_overwritten_sources(base, chain.open(0), threads)
        sink.stage(chain.over(base))
        return sum(link.changes_anything for link in chain.links.values())
    except (DecodeError, WrongBaseError):
        base.check_unchanged()

    base = tagged(base, threads)
    done = _done_already(base, chain)
    target = chain.over(patched(base, chain.open(done - 1), reuse=True) if done else base, done)
    try:
        sink.stage(target)
    except DecodeError as error:
        base.check_unchanged()
        labels = ", ".join(link.label for link in chain.links.values())
        raise DamagedError(f"{labels}: the base is right, but the result is not", detail=str(error)) from None
    return len(chain) - done


def _done_already(base: Checkpoint, chain: Chain) -> int:
    """How many of the patches lead up to weights that the base has."""
    catalog = Catalog(base)
    return max((number + 1 for number in range(len(chain)) if catalog.has_target_of(chain.open(number))), default=0)


def _as_the_patch_sees_it(base: Checkpoint, patch: Patch) -> Checkpoint:
    """A patch between views also applies to the weights behind its base."""
    wanted = [entry.source for entries in patch.manifest.files.values() for entry in entries if entry.source]
    tensors = [segment.spec for segments in base.files.values() for segment in segments if segment.spec.dtype]
    if tensors == [source.spec for source in wanted if source.spec.dtype]:  # as usual, so only side files can differ
        side_files = [source[:2] for source in wanted if not source.spec.dtype]
        return replace(with_sources(base, side_files) if side_files else base, expected=None)
    base = with_sources(base, [source[:2] for source in wanted])
    return seen_as(base, [source.spec for source in wanted], patch.manifest.view)


def seen_as(base: Checkpoint, sources: Sequence[Spec], view: str | None) -> Checkpoint:
    """The base, cast wherever that gives a tensor the type that it has among these."""
    halved = {spec.name for spec in sources if spec.dtype == "BF16"}
    halved -= {spec.name for spec in sources if spec.dtype == "F32"}
    matrices = {(spec.name, spec.shape) for spec in sources if spec.dtype == FP8 and len(spec.shape) == 2}

    def seen(segment: Segment) -> tuple[Segment, ...]:
        name, dtype, shape, _ = segment.spec
        if view == FP8_VIEW and (name, shape) in matrices and dtype in ("BF16", "F32"):
            return quantised(rounded(segment) if dtype == "F32" else segment)
        return (rounded(segment) if dtype == "F32" and name in halved else segment,)

    files = {path: [part for segment in segments for part in seen(segment)] for path, segments in base.files.items()}
    return replace(base, files=files, expected=None)


def _check_overwritten_sources(base: Checkpoint, patch: Patch, threads: Threads) -> None:
    """Dense and plain blocks overwrite their source, so a right result says nothing about it."""
    modes = np.frombuffer(patch.modes, np.uint8)
    overwriting = set(np.flatnonzero((modes == Mode.DENSE) | (modes == Mode.PLAIN)).tolist())
    sources = [
        entry.source
        for (_, entry), blocks in zip(patch.manifest.entries(), patch.blocks, strict=True)
        if entry.source and (entry.source.spec.size > entry.spec.size or not overwriting.isdisjoint(blocks))
    ]
    if not sources:
        return
    catalog = Catalog(base)
    unproven = [found._replace(tag=source.tag) for source in sources if (found := catalog.find(source))]
    if unproven:
        scan(Checkpoint(base.label, {"": unproven}), threads, "check base")
