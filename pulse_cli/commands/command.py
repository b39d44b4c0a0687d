"""Commands that keep from typer the values that need no converting.

typer imports pydantic to convert any value at all, which takes longer than the rest of pulse's start.
A fraction or a choice that is given still goes to typer, and so does everything that is wrong.
"""

import re
from enum import StrEnum
from functools import partial
from typing import Any, get_type_hints

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _sparing(super().get_params(ctx), self)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _sparing(super().get_params(ctx), self)


def _sparing(parameters: list[Any], command: Command | Group) -> list[Any]:
    if fresh := [parameter for parameter in parameters if "process_value" not in vars(parameter)]:
        hints = get_type_hints(command.callback)
        for parameter in fresh:
            parameter.process_value = partial(_processed, parameter, hints.get(parameter.name))
    return parameters


def _processed(parameter: Any, hint: Any, context: Any, value: Any) -> Any:
    if hint in (int, int | None) and _is_count_in_range(parameter, value):
        value = int(value)
    elif not _is_final(parameter, hint, value):
        return type(parameter).process_value(parameter, context, value)
    if value is None and parameter.multiple:
        value = ()
    return parameter.callback(context, parameter, value) if parameter.callback else value


def _is_count_in_range(parameter: Any, value: Any) -> bool:
    if not re.fullmatch("[0-9]{1,18}", str(value)) or not hasattr(parameter, "min"):  # older typers keep it elsewhere
        return False
    return bool((parameter.min or 0) <= int(value) and parameter.max is None)


def _is_final(parameter: Any, hint: Any, value: Any) -> bool:
    if value is None:
        return not parameter.required
    if hint in (str, str | None):
        return isinstance(value, str)
    if hint in (list[str], list[str] | None):
        return isinstance(value, list | tuple) and len(value) > 0
    return isinstance(value, StrEnum)  # a default; what is typed is a plain string
