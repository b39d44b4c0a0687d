"""OpenSSH's config files, in a form that asyncssh reads as OpenSSH would."""

import contextlib
import glob
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pulse_cli.checkpoints.reading import StrPath

_QUOTED_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|(\s#.*)""")
_SETTING = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(.*)")
_COMMANDS = ("proxycommand", "remotecommand", "localcommand", "knownhostscommand")  # their lines go to a shell
_DEEPEST_INCLUDE = 16


@contextlib.contextmanager
def readable_config(given: StrPath | Sequence[StrPath] | None) -> Iterator[list[Path]]:
    """The files that asyncssh's option `config` names, or temporary copies of those that it would misread."""
    if given == ():
        default = Path("~/.ssh/config").expanduser()
        given = [default] if os.access(default, os.R_OK) else []
    files = [given] if isinstance(given, str | os.PathLike) else given or []
    with contextlib.ExitStack() as cleanup:
        copies = _Copies(cleanup)
        try:
            yield [copies.of(Path(file).expanduser()) for file in files]
        except ValueError as error:
            raise ValueError(copies.with_true_names(str(error))) from None


class _Copies:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._originals: dict[str, Path] = {}

    def of(self, file: Path, depth: int = 0) -> Path:
        if depth > _DEEPEST_INCLUDE:
            raise ValueError(f"{file} includes itself")
        lines = file.read_text(errors="replace").splitlines()
        mended = [self._mended(line, depth) for line in lines]
        if mended == lines:
            return file
        copy = self._cleanup.enter_context(tempfile.NamedTemporaryFile("w", prefix="pulse-ssh-"))  # noqa: SIM115
        copy.write("\n".join(mended))
        copy.flush()
        self._originals[copy.name] = file
        return Path(copy.name)

    def with_true_names(self, message: str) -> str:
        for copy, original in self._originals.items():
            message = message.replace(copy, str(original))
        return message

    def _mended(self, line: str, depth: int) -> str:
        setting = _SETTING.match(line)
        if not setting or setting[1].lower() in _COMMANDS:
            return line
        name = setting[1].lower()
        value = _QUOTED_OR_COMMENT.sub(lambda found: "" if found[1] else found[0], setting[2])
        words = mended = shlex.split(value) if name == "include" or name.endswith("knownhostsfile") else []
        if name == "include":
            included = [file for pattern in words for file in _matches(pattern)]
            copies = [self.of(file, depth + 1) for file in included]
            mended = words if copies == included else list(map(str, copies))
        elif name == "userknownhostsfile":  # asyncssh takes "none" as leave to trust any host
            mended = _existing(words) or [os.devnull]
        elif name == "globalknownhostsfile":
            mended = _existing(words)
        if mended != words:
            return f"{name} {shlex.join(mended)}" if mended else ""
        return line if value == setting[2] else f"{name} {value}"


def _matches(pattern: str) -> list[Path]:
    anchored = Path("~/.ssh").expanduser() / Path(pattern).expanduser()
    return [file for file in map(Path, sorted(glob.glob(str(anchored)))) if file.is_file()]  # noqa: PTH207


def _existing(files: list[str]) -> list[str]:
    named = [file.replace("%d", "~") for file in files if file.lower() != "none"]
    return [file for file in named if Path(file).expanduser().exists()]
