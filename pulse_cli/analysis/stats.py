import contextlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from pulse_cli import staging
from pulse_cli.analysis.counting import Census, Surveyor
from pulse_cli.analysis.figures import ExponentStats, LayerStats, Stats, StepSizeStats, StepStats
from pulse_cli.analysis.movement import Movement
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option, some_of
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel, SaveReader
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.non_finite import NonFiniteSearch
from pulse_cli.patches.summary import PatchInfo, summarize
from pulse_cli.patches.views import patched
from pulse_cli.pools import Progress, Threads
from pulse_cli.replicas.follower import Follower
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.urls import StorageOptions, local_output
from pulse_cli.streams.objects import patch_in
from pulse_cli.streams.stream import Keys, Stream, opened_stream

log = logging.getLogger("pulse")
_STOCHASTIC = (
    "many weights change, and nearly all by one ULP, as when each save is rounded stochastically; "
    "round the saves to nearest, or send the FP32 masters with a cast"
)


def stats(
    sources: StrPath | Sequence[StrPath],
    *,
    plot: StrPath | None = None,
    bandwidth: float = 1e9,
    last: int = 8,
    cast: str | None = None,
    keep: Globs = (),
    as_model: bool = False,
    files: StrPath | None = None,
    model: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow_missing: bool = False,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Stats:
    """Compare two or more checkpoints in order, or the `last` steps of one stream."""
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not paths or bandwidth <= 0 or last < 1:
        raise InputError(f"stats needs checkpoints or a stream, a bandwidth above 0, and {option('last')} of 1 or more")
    pool = Threads(threads, progress)
    if plot is not None:
        from pulse_cli.analysis import plotting  # first, since matplotlib may be missing

        plotting.check_path(local_output(plot))
    if len(paths) > 1:
        with Locator(storage_options, pool.count, trust=trust, progress=progress) as locate:
            gate, view = Gate(allow_missing=allow_missing), AsModel.of(as_model, files, model, locate)
            reading = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), gate, view)
            result = _compare([reading.open(place)[0] for place in locate.all(paths)], bandwidth, pool)
    else:
        if cast or keep:
            log.warning("%s and %s do nothing here: a stream is compared as it is", option("cast"), option("keep"))
        with opened_stream(paths[0], storage_options, trust) as stream:
            if stream.head() is None:
                raise InputError(
                    f"there is no stream at {stream.url}", hint="give a stream, or two or more checkpoints"
                )
            with _last_versions(stream, last, pool) as checkpoints:
                result = _compare(checkpoints, bandwidth, pool)
    if plot is not None:
        plotting.draw(result, Path(plot))
    return result


@contextlib.contextmanager
def _last_versions(stream: Stream, patches: int, threads: Threads) -> Iterator[list[Checkpoint]]:
    """As views of one local copy of the first."""
    head = stream.require_head()
    first, *later = reversed(list(stream.history(head, max(head.number - patches, stream.horizons.first_kept()))))
    if not later:
        raise InputError(f"{stream.url} has only one version to compare")
    with staging.workspace() as folder:
        copy = PulledFolder(folder / "first", threads)
        with copy.locked():
            follower = Follower(stream, copy, threads)
            follower.commit(follower.stage_version(first))
        checkpoints = [replace(copy.checkpoint() or Checkpoint(""), label=f"step {first.step}")]
        objects = [version.patch for version in later if version.patch]
        readers = Downloads(stream.store, folder / "patches", threads.report).fetch(objects)
        for version, stored, read in zip(later, objects, readers, strict=True):
            target = patched(checkpoints[-1], patch_in(stream.store, stored, version, read))
            checkpoints.append(replace(target, label=f"step {version.step}"))
        yield checkpoints


def _compare(checkpoints: list[Checkpoint], bandwidth: float, threads: Threads) -> Stats:
    def patch(base: Checkpoint, target: Checkpoint, search: NonFiniteSearch | None = None) -> PatchInfo:
        return summarize(*encode_patch(base, target, len, threads, search=search)[:3])

    steps, notes, census = [], [], Census()
    elements, changed = Counter[str](), Counter[str]()
    surveyor, movements = Surveyor(checkpoints[0], threads), defaultdict[str, list[float]](list)
    unmeasured: dict[str, None] = {}
    for base, target in pairwise(checkpoints):
        info = patch(base, target, search := NonFiniteSearch())
        since_first = info if base is checkpoints[0] else patch(checkpoints[0], target)
        sizes = info.patch_bytes, info.target_bytes
        seconds = 8 * info.patch_bytes / bandwidth, 8 * info.target_bytes / bandwidth
        densities = info.density, since_first.density
        counts = StepStats(base.label, target.label, *densities, *sizes, info.ratio, *seconds, search.result())
        step = surveyor.step(base, target)
        steps.append(replace(counts, movement=_whole(step.moved), cumulative_movement=_whole(step.moved_since_first)))
        notes += info.notes
        notes += [_STOCHASTIC] if _is_rounded_stochastically(step.census) else []
        census.add(step.census)
        unmeasured |= dict.fromkeys(step.unmeasured)
        for name, movement in _by_layer(step.moved).items():
            movements[name].append(movement)
        for tensor in info.tensors:
            elements[_layer(tensor.name)] += tensor.elements
            changed[_layer(tensor.name)] += tensor.changed

    if unmeasured:
        notes.append(
            f"how far the weights moved leaves out what cannot be compared as floats: {some_of([*unmeasured])}"
        )
    cumulative = _by_layer(step.moved_since_first)
    layers = [
        LayerStats(
            name=name,
            elements=elements[name] // len(steps),
            density=changed[name] / elements[name],
            movement=fmean(movements[name]) if movements[name] else None,
            cumulative_movement=cumulative.get(name),
        )
        for name in sorted(filter(elements.get, elements), key=_natural_order)
    ]
    return Stats(
        bandwidth=bandwidth,
        steps=steps,
        layers=layers,
        exponents=[
            ExponentStats(exponent, -(-count // len(steps)), census.changed[exponent] / count)
            for exponent, count in sorted(census.weights.items())
        ],
        step_sizes=_step_sizes(census.step_sizes),
        notes=list(dict.fromkeys(notes)),
    )


def _is_rounded_stochastically(census: Census) -> bool:
    """An optimizer moves small weights by many ULPs, so about a tenth of its changes are larger than one."""
    changed = census.changed.total()
    return changed > 0.05 * census.weights.total() and census.step_sizes[0] > 0.97 * changed


def _whole(moved: dict[str, Movement]) -> float | None:
    return sum(moved.values(), Movement()).relative if moved else None


def _by_layer(moved: dict[str, Movement]) -> dict[str, float]:
    sums = defaultdict[str, Movement](Movement)
    for name, movement in moved.items():
        sums[_layer(name)] += movement
    return {layer: movement.relative for layer, movement in sums.items() if movement.relative is not None}


def _layer(name: str) -> str:
    """A tensor's name up to its first number, or else its module."""
    numbered = re.match(r"(.*?\.)?[0-9]+(?=\.)", name, re.DOTALL)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _natural_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


def _step_sizes(counts: Counter[int]) -> list[StepSizeStats]:
    labels, merged = ["1", "2", "3-4", "5-8", "9-16", "17-32", "33+"], Counter[int]()
    for length, count in counts.items():
        merged[min(length, len(labels) - 1)] += count
    return [StepSizeStats(labels[length], count / merged.total()) for length, count in sorted(merged.items())]
