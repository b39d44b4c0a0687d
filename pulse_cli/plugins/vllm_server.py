"""Follows a stream from inside vLLM's API server, and tells each client which step has answered it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from pulse_cli.engines.hook import EngineHook
from pulse_cli.engines.vllm_inside import InsideVllm
from pulse_cli.formats.errors import PulseError
from pulse_cli.plugins.vllm_start import Served, report, show_messages
from pulse_cli.stores.urls import redacted
from pulse_cli.sync.folder_update import FolderUpdater
from pulse_cli.waiting import poll

log = logging.getLogger("pulse")

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_AFTER_A_FAULT = 10.0  # seconds
_LAST_WORDS = 5.0
_steps: ContextVar[list[str] | None] = ContextVar("steps", default=None)


class Following:
    """An ASGI middleware, since vLLM starts an endpoint plug-in only if a variable names it."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._engine: Any = None
        self._server: InsideVllm | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(scope, receive, send)
        elif self._server and self._server.is_wrecked and scope["path"].endswith(("/health", "/ping")):
            await send({"type": "http.response.start", "status": 503, "headers": []})  # to vLLM it is only paused
            await send({"type": "http.response.body", "body": b"a reload has failed; restart the server"})
        elif scope["type"] == "http" and scope["method"] == "POST":
            _steps.set(steps := list[str]())
            await self._app(scope, receive, _Labelled(send, steps, self._engine.get_weight_version))
        else:
            await self._app(scope, receive, send)

    async def _live(self, scope: Message, receive: Receive, send: Send) -> None:
        show_messages()
        state = scope["app"].state
        self._engine = engine = state.engine_client
        engine.generate = partial(_noting_steps, engine.generate)
        if engine.vllm_config.parallel_config._api_process_rank > 0:  # the first API server follows for all
            while not (await engine.get_weight_version()).isdecimal():
                await asyncio.sleep(0.1)
            return await self._app(scope, receive, send)
        served: Served = state.args.pulse_served
        self._server = InsideVllm(engine, asyncio.get_running_loop(), served.settings.mode, served.dest)
        follower = _Follower(served, self._server)
        try:
            await asyncio.to_thread(follower.start)
        except (PulseError, OSError) as error:
            report(error)
            return await send({"type": "lifespan.startup.failed", "message": "pulse cannot follow the stream"})

        async def until_shutdown() -> Message:
            if (message := await receive())["type"] == "lifespan.shutdown":
                await asyncio.to_thread(follower.stop)
            return message

        await self._app(scope, until_shutdown, send)


class _Follower:
    """The follower of `pulse pull --follow --engine`, on a thread of its own."""

    def __init__(self, served: Served, server: InsideVllm) -> None:
        settings, self._served = served.settings, served
        self._hook = EngineHook(
            "vllm", lambda _: server, threading.Semaphore(), settings.audit_every, takes_changes=True
        )
        self._stop, self._open = threading.Event(), contextlib.ExitStack()

    def start(self) -> None:
        """The first reload shows where the tensors land, and that reloads are right, before a client needs one."""
        updater = self._open.enter_context(self._served.updater(self._hook))
        updater.load_what_it_has()
        self._thread = threading.Thread(target=self._follow, args=(updater,), name="pulse-follow", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(_LAST_WORDS)

    def _follow(self, updater: FolderUpdater) -> None:
        interval, attempt = self._served.settings.interval, partial(updater.follow_once, self._served.step)
        with self._open, updater.reporting(interval):
            while not self._stop.is_set():
                try:
                    for result in poll(
                        partial(updater.monitor.attempt, attempt), interval, self._stop, updater.tend_hooks
                    ):
                        log.info("pulse: step %d, %s", result.step, "; ".join(map(str, result.engines)) or "no news")
                        if updater.cached:
                            updater.cached.renew_cache()
                except Exception as error:  # a command would end here, but the server has a good version to serve
                    updater.monitor.problem = updater.monitor.problem or redacted(f"{type(error).__name__}: {error}")
                    report(error)
                    self._stop.wait(_AFTER_A_FAULT)


async def _noting_steps(generate: Callable[..., AsyncIterator[Any]], *given: Any, **options: Any) -> AsyncIterator[Any]:
    """The engine itself marks each token with the label of the weights that sampled it."""
    steps = _steps.get()
    async with contextlib.aclosing(generate(*given, **options)) as outputs:  # type: ignore[type-var]
        async for output in outputs:
            if steps is not None:
                steps += [span.version for one in output.outputs for span in one.weight_versions or ()]
            yield output


class _Labelled:
    """Sends a response with its steps. A stream's header leaves before its tokens, so a comment follows them."""

    def __init__(self, send: Send, steps: list[str], label: Callable[[], Awaitable[str]]) -> None:
        self._send, self._steps, self._label, self._is_stream = send, steps, label, False

    async def __call__(self, message: Message) -> None:
        steps = ",".join(dict.fromkeys(self._steps)).encode()
        if message["type"] == "http.response.start":
            self._is_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
            if self._is_stream:
                steps = (await self._label()).encode()
            message = message | {"headers": [*message["headers"], (b"x-pulse-step", steps)]} if steps else message
        elif self._is_stream and steps and not message.get("more_body"):
            message = message | {"body": message.get("body", b"") + b": x-pulse-step %b\n\n" % steps}
        await self._send(message)
