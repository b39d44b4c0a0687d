"""Spares each step the planning that the step before has done."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

R = TypeVar("R")


class Last(Generic[R]):
    """A function that remembers its last call. The arguments need no hash, and must not be changed afterwards."""

    def __init__(self, function: Callable[..., R]) -> None:
        self._function = function
        self._call: tuple[tuple[Any, ...], R] | None = None

    def __call__(self, *arguments: object) -> R:
        if self._call is None or self._call[0] != arguments:
            self._call = arguments, self._function(*arguments)
        return self._call[1]
