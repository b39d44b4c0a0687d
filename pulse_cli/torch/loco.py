"""PULSELoCo around the user's own training loop."""

import contextlib
import logging
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, safetensors_file
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, PulseError
from pulse_cli.formats.loco import Buffer, Round, Start
from pulse_cli.formats.records import Sign
from pulse_cli.formats.wording import option
from pulse_cli.loco.background import Background
from pulse_cli.loco.buffers import Buffers, check_member, opened_buffers
from pulse_cli.loco.cache import RunCache, opened_cache, shared_cache
from pulse_cli.loco.closing import Merger
from pulse_cli.loco.global_weights import cache_state, starting_weights
from pulse_cli.loco.model import Model
from pulse_cli.loco.push import LocoPushResult, Push, result_of
from pulse_cli.loco.run import Run
from pulse_cli.loco.shard_uploader import LateError, ShardUploader, is_awaited
from pulse_cli.loco.starts import StartingPoint, is_of_this_history, next_start
from pulse_cli.loco.trained import Trained, check_fits
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.pools import Threads
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, listed_keys
from pulse_cli.torch.optimizers import Masters, stepping_optimizer
from pulse_cli.torch.team import Team
from pulse_cli.waiting import NotYetError, patience, wait_for
from pulse_cli.weights.layouts import Layout
from pulse_cli.weights.loading import Loader
from pulse_cli.weights.tensors import Named, spec_of
from pulse_cli.weights.views import TensorContent

log = logging.getLogger("pulse")

_POLL = 1.0
_NOT_SHARED = "not all ranks can read the trainer's state, so it waits for each merge, and has no lookahead"


