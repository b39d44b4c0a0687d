"""Messages name an option as its reader would type it: a keyword argument in Python, a flag in a shell."""

import contextlib
from collections.abc import Iterator, Sequence

_FLAGS = {
    "storage_options": "storage-option",
    "publish_options": "publish-option",
    "engines": "engine",
    "allow_files": "allow-file",
    "allow_secrets": "allow-secret",
    "trainer_keys": "trainer-key",
}
_MOST_NAMES = 4
_in_shell = False  # of the whole process, since messages are made on any thread


def option(name: str, value: object = None) -> str:
    """`option("cast", "bf16")` is `cast='bf16'`, or `--cast bf16`. Without a value it is only named."""
    if not _in_shell:
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = ("--no-" if value is False else "--") + _FLAGS.get(name, name.replace("_", "-"))
    if isinstance(value, dict):
        return " ".join(f"{flag} {key}={str(inner).lower()}" for key, inner in value.items())
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


def some_of(names: Sequence[str], total: int | None = None) -> str:
    """The first few names. `total` counts those too that are not given."""
    shown = names[:_MOST_NAMES]
    more = (total or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    global _in_shell
    before, _in_shell = _in_shell, True
    try:
        yield
    finally:
        _in_shell = before
