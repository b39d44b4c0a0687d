"""One download: the merge gates the mean of the trainers' shards, as a trainer gates its update."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.loco import Delivery, Merged, Round, Size
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import Coding, ShardWriter, encode_whole
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import SIZE_BINS, Floats, Grid
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.carry import Carry, gate_mean
from pulse_cli.loco.gate import PageGate, grid_for, grid_of, sizes_of_update
from pulse_cli.loco.outliers import joined, size_of
from pulse_cli.loco.page_files import Page
from pulse_cli.loco.steps import Step
from pulse_cli.stores.objects import ObjectWriter, Uploads

_NOTHING = Delta(np.zeros(0, np.uint32), np.zeros(0, np.int32))


class _GatedPage(NamedTuple):
    block: bytes
    values_sent: int
    carry: bytes
    kept: Size
    sizes_of_parts: list[Size]
    is_finite: bool


class Merging(NamedTuple):
    """`sizes` are those of the trainers' shards."""

    merged: Merged
    sizes: list[Size]
    is_finite: bool


def write_merged_shard(
    cache: RunCache,
    parts: Step,
    deliveries: Sequence[Delivery],
    carry: Carry,
    key: str,
    base: Round,
    keep: Callable[[int, Page], object],
) -> Merging:
    """`keep` gets each page of the new carry."""
    gate = PageGate(grid := _chosen_grid(parts, deliveries, carry))
    coding, pages = Coding(0, grid.step, is_portable=True), list[_GatedPage]()

    def work(number: int, left: Floats) -> _GatedPage:
        sizes: list[Size] = []
        mean = parts.mean(number, lambda sent: sizes.append(size_of(sent.values)))
        if cache.model.is_averaged(number):
            block, count = encode_whole(mean), len(mean)
        elif (steps := gate_mean(gate, mean, left)) is None:  # the caller may yet find that a shard has diverged
            return _GatedPage(b"", 0, b"", Size(0, 0), sizes, is_finite=False)
        else:
            block, count = coding.encode_steps(steps, len(mean)), len(steps.values)
        keep(number, page := Page.of(left))
        return _GatedPage(block, count, page.digest, size_of(left), sizes, is_finite=True)

    def take(page: _GatedPage) -> None:
        shard.add(page.block)
        pages.append(page._replace(block=b""))

    with Uploads(cache.run.store) as uploads:
        writer = ObjectWriter(uploads, key)
        shard = ShardWriter(writer.write, coding)
        carry.sweep("gate", work, take)
        shard.finish(base.weights)
        stored = writer.finish()
    sent, norm = sum(page.values_sent for page in pages), joined(page.kept for page in pages).norm
    merged = Merged(stored, grid.step, sent, state_digest(page.carry for page in pages), norm)
    sizes = sizes_by_shard([page.sizes_of_parts for page in pages], len(deliveries))
    return Merging(merged, sizes, all(page.is_finite for page in pages))


def sizes_by_shard(by_page: list[list[Size]], shards: int) -> list[Size]:
    """A page that is averaged has none."""
    return [joined(sizes[place] for sizes in by_page if sizes) for place in range(shards)]


def _chosen_grid(parts: Step, deliveries: Sequence[Delivery], carry: Carry) -> Grid:
    """It sends as many values as a trainer does. A lone shard keeps its own step, and so passes as it is."""
    if len(parts.shards) == 1 and (step := parts.shards[0].coding.step):
        return grid_of(step)
    counts, model = np.zeros(SIZE_BINS, np.int64), parts.model

    def count(number: int, left: Floats) -> np.ndarray | int:
        return 0 if model.is_averaged(number) else sizes_of_update(parts.mean(number), np.zeros_like(left), left)

    carry.sweep("measure", count, counts.__iadd__)
    usual = sum(delivery.sent for delivery in deliveries) / len(deliveries) - model.averaged_weights
    return grid_for(counts, 1, usual)


def check_merged_shard(cache: RunCache, carry: Carry, base: Round, merged: Round, record: Merged) -> None:
    """That it is what the trainers' shards and the `carry` after `base` give, and leaves the carry on record."""
    parts, whole = Step.of_trainers(cache, base, merged), Step.of_round(cache, base, merged)
    gate, coding, digests = PageGate(grid_of(record.step)), Coding(0, record.step), list[bytes]()

    def work(number: int, left: Floats) -> bytes:
        wanted = parts.mean(number)
        if not cache.model.is_averaged(number):
            sent = coding.values_of(gate_mean(gate, wanted, left) or _NOTHING)
            wanted[:], wanted[sent.indices] = 0, sent.values
        return Page.of(left).digest if np.array_equal(wanted, whole.mean(number)) else b""

    carry.sweep("verify", work, digests.append)
    if state_digest(digests) != record.carry:
        raise DamagedError(f"the merged shard of round {merged.number} is not what its trainers' shards give")
