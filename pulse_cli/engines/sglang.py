"""SGLang's routes. Those that change anything need `--admin-api-key` on the server."""

import base64
import contextlib
import json
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from pulse_cli.engines.client import QUICK, RequestError
from pulse_cli.engines.server import Condition, Server
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import PulseError

LOADER = "pulse_cli.engines.sglang_worker.load"
QUESTION = "pulse:"  # starts a name that is meant for pulse's loader, and is no parameter's

_LOAD_TIMES = re.compile(r"^sglang:weight_load_duration_seconds\{.*$", re.MULTILINE)
_NOTHING_WAS_READ = "Failed to get weights iterator"
_EMPTY_FOLDER = "Cannot find any model weights"


class Sglang(Server):
    """Its `in_place` pause is left out: with it the cache cannot be flushed, and a failure is ambiguous.

    Its life is the time that each phase of its start took. Its mark is the folder of the last reload and, with
    `--enable-metrics`, the time that the last load of each kind took.
    """

    modes, survives_a_failed_reload = ("retract", "abort"), True

    def condition(self) -> Condition:
        model, settings = self._get("/model_info"), self._get("/server_info")
        life = _digest(settings["startup_time"]) if settings.get("startup_time") else None
        mark, marks_every_load = self._mark(model, settings)
        label = str(model.get("weight_version"))
        return Condition(label, mark, life, is_paused=self._is_paused(), marks_every_load=marks_every_load)

    def start_folder(self) -> str | None:
        return self._get("/server_info").get("model_path") or ""

    def check_can_load(self, update: Update) -> None:
        """Asked to load an empty folder, the server tells whether it is empty or absent, and loads nothing.

        That waits for the running requests, so a server that has already loaded a version from DEST is not asked.
        """
        model = self._get("/model_info")
        if str(model.get("weight_version")).isdecimal() and Path(model["model_path"]).is_relative_to(update.dest):
            return
        with tempfile.TemporaryDirectory(dir=update.hooks.absolute()) as empty:
            try:
                self._post("/update_weights_from_disk", {"model_path": empty})
            except RequestError as error:
                if _NOTHING_WAS_READ not in str(error):
                    raise
                if _EMPTY_FOLDER not in str(error):
                    raise self._cannot_see(update) from None

    def pause(self) -> None:
        self._post("/pause_generation", {"mode": self._mode})

    def reload(self, update: Update) -> None:
        try:
            self._post("/update_weights_from_disk", {"model_path": str(update.path), "flush_cache": True})
        except RequestError as error:
            # Only the first rank answers, so those on other machines may have loaded the version.
            if _NOTHING_WAS_READ in str(error) and self._get("/server_info").get("nnodes") == 1:
                error.was_turned_away = True
            raise

    def set_label(self, label: str) -> None:
        # By default it would abort the requests that the pause has kept.
        self._post("/update_weight_version", {"new_version": label, "abort_all_requests": False}, QUICK)

    def resume(self) -> None:
        self._post("/continue_generation", {}, QUICK)

    def _mark(self, model: dict[str, Any], settings: dict[str, Any]) -> tuple[str, bool]:
        """Also gives whether every load changes it."""
        has_metrics = bool(settings.get("enable_metrics"))
        load_times = sorted(_LOAD_TIMES.findall(self._client.text("GET", "/metrics/"))) if has_metrics else []
        return _digest([model.get("model_path"), load_times]), has_metrics

    def _is_paused(self) -> bool:
        try:
            self._client.text("GET", "/ready")
        except RequestError as error:
            if error.status not in (404, 503):  # older releases lack the route
                raise
            return error.status == 503
        return False

    def _get(self, route: str) -> dict[str, Any]:
        try:
            return self._client.get(route)
        except RequestError as error:
            if error.status == 401:
                error.detail = f"{error.detail}; put the server's --api-key in PULSE_ENGINE_KEY"
            raise

    def _post(self, route: str, body: dict[str, Any], timeout: float | None = None) -> Any:
        try:
            return self._client.call("POST", route, body, timeout or self._timeout, as_admin=True)
        except RequestError as error:
            if error.status in (401, 403):
                advice = "SGLang must be started with --admin-api-key, and that key be in PULSE_ENGINE_ADMIN_KEY"
                error.detail = f"{error.detail}; {advice}"
            raise