class LoCo:
    """Inside the block, every `every`-th `optimizer.step()` pushes a shard and loads the next round's start.

    As far as the run overlaps its rounds, training goes on while the shard is uploaded and merged.
    Entering loads the run's latest weights, and first finishes a round that a crash interrupted.
    The optimizer's own state is the caller's to save. The ranks of `group` are one trainer.
    With `merge`, the trainer uploads at once, and closes each round that is ready; a signed run needs `merge_key`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        url: Url,
        *,
        trainer: str,
        every: int,
        state: Url | None = None,
        wait: float = 3600.0,
        reset_buffer: bool = False,
        group: dist.ProcessGroup | None = None,
        storage_options: StorageOptions | None = None,
        threads: int | None = None,
        merge: bool = False,
        sign_key: StrPath | None = None,
        merge_key: StrPath | None = None,
        trust: Keys = (),
    ) -> None:
        if every < 1:
            raise InputError("every must be 1 or more")
        if merge_key and not merge:
            raise InputError(f"{option('merge_key')} needs {option('merge', True)}")
        optimizer = stepping_optimizer(model, optimizer)
        if group is None and any(isinstance(weight, DTensor) for weight in model.parameters()):
            group = dist.group.WORLD
        self._model, self._optimizer, self._url, self._group = model, optimizer, url, group
        self._trainer, self._every, self._state, self._wait = trainer, every, state, wait
        self._reset, self._options, self._threads = reset_buffer, storage_options, Threads(threads)
        self._is_leader, self._steps = group is None or dist.get_rank(group) == 0, 0
        self._merge, self._sign_key, self._merge_key, self._trust = merge, sign_key, merge_key, listed_keys(trust)
        self._warnings: set[str] = set()  # each is given once
        self._loader = Loader(self._threads.count)
        self._background: Background | None = None
        self._shares_state = True
        self.round = 0  # the one that the model goes on from
        self.merged_round = 0  # the last of those up to there that is merged
        self.last_push: LocoPushResult | None = None

    def __enter__(self) -> Self:
        self._team = Team.of(self._group).on_line(0)  # the others wait for the first rank as long as it does
        self._background = None  # what an earlier block has left undelivered is resumed below
        with contextlib.ExitStack() as stack:
            self._store = stack.enter_context(open_store(self._url, self._options))
            run = wait_for(partial(Run, self._store, self._trust), self._wait)
            self._buffers = stack.enter_context(opened_buffers(run, self._trainer, self._state, self._options))
            self._sign = run.keys.for_trainer(self._sign_key, run.settings(), self._trainer)
            self._merge_sign = self._signing_for_merge(run)
            with opened_cache(run, self._threads) as cache:
                self._names = list(cache.model.specs)
                self._check_fits(cache.model)
            self._load(self._team.lead(self._resume))
            stack.enter_context(self._optimizer.register_step_post_hook(self._after_step))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            try:
                self._join()
            except PulseError as error:
                if not failure:
                    raise
                log.warning("%s; entering again delivers the last shard", error)

    def sync(self) -> None:
        """End the round now. After a failure, calling it again finishes the job."""
        tensors = []
        for part in self._layout().parts():
            if self._is_leader:
                whole = part.tensor if part.is_live else part.tensor.cpu()
                tensors += [Named(piece.names, piece.cut_from(whole)) for piece in part.pieces]
        self._load(self._team.lead(partial(self._push, tensors)))

    def _signing_for_merge(self, run: Run) -> Sign | None:
        if self._merge and run.start.signer and not self._merge_key:
            raise InputError(f"{run.url} is a signed run", hint=f"{option('merge', True)} needs {option('merge_key')}")
        return run.keys.for_merge(self._merge_key) if self._merge else None

    def _push(self, tensors: list[Named]) -> StartingPoint:
        weights, handout = partial(_trained, tensors), self._start.handout
        self._join()
        with patience(self._wait):
            run = self._reopened()
            if not is_of_this_history(run, handout):
                log.warning("%s was restored to an earlier round, so this update is dropped", run.url)
                return self._next_start()
            push = Push(self._buffers, handout.round, weights, self._threads, self._sign, handout)
            try:
                buffer, self.last_push = push.commit(reset=self._reset)
                self._reset &= buffer is None
                if buffer and (start := self._start_before_upload()):
                    self._background = self._new_background(buffer)
                    return start
                if buffer:
                    ShardUploader(self._buffers, self._sign).deliver(buffer, is_fresh=True)
            except LateError as error:
                log.warning("%s", error)
        return self._next_start()

    def _start_before_upload(self) -> StartingPoint | None:
        if self._merge or not self._shares_state or self._buffers.run.head().number >= self._start.handout.round:
            return None
        with contextlib.suppress(NotYetError):
            return next_start(self._buffers, reset=False, is_uploading=True)
        return None

    def _new_background(self, buffer: Buffer | None) -> Background:
        def opened() -> Buffers:
            return Buffers(self._opened(), self._buffers.state, self._trainer)

        return Background(opened, buffer, self._sign, self._threads, self._wait)

    def _join(self) -> None:
        """If it raises, calling it again repeats the upload."""
        if self._background:
            self._background.finish()
            self._background = None

    def _resume(self) -> StartingPoint:
        run, last = self._buffers.run, self._buffers.current(reset=self._reset)
        if last and is_awaited(last.delivery, run):
            harmless = (LateError, DamagedError) if self._reset else (LateError,)
            with contextlib.suppress(*harmless):
                pushed = ShardUploader(self._buffers, self._sign).deliver(last, is_fresh=False)
                self.last_push = result_of(run, last.delivery, pushed=pushed)
        return self._next_start()

    def _next_start(self) -> StartingPoint:
        def attempt() -> StartingPoint:
            run, status = self._reopened(), "merged"
            while self._merge and status != "waiting" and self._buffers.is_delivered(number := run.head().number + 1):
                status = Merger(run, number, self._merge_sign, self._threads, warned=self._warnings).attempt().status
                run.refresh_head()
            start = next_start(self._buffers, reset=self._reset, may_overlap=self._shares_state)
            return start if self._shares_state else StartingPoint.at(start.base)

        start = wait_for(attempt, self._wait, _POLL)
        if start.handout.ahead and not self._merge:
            self._background = self._new_background(None)
        return start

    def _opened(self) -> Run:
        run = Run(self._store, self._trust)
        if run.id != self._buffers.run.id:
            raise ConflictError(f"{run.url} now holds another run")
        check_member(run, self._trainer)
        return run

    def _reopened(self) -> Run:
        """Nothing is remembered from round to round, since the store may be restored from a backup at any time."""
        self._buffers.run = self._opened()
        return self._buffers.run

    def _layout(self) -> Layout:
        return self._loader.layouts.that_fits(self._model, self._names)

    def _check_fits(self, model: Model) -> None:
        """On entry, and not once the local steps are spent."""
        saved = {
            name: spec_of(name, piece.dtype, piece.shape)
            for piece in self._layout().pieces
            for name in piece.names
            if name in model.specs
        }
        check_fits("the model", saved, model, self._buffers.run.start)

    def _after_step(self, *_: object) -> None:
        self._steps += 1
        if self._steps >= self._every:
            self.sync()

    def _load(self, start: StartingPoint) -> None:
        if start.buffer and not self._do_all_ranks_see(start.buffer):
            self._shares_state = False
            start = self._team.lead(self._start_without_state)
        masters = Masters(self._optimizer)
        with patience(self._wait):
            run = self._buffers.run if self._is_leader else self._reopened()
            with self._cache_for(run, start.base) as cache:
                self._loader.plan(self._model, starting_weights(cache, start, self._buffers)).commit()
        masters.follow()
        self._start, self._steps = start, 0
        self.round, self.merged_round = start.handout.round - 1, start.base.number
        if self._background:
            self._background.start()

    def _start_without_state(self) -> StartingPoint:
        log.warning(_NOT_SHARED)
        self._join()
        return self._next_start()

    def _cache_for(self, run: Run, base: Round) -> contextlib.AbstractContextManager[RunCache]:
        if self._group is None:
            return opened_cache(run, self._threads)
        return shared_cache(run, self._threads, base, partial(cache_state, target=base))

    def _do_all_ranks_see(self, buffer: Buffer) -> bool:
        return self._group is None or not self._team.on_any(lambda: self._buffers.commits.find(buffer.number) != buffer)


def _trained(tensors: list[Named], model: Model, start: Start) -> Trained:
    """They are gated on the host, where the start and the buffer lie: only the weights leave a device, once."""
    segments = []
    for named in tensors:
        for name in [name for name in named.names if name in model.specs] or named.names[:1]:
            segments.append(Segment(spec_of(name, named.tensor.dtype, named.shape), TensorContent(named.tensor)))
    for device in {named.tensor.device for named in tensors if named.tensor.is_cuda}:
        torch.cuda.synchronize(device)  # other threads are about to read them
    return Trained(Checkpoint("the model", {WEIGHTS_FILE: safetensors_file(segments)}), model, start)
