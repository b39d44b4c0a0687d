"""The outer step: from the delivered shards to the record of a round."""

import contextlib
import logging
import time
from typing import NamedTuple

from pulse_cli.formats.errors import DamagedError, PulseError, WrongBaseError
from pulse_cli.formats.loco import Delivery, Round, Size
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.records import Sign
from pulse_cli.formats.shard import Shard
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import OuterStep
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.carry import Carry, with_carry
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.merged_shard import Merging, sizes_by_shard, write_merged_shard
from pulse_cli.loco.outliers import RECENT_ROUNDS, joined, size_of, why_diverged
from pulse_cli.loco.page_files import Page
from pulse_cli.loco.protocol import OpenRound
from pulse_cli.loco.routes import Routes
from pulse_cli.loco.run import Run, shard_key
from pulse_cli.loco.snapshots import SnapshotWriter
from pulse_cli.loco.steps import BadShardError, Step, open_delivered, open_shard
from pulse_cli.staging import token
from pulse_cli.stores.objects import discard, part_keys

log = logging.getLogger("pulse")


class _SteppedPage(NamedTuple):
    weights: bytes
    velocity: bytes
    size_before: Size
    sizes_sent: list[Size]


def take_outer_step(cache: RunCache, open_round: OpenRound, sign: Sign | None) -> Round | None:
    """The round, if this process has merged it. Shards that cannot be used are refused in `open_round`."""
    with contextlib.suppress(DamagedError):  # side by side; the loop then finds whose is damaged
        cache.downloads.fetch([delivery.shard for delivery in open_round.shards])
    shards = {}
    for delivery in open_round.shards:
        try:
            shards[delivery] = open_delivered(cache, delivery, open_round.base)
        except (DamagedError, WrongBaseError) as error:
            reason = DamagedError(str(error)) if isinstance(error, DamagedError) else error
            open_round.refuse(delivery.trainer, delivery.round, reason)
    while open_round.may_close():
        taken = {delivery: shards[delivery] for delivery in open_round.shards}
        try:
            merged = _NextRound(cache, open_round, taken, sign).take()
        except BadShardError as error:
            delivery = next(delivery for delivery, shard in taken.items() if shard is error.shard)
            open_round.refuse(delivery.trainer, delivery.round, DamagedError(str(error)))
        else:
            if len(open_round.shards) == len(taken):
                return merged
    return None


def _recent_rounds(run: Run, base: Round) -> list[Round]:
    """Those that led to `base`. What a rewind has given up is no yardstick."""
    while base.rewound_to is not None:
        base = run.round(base.rewound_to)
    return run.between(max(base.number - RECENT_ROUNDS + 1, base.rewound_at), base.number)