class SparseSglang(Sglang):
    """A server that has `sglang_worker.load` as a custom weight loader. Its mark is the digest that the ranks hold.

    A loader can give no answer, and is only called once no request runs. So orders that write go to the loader,
    and questions go through `/get_weights_by_name`, which the loader answers once it has had its first order.
    """

    serves_while_it_prepares = False  # its scheduler answers a question between two steps

    def check_can_load(self, update: Update) -> None:
        if (answers := self._ask("sees", update)) is None:
            super().check_can_load(update)
        elif not all(answers):
            raise self._cannot_see(update)

    def prepare(self, update: Update) -> str | None:
        if (reasons := self._ask("prepare", update)) is None:
            return "the server's weights were not loaded by pulse"
        return next(filter(None, reasons), None)

    def commit(self, update: Update) -> str | None:
        return self._order("commit", update)

    def reload(self, update: Update) -> None:
        self._order("reload", update)

    def own_mark(self, update: Update) -> str:
        return update.digest

    def checksums(self) -> dict[str, Any]:
        ranks = self._post("/weights_checker", {"action": "checksum", "selector": "target"}).get("ranks", [])
        return {
            f"{name} on rank {number}": checksum
            for number, rank in enumerate(ranks)
            for name, checksum in rank["checksums"].items()
        }

    def _mark(self, model: dict[str, Any], settings: dict[str, Any]) -> tuple[str, bool]:
        if LOADER not in (settings.get("custom_weight_loader") or []):  # to name an unknown one would kill the server
            raise PulseError(
                "the server lacks pulse's weight loader", detail=f"start it with --custom-weight-loader {LOADER}"
            )
        for size in ("dp_size", "pp_size"):
            if settings.get(size, 1) > 1:
                raise PulseError(f"sglang-sparse cannot update a server with a {size} above 1", detail="use sglang")
        return " ".join(sorted(set(map(str, self._ask("digest") or [None])))), True

    def _ask(self, question: str, update: Update | None = None) -> list[Any] | None:
        """Each rank's answer, or None if the loader is not there yet."""
        request = {"name": QUESTION + _message(question, update)}
        try:
            numbers = self._post("/get_weights_by_name", request, None if update else QUICK)
        except RequestError as error:
            if error.status == 400:
                return None
            raise
        return list(json.loads(bytes(map(int, numbers))))

    def _order(self, order: str, update: Update) -> str | None:
        """Gives the reason if a rank had to reload instead."""
        payloads = [payload(_message(order, update))] * self._get("/server_info")["tp_size"]
        request = {"serialized_named_tensors": payloads, "load_format": LOADER, "selector": "target"}
        self._begin_session()
        try:
            self._post("/update_weights_from_tensor", request | {"flush_cache": True})
        except RequestError as error:
            if error.status:  # or the server is still at work, and the next session ends this one
                with contextlib.suppress(RequestError):
                    self._post("/end_weight_update", {})
            raise
        self._post("/end_weight_update", {})
        outcomes = self._ask("outcome", update) or [{"error": "the worker cannot be asked how its load has ended"}]
        if error_text := next(filter(None, (outcome["error"] for outcome in outcomes)), None):
            raise PulseError(f"version {update.identity.number} could not be loaded", detail=error_text)
        return next(filter(None, (outcome["reason"] for outcome in outcomes)), None)

    def _begin_session(self) -> None:
        try:
            self._post("/begin_weight_update", {"selector": "target"})
        except RequestError as error:
            if "already open" not in str(error):  # a killed follower leaves its session open
                error.was_turned_away |= error.status == 400
                raise
            self._post("/end_weight_update", {})
            self._post("/begin_weight_update", {"selector": "target"})


def payload(name: str) -> str:
    """A pickle of `[(name, torch.Tensor())]` in base64. It is put together here, since a follower needs no torch."""
    text = name.encode()
    string = pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
    tensor = pickle.GLOBAL + b"torch\nTensor\n" + pickle.EMPTY_TUPLE + pickle.REDUCE
    pairs = pickle.EMPTY_LIST + string + tensor + pickle.TUPLE2 + pickle.APPEND
    return base64.b64encode(pickle.PROTO + b"\x02" + pairs + pickle.STOP).decode()


def _message(verb: str, update: Update | None) -> str:
    version = {"folder": str(update.path), "digest": update.digest, "changes": str(update.changes)} if update else {}
    return json.dumps({"verb": verb, **version})


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
