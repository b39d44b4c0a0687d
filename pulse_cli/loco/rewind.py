"""Goes back to the weights and momentum of an earlier round, as a new round. No record is ever taken back."""

import time

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.records import Sign
from pulse_cli.loco.cache import RunCache, opened_cache
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.routes import Routes
from pulse_cli.loco.run import Run
from pulse_cli.loco.snapshots import SnapshotWriter
from pulse_cli.pools import Threads
from pulse_cli.staging import token


def check_can_rewind(run: Run, number: int) -> None:
    if not run.first_kept <= number <= run.head().number and run.head().rewound_to != number:
        detail = f"it keeps rounds {run.first_kept} to {run.head().number}"
        raise InputError(f"{run.url} cannot go back to round {number}", detail=detail)


def rewind(run: Run, number: int, sign: Sign | None, threads: Threads) -> None:
    """Nothing happens if the last round is this rewind."""
    while run.head().rewound_to != number:
        with opened_cache(run, threads) as cache:
            Routes(cache, run.round(number)).fill(_Rewind(cache, sign))
        run.refresh()


class _Rewind:
    """A sink for the earlier state. The new round gets a snapshot, so that no replay has to cross it."""

    def __init__(self, cache: RunCache, sign: Sign | None) -> None:
        self._run, self._model, self._sign = cache.run, cache.model, sign

    def stage(self, state: GlobalState) -> None:
        head, id = self._run.head(), token()
        number = head.number + 1
        self._snapshot = SnapshotWriter(self._run.store, number, id, self._model, is_signed=bool(self._sign))
        try:
            state.sweep("rewind", self._snapshot.put_state)
            page_hashes = self._snapshot.finish()
        except BaseException:
            self._snapshot.discard()
            raise
        self._round = Round(
            number=number,
            id=id,
            time=round(time.time(), 3),
            outer_lr=0.0,
            momentum=0.0,
            contributors=[],
            left_out={},
            weights=state.round.weights,
            velocity=state.round.velocity,
            snapshot_round=number,
            shard_bytes=head.shard_bytes,
            download_bytes=head.download_bytes,
            settings=self._run.settings().number,
            rewound_to=state.round.number,
            rewound_at=number,
            page_hashes=page_hashes,
        )

    def commit(self) -> None:
        if not self._run.rounds.append(self._round, self._sign):
            self._snapshot.discard()
