"""What a running server cannot change about its model: the tensors' shapes, and the config that it was built from."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import xxhash

from pulse_cli import disk, staging
from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.checkpoints.listing import Selection, matches
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.checkpoints.training_state import TRAINING_STATE
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED, parse_json, typed
from pulse_cli.inputs.side_files import FOR_SERVING

_HARMLESS_KEYS = re.compile(
    r"_.*|transformers.*|(torch_)?dtype|use_cache|auto_map|task_specific_params|id2label|label2id|.*dropout.*|.*pdrop"
    r"|initializer_range|(pad|bos|eos)_token_id|gradient_checkpointing|output_(attentions|hidden_states|router_logits)|return_dict"
    r"|router_aux_loss_coef|unsloth.*"
)
_ROPE_GROUPS = ("rope_parameters", "rope_scaling")  # transformers 5 gathers in the first what 4 had in several places
_NEVER_IMPLIED = ("rope_type", "rope_theta", "quant_method")
_IMPLIED = {"rope_type": "default", "rope_theta": 10_000}
_REBUILT_TENSORS = (".inv_freq", ".attn.masked_bias", ".attn.bias", ".position_ids")  # older saves hold them


@dataclass(frozen=True)
class Outline:
    shapes: dict[str, tuple[int, ...]]
    config: dict[str, Any]
    side_files: dict[str, str] = field(default_factory=dict)  # the hashes of the tokenizer's files and the like

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Raises InputError."""
        checkpoint = open_checkpoint(folder, Selection(unasked=TRAINING_STATE))
        in_top_files = (segment.spec for path, segment in checkpoint.segments() if "/" not in path)
        shapes = {spec.name: spec.shape for spec in in_top_files if spec.is_tensor}
        names = [path for path in checkpoint.files if matches(path.partition("/")[0], FOR_SERVING)]
        side_files = {name: xxhash.xxh3_64_hexdigest((folder / name).read_bytes()) for name in names}
        try:
            return cls(shapes, typed(parse_json((folder / CONFIG).read_bytes()), dict), side_files)
        except FileNotFoundError:
            return cls(shapes, {}, side_files)
        except MALFORMED as error:
            raise InputError(f"{folder / CONFIG} is malformed", detail=str(error)) from None

    def misfits(self, served: "Outline") -> list[str]:
        """How it differs from the outline of the served model, in ways that a reload would ignore or die of."""
        return [] if self == served else [*self._config_misfits(served), *self._tensor_misfits(served)]

    def _tensor_misfits(self, served: "Outline") -> Iterator[str]:
        is_tied = self.config.get("tie_word_embeddings", True)
        for name in served.shapes | self.shapes:
            old, new = served.shapes.get(name), self.shapes.get(name)
            is_optional = name.endswith(_REBUILT_TENSORS) or (is_tied and name == "lm_head.weight")
            if old is not None and new is not None and old != new:
                yield f"{name} has the shape {list(new)} and not {list(old)}"
            elif old != new and not is_optional:
                yield f"{name} is {'missing' if new is None else 'new'}"

    def _config_misfits(self, served: "Outline") -> Iterator[str]:
        if not self.config or not served.config:
            return
        old, new = _settings(served.config), _settings(self.config)
        # Another release of transformers spells out other defaults.
        has_same_writer = served.config.get("transformers_version") == self.config.get("transformers_version")
        for key in old | new:
            is_comparable = has_same_writer or (key in old and key in new) or key.endswith(_NEVER_IMPLIED)
            if is_comparable and old.get(key) != new.get(key):
                yield f"{key} in {CONFIG} is {_shown(new.get(key))} and not {_shown(old.get(key))}"


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The keys that may change the computation, flat, and spelled the same by every release of transformers."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if value is None or _HARMLESS_KEYS.fullmatch(key) or _IMPLIED.get(key) == value:
            continue
        if not isinstance(value, dict):
            settings[prefix + key] = value
        elif key in _ROPE_GROUPS:
            settings |= _settings({"rope_type" if k == "type" else k: v for k, v in value.items()}, prefix)
        else:
            settings |= _settings(value, f"{prefix}{key}.")
    return settings


def _shown(value: object) -> str:
    return "unset" if value is None else f"{value!r:.60}"


def read_outline(record: Path) -> Outline | None:
    """That of the served model. It lies beside the hook's record, since it is large and seldom changes."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(record.with_suffix(".outline").read_bytes(), type=Outline)
    return None


def write_outline(record: Path, outline: Outline | None) -> None:
    if outline:
        staging.replace_file(record.with_suffix(".outline"), msgspec.json.encode(outline))
    else:
        disk.remove(record.with_suffix(".outline"))
