"""The config of a model or an adapter, which is read whole and so has a limit."""

import codecs
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.formats import limits
from pulse_cli.formats.fields import MALFORMED, parse_json, typed

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

# Adapters' initialisations that alter the base. PEFT repeats the first kind exactly; the second draws on chance
# or on data.
_REPEATABLE, UNREPEATABLE = ("pissa", "olora", "loftq"), ("pissa_niter", "corda", "astra", "lora_ga")


def config_text(checkpoint: Checkpoint, folder: str = "", name: str = CONFIG) -> bytes:
    """Empty if the folder has no config. Raises InputError if it is past the limit."""
    path = posixpath.join(folder, name)
    segments = checkpoint.files.get(path, [])
    size = sum(segment.spec.size for segment in segments)
    limits.require(size, limits.CONFIG_BYTES, f"the size of {checkpoint.shown(path)}")
    return b"".join(read_all(segment.content) for segment in segments)


def config_of(checkpoint: Checkpoint, folder: str = "", name: str = CONFIG) -> dict[str, Any]:
    """Empty if the config is absent or malformed. Raises InputError if it is past the limit."""
    return parsed_config(config_text(checkpoint, folder, name))


def parsed_config(text: bytes) -> dict[str, Any]:
    """Empty if it is malformed."""
    try:
        return typed(parse_json(text.removeprefix(codecs.BOM_UTF8), limits.CONFIG_VALUES), dict)
    except MALFORMED:
        return {}


def base_alteration(config: Mapping[str, Any]) -> str | None:
    """What an adapter with this config has done to the base."""
    name = str(config.get("init_lora_weights")).lower()
    if name == "loftq":
        return f"loftq with {json.dumps(config.get('loftq_config'), sort_keys=True)}"
    return name if name.startswith(_REPEATABLE + UNREPEATABLE) else None
