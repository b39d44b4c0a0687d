"""Runs patches over a base, and finds out whose fault it is when the result is wrong."""

from collections.abc import Sequence

from pulse_cli.checkpoints.casting import rounded
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import scan, tagged
from pulse_cli.formats.blocks import Mode
from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.patch import Patch
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.views import Catalog, chained, patched
from pulse_cli.staging import Stage
from pulse_cli.workers import Workers


def rebuild(base: Checkpoint, patches: Sequence[Patch], sink: Stage[Checkpoint], workers: Workers) -> int:
    """Stage the last target, and give the number of patches that it needed.

    At first the base is taken on trust, since a right result proves it right, and hashing it would cost a whole pass.
    """
    base = _as_the_patches_see_it(base, patches)
    try:
        _check_overwritten_sources(base, patches[0], workers)
        sink.stage(chained(base, patches))
        return sum(map(_changes_anything, patches))
    except (DecodeError, WrongBaseError):
        base.check_unchanged()

    base = tagged(base, workers)
    catalog = Catalog(base)
    done = next((count for count in range(len(patches), 0, -1) if catalog.has_target_of(patches[count - 1])), 0)
    target = chained(patched(base, patches[done - 1], reuse=True) if done else base, patches[done:])
    try:
        sink.stage(target)
    except DecodeError as error:
        base.check_unchanged()
        labels = ", ".join(patch.label for patch in patches)
        raise DamagedError(f"{labels}: the base is right, but the result is not", detail=str(error)) from None
    return len(patches) - done


def _changes_anything(patch: Patch) -> bool:
    manifest = patch.manifest
    return manifest.base != manifest.target.weights or any(entry.changed for _, entry in manifest.entries())


def _as_the_patches_see_it(base: Checkpoint, patches: Sequence[Patch]) -> Checkpoint:
    """A patch between BF16 views also applies to the FP32 weights behind its base."""
    sources = [entry.source.spec for _, entry in patches[0].manifest.entries() if entry.source]
    halved = {spec.name for spec in sources if spec.dtype == "BF16"}
    halved -= {spec.name for spec in sources if spec.dtype == "F32"}
    return base.mapped(lambda s: rounded(s) if s.spec.dtype == "F32" and s.spec.name in halved else s)


def _check_overwritten_sources(base: Checkpoint, patch: Patch, workers: Workers) -> None:
    """Dense and plain blocks overwrite their source, so a right result says nothing about it."""
    catalog, unproven = Catalog(base), []
    for (_, entry), blocks in zip(patch.manifest.entries(), patch.blocks, strict=True):
        source = entry.source
        overwrites = source and (
            source.spec.size > entry.spec.size or patch.modes_of(blocks) & {Mode.DENSE, Mode.PLAIN}
        )
        if source and overwrites and (found := catalog.find(source)):
            unproven.append(found._replace(tag=source.tag))
    if unproven:
        scan(Checkpoint(base.label, {"": unproven}), workers, "check base")
