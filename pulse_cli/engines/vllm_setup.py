"""Which ways of running vLLM would leave other weights than a version's in use, or stale state beside them."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from pulse_cli.formats.errors import PulseError

_DRAFTS_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix", "custom_class")
_DERIVING_MODELS = ("deepseek_v4", "deepseek_v41", "kimi_k3", "kimi_linear", "dots3_note")
_RELOADS_RUN_HOOKS, _RELOADS_THE_DRAFT = (0, 34), (0, 36)
# They only hand on a running request's cache, or keep one for this server alone, which the pause clears.
_SOUND_CONNECTORS = re.compile(r"(Nixl|Mooncake)(Pull|Push)?Connector|(MoRIIO|Offloading|SimpleCPUOffload)Connector")
_SPARSE = "use the kind vllm-sparse, whose workers renew it"


class Setup(NamedTuple):
    """`config` is a `VllmConfig`, or its JSON."""

    config: Any
    version: str

    def get(self, path: str) -> Any:
        return _value_at(self.config, path)

    @property
    def has_draft_in_the_checkpoint(self) -> bool:
        method, draft = self.get("speculative_config.method"), self.get("speculative_config.draft_model_config.model")
        is_same = "mtp" in str(method) or draft == self.get("model_config.model")
        return method is not None and method not in _DRAFTS_WITHOUT_WEIGHTS and is_same

    def check(self) -> None:
        if self.get("parallel_config.enable_eplb"):
            detail = "it moves experts between slots, and even a full reload fills the slots of the start"
            raise PulseError("no update is right under --enable-eplb", detail=detail)
        if self.has_draft_in_the_checkpoint and self._is_before(_RELOADS_THE_DRAFT):
            detail = "upgrade to vLLM 0.36, or serve without --speculative-config"
            raise PulseError(f"vLLM {self.version} would keep the old weights in its draft model", detail=detail)
        if name := next(_lasting_caches(self.get("kv_transfer_config")), self.get("ec_transfer_config.ec_connector")):
            detail = "answers would build on what old weights have computed; serve without it"
            raise PulseError(f"the cache of {name} may outlast an update", detail=detail)

    def check_reloads_by_itself(self, model: Mapping[str, Any]) -> None:
        """For a server without pulse's workers, which find such state by themselves. `model` is a `config.json`."""
        kind = model.get("model_type")
        if kind in _DERIVING_MODELS and self._is_before(_RELOADS_RUN_HOOKS):
            raise PulseError(
                f"a reload of vLLM {self.version} skips what a {kind} derives from its weights", detail=_SPARSE
            )
        is_repacked = model.get("tie_word_embeddings", True) or any(key.endswith("experts") for key in model)
        is_as_it_comes = not self.get("parallel_config.worker_extension_cls")
        if self.get("device_config.device_type") == "cpu" and is_as_it_comes and is_repacked:
            raise PulseError("on the CPU, a reload of vLLM does not repack a tied head or experts", detail=_SPARSE)

    def _is_before(self, release: tuple[int, int]) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2])) < release


def _lasting_caches(transfer: Any) -> Iterator[str]:
    """vLLM takes a connector that cannot clear its cache for one that has, and other servers refill a shared one."""
    get = partial(_value_at, transfer)
    if (name := get("kv_connector")) == "MultiConnector":
        for part in get("kv_connector_extra_config.connectors") or ():
            yield from _lasting_caches(part)
    elif name and (not _SOUND_CONNECTORS.fullmatch(name) or get("kv_connector_extra_config.secondary_tiers")):
        yield name


def _value_at(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return config
