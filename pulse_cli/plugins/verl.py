"""verl's entry point. Every `import verl` loads it, so it imports nothing until verl has imported what it extends."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["PublishSaves"]  # noqa: F822


def __getattr__(name: str) -> Any:
    if name != "PublishSaves":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pulse_cli.plugins.verl_saves import PublishSaves

    return PublishSaves


class _AfterImport:
    """A finder that leaves the finding to the others, and calls `then` with a module once that has run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def arm(self) -> None:
        if self._name in sys.modules:
            self._then(sys.modules[self._name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_extend(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # an archive's loader serves many modules
                    self._then(module)

            spec.loader.exec_module = run_and_extend  # type: ignore[method-assign]
        return spec


def _register_backend(engines: Any) -> None:
    from pulse_cli.plugins.verl_engine import PulseCheckpointEngine

    engines.CheckpointEngineRegistry.register("pulse")(PulseCheckpointEngine)


def _guard_trainers(callbacks: Any) -> None:
    """Every trainer begins by building its callback, and nothing else shows a plug-in the whole config."""
    from pulse_cli.plugins.verl_settings import check_backend_is_used

    build: Any = getattr(callbacks, "build_checkpoint_callback", None)

    def build_checkpoint_callback(config: Any, *others: Any, **options: Any) -> Any:
        check_backend_is_used(config)
        return build(config, *others, **options)

    if build:
        callbacks.build_checkpoint_callback = build_checkpoint_callback


_AfterImport("verl.checkpoint_engine", _register_backend).arm()
_AfterImport("verl.trainer.ppo.checkpoint_callback", _guard_trainers).arm()
