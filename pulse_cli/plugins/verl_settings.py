"""What pulse reads of verl's config."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pulse_cli.formats.errors import PulseError, SetupError

SECTION = "actor_rollout_ref.rollout.checkpoint_engine"
CALLBACK = "trainer.checkpoint_callback_class=pulse_cli.plugins.verl.PublishSaves"

OF_EVERY_WRITER = (
    *("rewind", "cast", "keep", "base", "anchor_every", "sign_key", "storage_options", "threads"),
    *("allow_files", "allow_secrets", "allow_missing", "allow_nan", "refuse_nan"),
)

_IGNORING_MODES = ("sync", "colocate_async")
_CASTS = {"bfloat16": "bf16", "bf16": "bf16"}  # by the rollout's dtype; any other gets the trainer's own bits


@contextlib.contextmanager
def showing_hints() -> Iterator[None]:
    """verl shows an error as a traceback, which has its notes but not its hint."""
    try:
        yield
    except PulseError as error:
        if error.hint and (note := f"hint: {error.hint}") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


def url_and_options(given: Mapping[str, Any], known: Collection[str]) -> tuple[str, dict[str, Any]]:
    from omegaconf import OmegaConf

    options = {
        name: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for name, value in given.items()
    }
    if not isinstance(url := options.pop("url", None), str) or not url:
        raise SetupError("pulse needs the URL of a stream", hint=f"add +{SECTION}.engine_kwargs.pulse.url=URL")
    if unknown := options.keys() - known:
        raise SetupError(f"engine_kwargs.pulse has no option {min(unknown)}", hint=f"it has {', '.join(sorted(known))}")
    return url, options


def cast_for(rollout: Any) -> str | None:
    """Rounding to BF16 loses nothing only where the rollouts would round so themselves."""
    return _CASTS.get(rollout.dtype)


def check_backend_is_used(config: Any) -> None:
    from omegaconf import OmegaConf

    mode = OmegaConf.select(config, "trainer.v1.trainer_mode")
    if OmegaConf.select(config, f"{SECTION}.backend") == "pulse" and mode in _IGNORING_MODES:
        with showing_hints():
            raise SetupError(
                f"verl's trainer mode {mode} ignores checkpoint_engine.backend=pulse, so nothing would be published",
                hint=f"set trainer.v1.trainer_mode=separate_async, or else {CALLBACK} in place of the backend",
            )
