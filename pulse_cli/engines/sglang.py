"""SGLang's routes."""

from pulse_cli.engines.server import Condition, Server
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import PulseError


class Sglang(Server):
    """Its `in_place` pause is left out: with it the cache cannot be flushed, and a failure is ambiguous."""

    modes, survives_a_failed_reload = ("retract", "abort"), True

    def condition(self) -> Condition:
        info = self._client.get("/model_info")
        return Condition(str(info.get("weight_version")), info.get("model_path"), None)

    def start_folder(self) -> str | None:
        return self._client.get("/server_info").get("model_path")

    def check_can_load(self, update: Update) -> None:
        pass

    def pause(self) -> None:
        self._client.post("/pause_generation", {"mode": self._mode}, self._timeout, as_admin=True)

    def reload(self, update: Update) -> None:
        request = {"model_path": str(update.path), "weight_version": str(update.identity.number), "flush_cache": True}
        answer = self._client.post("/update_weights_from_disk", request, self._timeout, as_admin=True)
        if not answer.get("success"):
            raise PulseError("/update_weights_from_disk failed", detail=str(answer.get("message")))

    def set_label(self, label: str) -> None:
        self._client.post("/update_weight_version", {"new_version": label}, as_admin=True)

    def resume(self) -> None:
        self._client.post("/continue_generation", {}, as_admin=True)


class SparseSglang(Sglang):
    pass
