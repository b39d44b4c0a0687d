"""Publishes verl's saves, for the trainer modes that ignore the backend."""

import logging
from pathlib import Path
from typing import Any, cast

from pulse_cli.checkpoints.casting import check_cast
from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.formats.errors import ConflictError, HeldError, PulseError, RefusedError, SetupError
from pulse_cli.plugins.verl_settings import OF_EVERY_WRITER, cast_for, showing_hints, url_and_options
from pulse_cli.replicas.version_writer import Rewind
from pulse_cli.streams.stream import opened_stream
from pulse_cli.sync.options import PushOptions
from pulse_cli.sync.push import PushSetup
from pulse_cli.waiting import may_pass

log = logging.getLogger("pulse")


class PublishSaves:
    """A `trainer.checkpoint_callback_class` that pushes the actor of each save as a Hugging Face model.

    Its options are those under `checkpoint_engine.engine_kwargs.pulse`. Training waits for the push, since verl may
    delete the save later. It goes on past a refused step, a hold and an outage, but raises if the last step is lost.
    """

    def __init__(self, config: Any) -> None:
        self.config, rollout = config, config.actor_rollout_ref.rollout
        with showing_hints():
            _check_saves_come(config)
            given = rollout.checkpoint_engine.engine_kwargs.get("pulse", {})
            self._url, own = url_and_options(given, (*OF_EVERY_WRITER, "files"))
            options = cast(PushOptions, {"as_model": True, "cast": cast_for(rollout)} | own)
            check_cast(options["cast"], as_globs(options.get("keep", ())))
            self._setup = PushSetup(self._url, options)
            self._rewind = Rewind.asked(self._setup.rewind) or (Rewind.RESTART if _resumes(config) else Rewind.NO)
            with opened_stream(self._url, options.get("storage_options")) as stream:
                if (head := stream.head()) and head.step >= config.trainer.save_freq and not self._rewind:
                    raise ConflictError(
                        f"this run starts afresh, but {stream.url} is at step {head.step}",
                        hint="choose another URL, or set rewind=True beside it",
                    )

    def on_save(self, trainer: Any, global_step: int, checkpoint_dir: str, **_: Any) -> None:
        with showing_hints():
            try:
                self._push(Path(checkpoint_dir, "actor"), global_step)
            except PulseError as error:
                is_last = global_step >= trainer.total_training_steps
                may_go_on = not is_last and (isinstance(error, RefusedError) or may_pass(error))
                if not may_go_on and not isinstance(error, HeldError):  # a hold is the operator's will
                    raise
                log.warning("training goes on without publishing step %d: %s", global_step, error)

    def _push(self, save: Path, step: int) -> None:
        with self._setup.locator() as locate, self._setup.publisher() as publisher:
            target, _ = self._setup.reader(locate).open(locate(save))
            published = publisher.publish(target, step, self._rewind)
            self._rewind = Rewind.NO
            published.result_anyway()


def _resumes(config: Any) -> bool:
    trainer = config.trainer
    if trainer.resume_mode == "auto":
        return Path(trainer.default_local_dir, "latest_checkpointed_iteration.txt").exists()
    return bool(trainer.resume_mode == "resume_path")


def _check_saves_come(config: Any) -> None:
    if config.actor_rollout_ref.rollout.checkpoint_engine.backend == "pulse":
        raise SetupError("the backend pulse publishes every sync already", hint="leave out the callback")
    if config.trainer.save_freq <= 0:
        raise SetupError("verl saves nothing, so nothing would be published", hint="set trainer.save_freq")
    if config.actor_rollout_ref.actor.get("checkpoint", {}).get("async_save", False):
        raise SetupError(
            "with async_save, verl calls back before a save is written",
            hint="let `pulse push` watch the saves, in place of the callback",
        )
