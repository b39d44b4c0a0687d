"""vLLM as its own API server sees it, which needs none of the development routes."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from pulse_cli.engines.client import Client, RequestError
from pulse_cli.engines.server import UNKNOWN, Condition
from pulse_cli.engines.vllm import ASLEEP, SparseVllm
from pulse_cli.engines.vllm_setup import Setup
from pulse_cli.formats.stream import Identity

_TIMEOUT = 1800.0  # seconds


class InsideVllm(SparseVllm):
    """`engine` is vLLM's engine client, whose calls run on `loop`. Its label is the step."""

    is_wrecked = False  # by a reload that has failed

    def __init__(self, engine: Any, loop: asyncio.AbstractEventLoop, mode: str, folder: Path) -> None:
        super().__init__(Client(""), mode, _TIMEOUT)
        self._engine, self._loop, self._folder = engine, loop, folder
        self._life = str(started := time.time())
        self._started = started
        self._known: Condition | None = None
        # Each question waits for an engine step. Without those routes, nobody else can change the answer.
        self._is_shared = os.environ.get("VLLM_SERVER_DEV_MODE", "0") != "0"

    def condition(self) -> Condition:
        if self._known is None or self._is_shared:
            digests = partial(self._engine.collective_rpc, "pulse_digest")
            label, is_paused, found = self._ask(self._engine.get_weight_version, self._engine.is_paused, digests)
            mark = " ".join(sorted(set(map(str, found))))
            self._known = Condition(label, mark, self._life, self._started, is_paused, is_asleep=ASLEEP in found)
        return self._known

    def label_of(self, identity: Identity) -> str:
        return str(identity.step)

    def start_folder(self) -> str:
        return str(self._folder)

    def pause(self) -> None:
        self._ask(partial(self._engine.pause_generation, mode=self._mode, clear_cache=True))

    def set_label(self, label: str) -> None:
        self.is_wrecked = label == UNKNOWN
        self._ask(partial(self._engine.update_weight_version, label))

    def resume(self) -> None:
        self._ask(self._engine.resume_generation)
        self.condition()  # its answer comes after the first step

    def checksums(self) -> dict[str, Any]:
        ranks = enumerate(self._call_ranks("pulse_checksums"))
        return {f"{name} of rank {rank}": value for rank, own in ranks for name, value in own.items()}

    def _setup(self) -> Setup:
        from vllm import __version__

        return Setup(self._engine.vllm_config, __version__)

    def _call_ranks(self, method: str, timeout: float | None = None, /, **arguments: object) -> list[Any]:
        return list(self._ask(partial(self._engine.collective_rpc, method, kwargs=arguments))[0])

    def _ask(self, *calls: Callable[[], Awaitable[Any]]) -> list[Any]:
        async def together() -> list[Any]:
            return await asyncio.gather(*(call() for call in calls))

        self._known = None
        try:
            return asyncio.run_coroutine_threadsafe(together(), self._loop).result(self._timeout)
        except TimeoutError:
            raise RequestError("a call of the engine", None, "no answer came") from None
        except Exception as error:  # vLLM hands on its workers' errors as plain exceptions
            raise RequestError("a call of the engine", 500, str(error)) from None
