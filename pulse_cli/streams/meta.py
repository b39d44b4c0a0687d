"""The pairs that a publisher stores with a version, such as its reward or its commit."""

import re
from collections.abc import Mapping
from numbers import Real

from pulse_cli.formats import limits
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.saves.gate import Gate

Meta = Mapping[str, str | float]

_KEY = re.compile(r"\w[\w./-]{0,127}", re.ASCII)


def checked_meta(given: Meta | None, gate: Gate) -> dict[str, str]:
    """As a record stores them. No message quotes what has not passed the gate."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(value, str | Real) for value in given.values()):
        raise InputError(f"{option('meta')} must map keys to text or numbers", hint="give a tensor's `.item()`")
    if not all(isinstance(key, str) and _KEY.fullmatch(key) for key in given):
        raise InputError(f"a key of {option('meta')} is not valid", hint="use up to 128 letters, digits, and . _ - /")
    meta = {key: str(value) for key, value in given.items()}
    size = sum(len((key + value).encode(errors="replace")) for key, value in meta.items())
    limits.require(size, limits.META_BYTES, f"the size of {option('meta')}")
    gate.check_meta(meta)
    return meta
