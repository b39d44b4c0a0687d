"""PULSELoCo around the user's own training loop."""

import contextlib
import logging
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, safetensors_file
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.layout import BLOCK
from pulse_cli.formats.loco import TRAINER_DTYPES, Start
from pulse_cli.kernels import devices
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.kernels.words import Bytes
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.gate import PageGate, Sent, visible_bits
from pulse_cli.loco.global_weights import global_weights
from pulse_cli.loco.model import Model
from pulse_cli.loco.pull import merged_round
from pulse_cli.loco.push import LateError, LocoPushResult, Push, opened_buffers, redeliver
from pulse_cli.loco.trained import Trained, check_fits
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.torch.capture import WEIGHTS_FILE
from pulse_cli.torch.layouts import Layout
from pulse_cli.torch.loading import Loader
from pulse_cli.torch.tensors import Named, is_partitioned, spec_of
from pulse_cli.waiting import patience, wait_for
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")

_HEARTBEAT = 10.0


class LoCo:
    """Inside the block, every `every`-th `optimizer.step()` pushes a shard and waits for the round's merge.

    Entering loads the run's latest weights, and first finishes a round that a crash interrupted.
    The optimizer's own state is the caller's to save. The ranks of `group` are one trainer.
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
    ) -> None:
        if every < 1:
            raise InputError("every must be 1 or more")
        if any(is_partitioned(weight) or hasattr(weight, "_hp_mapping") for weight in model.parameters()):
            raise InputError(
                "LoCo cannot train with DeepSpeed, whose master weights would undo each round", hint="use FSDP2"
            )
        if group is None and any(isinstance(weight, DTensor) for weight in model.parameters()):
            group = dist.group.WORLD
        self._model, self._optimizer, self._url, self._group = model, optimizer, url, group
        self._trainer, self._every, self._state, self._wait = trainer, every, state, wait
        self._reset, self._options, self._workers = reset_buffer, storage_options, Workers(threads)
        self._is_leader, self._steps = group is None or dist.get_rank(group) == 0, 0
        self._loader = Loader(self._workers.threads)
        self.round = 0  # the last merged round that the model was loaded from
        self.last_push: LocoPushResult | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._store = stack.enter_context(open_store(self._url, self._options))
            self._run, _ = wait_for(partial(merged_round, self._store, None), self._wait)
            self._buffers = stack.enter_context(opened_buffers(self._run, self._trainer, self._state, self._options))
            with opened_cache(self._run, self._workers) as cache:
                self._names = list(cache.model.specs)
                self._check_fits(cache.model)
            self._load(self._as_leader(self._resume))
            stack.enter_context(self._optimizer.register_step_post_hook(self._after_step))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def sync(self) -> None:
        """End the round now. After a failure, calling it again finishes the job."""
        tensors = []
        for part in self._layout().parts():
            if self._is_leader:
                whole = part.tensor if part.is_live else part.tensor.cpu()
                tensors += [Named(piece.names, piece.cut_from(whole)) for piece in part.pieces]
        self._load(self._as_leader(partial(self._push, tensors)))

    def _push(self, tensors: list[Named]) -> int:
        try:
            push = Push(self._buffers, self.round + 1, partial(_TrainedInMemory, tensors), self._workers)
            with patience(self._wait):
                self.last_push = push.run(reset=self._reset)
        except LateError as error:
            log.warning("%s", error)
        self._reset = False
        return self.round + 1

    def _as_leader(self, work: Callable[[], int]) -> int:
        """The first rank works, and all get its result. They hear from it often, or a collective would time out."""
        if self._group is None:
            return work()
        news: list[int | str | None] = [None]
        with futures.ThreadPoolExecutor(1) as pool:
            job = pool.submit(work) if self._is_leader else None
            while news[0] is None:
                if job and futures.wait([job], _HEARTBEAT).done:
                    news[0] = repr(job.exception()) if job.exception() else job.result()
                dist.broadcast_object_list(news, group=self._group, group_src=0)
        if job:
            return job.result()
        if not isinstance(news[0], int):
            raise PulseError("the first rank of this trainer failed", detail=news[0])
        return news[0]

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
        check_fits("the model", saved, model, self._run.start)

    def _resume(self) -> int:
        last = self._buffers.current(reset=self._reset)
        if last is None or last.delivery.round <= self._run.head().number:
            return 0
        with contextlib.suppress(LateError):
            self.last_push = redeliver(self._buffers, last)
        return last.delivery.round

    def _after_step(self, *_: object) -> None:
        self._steps += 1
        if self._steps >= self._every:
            self.sync()

    def _await_round(self, at_least: int) -> int:
        return wait_for(partial(merged_round, self._store, at_least), self._wait)[0].head().number

    def _load(self, at_least: int) -> None:
        number = self._as_leader(partial(self._await_round, at_least))
        with patience(self._wait), opened_cache(self._run, self._workers) as cache:
            weights = global_weights(cache, self._run.round(number), TRAINER_DTYPES[self._run.start.trainer_dtype])
            self._loader.plan(self._model, weights).commit()
        self.round, self._steps = number, 0


class _TensorContent:
    def __init__(self, value: torch.Tensor) -> None:
        self.flat, self.size = value.contiguous().view(-1), value.nbytes

    def block(self, index: int, buffer: Bytes) -> Bytes:
        return self.flat.view(torch.uint8)[index * BLOCK : (index + 1) * BLOCK].cpu().numpy()


class _TrainedInMemory(Trained):
    """Weights on a GPU are gated there."""

    def __init__(self, tensors: list[Named], model: Model, start: Start) -> None:
        segments = []
        for named in tensors:
            names = [name for name in named.names if name in model.specs] or named.names[:1]
            segments += [
                Segment(spec_of(name, named.tensor.dtype, named.shape), _TensorContent(named.tensor)) for name in names
            ]
        for device in {named.tensor.device for named in tensors if named.tensor.is_cuda}:
            torch.cuda.synchronize(device)  # other threads are about to read them
        checkpoint = Checkpoint("the model", {WEIGHTS_FILE: safetensors_file(segments)})
        super().__init__(checkpoint, model, start)

    def _split(self, number: int, gate: PageGate, theta: Floats, trained: Floats, buffer: Floats) -> Sent | None:
        parts = []
        for piece in self.model.pages[number]:
            content = self.tensors[piece.name].content
            assert isinstance(content, _TensorContent)
            parts.append(content.flat[piece.start : piece.start + piece.weights])
        if not all(part.is_cuda for part in parts):
            return super()._split(number, gate, theta, trained, buffer)
        sent = devices.gate(gate.settings, theta, parts, buffer)
        return sent and Sent(visible_bits(theta, gate.visible), Delta(sent[0].astype(np.uint32), sent[1]))
