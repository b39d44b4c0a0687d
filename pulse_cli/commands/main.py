"""The `pulse` command."""

import gc
import importlib
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Annotated, Any

import typer

import pulse_cli
from pulse_cli.commands.command import Command, Group
from pulse_cli.commands.output import Output, reporting
from pulse_cli.commands.signals import INTERRUPTED, watchdog
from pulse_cli.formats.errors import InputError

# The commands by job, in the order of the help, each with its module.
_JOBS = {
    "Make and apply patches": {
        **dict.fromkeys(["diff", "apply", "export", "inspect", "verify"], "patches"),
        "stats": "stats",
    },
    "Stream a model to workers": {"push": "sync", "pull": "sync", "mirror": "sync", "log": "streams"},
    "Run a fleet": dict.fromkeys(["status", "workers", "tag", "rollback", "resume"], "fleet"),
    "Train over slow links": dict.fromkeys(
        ["loco-init", "loco-pull", "loco-push", "loco-merge", "loco-status", "loco-set"], "loco"
    ),
    "Keep house": dict.fromkeys(["prune", "cache", "keygen", "rekey"], "streams"),
}
_HOMES = {name: module for commands in _JOBS.values() for name, module in commands.items()}


class _ByJob(Group):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _HOMES))
        for job, names in _JOBS.items():
            commands = {name: command for name in names if (command := self.get_command(ctx, name))}
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), own.get_short_help_str(90)) for name, own in commands.items()])


def _app_with(names: Iterable[str]) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    # Plain help starts in half the time of rich's, and leaves the examples ready to copy.
    app = typer.Typer(cls=_ByJob, rich_markup_mode=None, context_settings=settings)
    app.callback(invoke_without_command=True)(pulse)
    for name in names:
        module = importlib.import_module(f"pulse_cli.commands.{_HOMES[name]}")
        app.command(name, cls=Command)(getattr(module, name.replace("-", "_")))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command, so it is made only for those who ask."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app_with(_HOMES)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        with reporting(as_json=False, quiet=False):
            name = pulse_cli.kernel_name()
        remark = "; the slow path, without the C kernels" if name == "numpy" else ""
        print(f"pulse {pulse_cli.__version__} (kernel: {name}{remark})")
        raise typer.Exit


def pulse(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and the kernel.")
    ] = False,
) -> None:
    """Tiny, bit-exact patches between model checkpoints, and streams of them.

    \b
    Exit codes: 0 done, 1 other failure, 2 usage or unusable input,
    3 wrong base, 4 damaged data, 5 conflict, 7 timed out,
    6 store unreachable or access denied, 130 interrupted.
    """
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(InputError.exit_code)


def run() -> None:
    watchdog.start()
    gc.set_threshold(10_000_000)  # each collection walks the objects of every tensor, and finds no garbage
    if not sys.warnoptions:  # what libraries tell their developers would make cron send mail
        warnings.simplefilter("ignore")
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    try:
        app = _app_with(_HOMES.keys() & sys.argv[1:2] or _HOMES)  # typer prepares every command that it knows
        sys.exit(app(prog_name="pulse", standalone_mode=False))
    except KeyboardInterrupt:  # before or after the command itself
        sys.exit(INTERRUPTED)
    except Exception as error:
        # typer has moved its usage errors between modules, but they all have this method.
        if not (describe := getattr(error, "format_message", None)):
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "pulse")
        Output("--json" in sys.argv, False).error(
            InputError(_without_values(describe()), hint=f"see `{command} --help`")
        )
        sys.exit(InputError.exit_code)
    finally:
        gc.freeze()  # spares the collections of Python's shutdown


def _without_values(message: str) -> str:
    """A stray KEY=VALUE was meant for --storage-option, and may be a secret."""
    return re.sub(r"(?<=\w)=[^\s)]+", "=...", message).replace("Value error, ", "")
