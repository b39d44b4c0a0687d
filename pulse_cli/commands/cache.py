from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import size, table

if TYPE_CHECKING:
    from pulse_cli import CacheInfo


def cache(
    url: Annotated[str | None, Argument(metavar="[URL]", help="Only what is kept of this stream or run.")] = None,
    clear: Annotated[bool, Option("--clear", help="Delete the copies that are not in use.")] = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """List or clear this machine's copies of streams and runs.

    \b
    Example:
      pulse cache s3://bucket/policy --clear
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.cache(url, clear=clear)
        output.result(result, lambda: _lines(result, clear))


def _lines(result: "CacheInfo", was_cleared: bool) -> list[str]:
    rows = [
        [entry.url or f"unknown, in {entry.path}", entry.purpose, entry.last_used, size(entry.bytes)]
        for entry in result.entries
    ]
    lines = table(["URL", "purpose", "last used", "size"], rows, left=3) if rows else []
    listed = size(sum(entry.bytes for entry in result.entries))
    if not was_cleared:
        return [*lines, f"{listed} in {result.path}, whose limit is {size(result.limit_bytes)}"]
    cleared = f"cleared {size(sum(entry.bytes for entry in result.cleared))} from {result.path}"
    return [*lines, f"{cleared}; {listed} are in use, and stay" if rows else cleared]
