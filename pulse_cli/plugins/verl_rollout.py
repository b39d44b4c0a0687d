"""The backend in verl's rollout workers. Their engines discard the weights at each sync, so it keeps a host copy."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import torch
from verl.utils.device import get_device_id

from pulse_cli.formats.errors import ConflictError
from pulse_cli.plugins.verl_board import Notice, awaited_notice
from pulse_cli.pools import Threads
from pulse_cli.replicas.follower import Follower
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.waiting import wait_for
from pulse_cli.weights.tensors import to_tensor


class RolloutSide:
    def __init__(
        self, url: str, timeout: float, trust: Keys, storage_options: StorageOptions | None, threads: int | None
    ) -> None:
        self._url, self._timeout, pool = url, timeout, Threads(threads)
        self._stream = Stream(open_store(url, storage_options), trust)
        self._replica = MemoryReplica("this rollout worker", pool)
        self._follower = Follower(self._stream, self._replica, pool)
        self._lock = asyncio.Lock()  # a call that verl has given up on may still be running

    async def receive(self, step: int | None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Every tensor, on the worker's device. The whole version is verified before the first."""
        notice = await awaited_notice(self._url)
        if step not in (None, notice.step):
            raise ConflictError(f"step {step} is asked for, but the trainer's last sync is of step {notice.step}")
        async with self._lock:
            await asyncio.to_thread(wait_for, partial(self._fetch, notice), self._timeout)
            segments = self._replica.committed.tensors()
            for name in notice.names:
                yield name, to_tensor(segments[name]).to(get_device_id())

    def _fetch(self, notice: Notice) -> None:
        self._stream.forget()
        version = self._follower.select(None, notice.version, is_waiting=True)
        if version.weights != notice.digest:
            raise ConflictError(
                f"version {version.number} of {self._stream.url} is not what the trainer has published",
                hint="the URL must lead to the same store from every node",
            )
        self._follower.commit(self._follower.stage_version(version))
        self._replica.fold()