class _NextRound:
    """A sink for the state after the round before. If any shard has diverged, it refuses those and commits nothing.

    The shards are measured in the pass that merges them, so that a healthy round pays for no second one.
    """

    def __init__(
        self, cache: RunCache, open_round: OpenRound, shards: dict[Delivery, Shard], sign: Sign | None
    ) -> None:
        self._cache, self._run, self._open, self._sign = cache, cache.run, open_round, sign
        settings, base, self._id = open_round.settings, open_round.base, token()
        trainers, self._contributors = len({delivery.trainer for delivery in shards}), list(shards)
        self._step = Step(cache.model, OuterStep(settings.outer_lr, settings.momentum, trainers), [*shards.values()])
        self._shard_bytes = base.shard_bytes + sum(delivery.shard.size for delivery in shards)
        self._is_snapshot_due = (
            open_round.number - base.snapshot_round >= settings.snapshot_every
            or self._shard_bytes - self._run.round(base.snapshot_round).shard_bytes >= 8 * self._run.start.elements
        )
        self._snapshot = SnapshotWriter(self._run.store, open_round.number, self._id, cache.model, is_signed=bool(sign))
        self._merging: Merging | None = None
        self._round: Round | None = None

    def take(self) -> Round | None:
        """None also if another merge came first."""
        base = self._open.base
        try:
            # A late shard of the paper's gate may follow a change of settings.
            if self._open.settings.one_download and all(shard.coding.step for shard in self._step.shards):
                with_carry(self._cache, base, self._merge_shards)
            merged = Routes(self._cache, base).fill(self)
        except BaseException:
            self._discard()
            raise
        if not merged or not self._run.rounds.append(merged, self._sign):
            self._discard()
            return None
        self._draft.commit(merged)
        self._cache.keep_carry(merged)
        if base.merged and not merged.merged:
            log.warning("the merge's buffer after round %d is dropped (norm %.3g)", base.number, base.merged.carry_norm)
        return merged

    def stage(self, state: GlobalState) -> None:
        self._draft = self._cache.draft(self._open.number, self._id)

        def work(page: int, old_weights: Page, old_velocity: Page) -> _SteppedPage:
            size_before = size_of(old_weights.values)
            sizes: list[Size] = []
            weights, velocity = state.stepped(
                page, [self._step], old_weights, old_velocity, lambda sent: sizes.append(size_of(sent.values))
            )
            self._draft.put_state(page, weights, velocity)
            if self._is_snapshot_due:
                self._snapshot.put_state(page, weights, velocity)
            return _SteppedPage(weights.digest, velocity.digest, size_before, sizes)

        pages: list[_SteppedPage] = []
        state.sweep("merge", work, pages.append)
        sent = [page.sizes_sent for page in pages]
        sizes = self._merging.sizes if self._merging else sizes_by_shard(sent, len(self._contributors))
        stepped = (page for number, page in enumerate(pages) if not self._cache.model.is_averaged(number))
        if not self._refuse_outliers(sizes, joined(page.size_before for page in stepped)):
            self._round = self._record(pages, sizes)

    def commit(self) -> Round | None:
        return self._round

    def _merge_shards(self, carry: Carry) -> None:
        """From here on the step is the merged shard's, as the store gives it to everyone."""
        cache, number, base = self._cache, self._open.number, self._open.base
        cache.keep_carry(carry.origin)
        draft = cache.carry_draft(number, self._id)

        def keep(page: int, values: Page) -> None:
            draft.put("carry", page, values)
            if self._is_snapshot_due:
                self._snapshot.put("carry", page, values)

        key = shard_key(number, self._id)
        self._merging = write_merged_shard(cache, self._step, self._contributors, carry, key, base, keep)
        shard = open_shard(cache, self._merging.merged.shard, base.weights)
        self._step = Step(cache.model, self._step.settings._replace(trainers=1), [shard])

    def _discard(self) -> None:
        self._snapshot.discard()
        discard(self._run.store, part_keys(self._merging.merged.shard) if self._merging else ())

    def _refuse_outliers(self, sizes: list[Size], weights: Size) -> bool:
        recent, factor = _recent_rounds(self._run, self._open.base), self._open.settings.outlier_factor
        measured = list(zip(self._contributors, sizes, strict=True))
        for delivery, size in measured:
            peers = [other_size for other, other_size in measured if other.trainer != delivery.trainer]
            if reason := why_diverged(size, peers, recent, weights, factor):
                self._open.refuse_as_diverged(delivery, PulseError("it has diverged", detail=reason))
        return len(self._open.shards) < len(measured)

    def _record(self, pages: list[_SteppedPage], sizes: list[Size]) -> Round:
        if not all(page.weights for page in pages) or (self._merging and not self._merging.is_finite):
            hint = f"remove the trainer that has diverged, or go back with {option('rewind_to')} of `loco-set`"
            raise PulseError("the outer step overflows FP32", hint=hint)
        number, base, merged = self._open.number, self._open.base, self._merging.merged if self._merging else None
        downloaded = base.downloaded_so_far + (merged.shard.size if merged else self._shard_bytes - base.shard_bytes)
        return Round(
            number=number,
            id=self._id,
            time=round(time.time(), 3),
            outer_lr=self._step.settings.lr,
            momentum=self._step.settings.momentum,
            contributors=self._contributors,
            left_out=self._open.left_out,
            weights=state_digest(page.weights for page in pages),
            velocity=state_digest(page.velocity for page in pages),
            snapshot_round=number if self._is_snapshot_due else base.snapshot_round,
            shard_bytes=self._shard_bytes,
            settings=self._open.settings.number,
            sizes=tuple(sizes),
            diverged=tuple(delivery.shard.key for delivery in self._open.diverged),
            rewound_at=base.rewound_at,
            page_hashes=self._snapshot.finish() if self._is_snapshot_due else None,
            merged=merged,
            download_bytes=None if downloaded == self._shard_bytes else downloaded,
        )
