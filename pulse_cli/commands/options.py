"""Arguments and flags that mean the same in every command."""

import logging
import os
import re
import shlex
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, BadParameter, CallbackParam, Context, Option

from pulse_cli.formats.errors import InputError
from pulse_cli.stores.urls import options_from, split_selector

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
_BITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)"

storage = options_from


class Cast(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"


def seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not re.fullmatch(rf"(?:{_NUMBER}(?:ms|[smhd]))+|{_NUMBER}", text):
        raise InputError(f"{text!r} is not a duration", hint="write it as 500ms, 30s, 10m, 1h30m or 2d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(rf"{_NUMBER}(ms|[smhd]?)", text))


def required_seconds(text: str) -> float:
    return seconds(text) or 0.0


def bits_per_second(text: str) -> float:
    match = re.fullmatch(rf"{_NUMBER} ?([kKmMgG]?)(bit|bps|b|B)(?:/s)?", text)
    if not match or not float(match[1]):
        raise InputError(f"{text!r} is not a bandwidth", hint="write it as 200Mbit, 1Gbit or 50MB/s")
    return float(match[1]) * _BITS[match[2].lower()] * (8 if match[3] == "B" else 1)


def share(text: str) -> float:
    match = re.fullmatch(rf"{_NUMBER} ?(%?)", text)
    if not match or (not match[2] and float(match[1]) >= 1):
        raise InputError(f"{text!r} is not a share", hint="write it as 4% or 0.04")
    return float(f"{match[1]}e-2" if match[2] else match[1])


def by_trainer(pairs: list[str], what: str = "KEY") -> dict[str, str]:
    values = {name: value for name, _, value in (pair.partition("=") for pair in pairs) if value}
    if len(values) < len(pairs):
        raise InputError(f"give each {what.lower()} as NAME={what}, and each trainer once")
    return values


def is_given(context: Context, name: str) -> bool:
    """On the command line, and not by a variable."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def warn_if_given(context: Context, where: str, *names: str) -> None:
    """Of flags that have no effect here. They are not refused, since scripts have always been able to pass them."""
    for name in names:
        if is_given(context, name):
            logging.getLogger("pulse").warning("--%s has no effect %s", name.replace("_", "-"), where)


def warn_without_version(context: Context, *checkpoints: str | None) -> None:
    """For a command whose --trust serves only them."""
    if not any(checkpoint and split_selector(checkpoint) for checkpoint in checkpoints):
        warn_if_given(context, "without a version such as URL@41", "trust")


def refuse_together(flag: str, **others: object) -> None:
    if given := [name for name, value in others.items() if value is not None and value is not False]:
        raise InputError(f"--{given[0].replace('_', '-')} cannot go with {flag}")


def _from_variable(parameter: CallbackParam, given: list[str] | None) -> list[str] | None:
    """The words of a flag's variable, split as a shell would. Storage options add to them, and keys replace them."""
    variable = f"PULSE_{str(parameter.name).upper()}"
    try:
        words = shlex.split(os.environ.get(variable, ""))
    except ValueError:  # it may hold a secret, so it is not shown
        raise BadParameter(f"{variable} has a quote that is not closed") from None
    return [*words, *(given or ())] if parameter.name == "storage_option" else given or words


def storage_flag(help: str) -> Any:
    return Option(metavar="KEY=VALUE", callback=_from_variable, help=f"{help} It adds to $PULSE_STORAGE_OPTION.")


def sign_key_flag(help: str) -> Any:
    return Option(metavar="FILE", envvar="PULSE_SIGN_KEY", help=help)


Json = Annotated[bool, Option("--json", help="Print the result, or the error, as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]
Threads = Annotated[
    int | None,
    Option(min=1, metavar="N", envvar="PULSE_THREADS", help="How many threads compute. The default is one per CPU."),
]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
CastTo = Annotated[Cast | None, Option("--cast", case_sensitive=False, help="Use the BF16 or the block-FP8 view.")]
Keep = Annotated[list[str] | None, Option(metavar="GLOB", help="--cast leaves these tensors as they are.")]
AsModel = Annotated[bool, Option("--as-model", help="Read a trainer's save as the model folder that it stands for.")]
Files = Annotated[str | None, Option(metavar="DIR", help="The config and tokenizer for a save that has none.")]
Model = Annotated[str | None, Option(metavar="NAME", help="Which of a save's models is meant, such as actor or ema.")]
Include = Annotated[list[str] | None, Option(metavar="GLOB", help="Only these files are the checkpoint.")]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="These files are not part of the checkpoint.")]
AllowMissing = Annotated[bool, Option("--allow-missing", help="Go on although this is not one whole model.")]
AllowFile = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Send these dot-files, logs, trainers' files or linked folders too.")
]
AllowSecret = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Send these files although they seem to hold a key or a token.")
]
AllowNan = Annotated[bool, Option("--allow-nan", help="Publish weights although they have new NaN or infinity.")]
InPlace = Annotated[bool, Option("--in-place", help="Change the files themselves, which needs no room for a copy.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would happen, and change nothing.")]
Storage = Annotated[list[str] | None, storage_flag("Pass this option to the store.")]
Trust = Annotated[
    list[str] | None,
    Option(
        metavar="KEY",
        callback=_from_variable,
        help="Accept only records that this public key has signed. The default is $PULSE_TRUST.",
    ),
]
Switch = Annotated[bool, Option("--switch", help="DEST may follow another stream or run than before.")]
SignKey = Annotated[str | None, sign_key_flag("Sign the stream's records with this private key.")]
Step = Annotated[int | None, Option(min=0, metavar="N", help="Choose the latest version with this step.")]
Version = Annotated[int | None, Option(min=1, metavar="N", help="Choose the version with this number.")]
Wait = Annotated[str | None, Option(metavar="DURATION", help="Wait for up to this long, such as 10m, and then exit 7.")]
Interval = Annotated[str, Option(metavar="DURATION", help="How often to look for news.")]
Follow = Annotated[bool, Option("--follow", help="Keep going until SIGTERM.")]
Metrics = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz at this address.")
]
StreamUrl = Annotated[
    str, Argument(metavar="URL", help="The stream: a folder, s3://, gs://, ssh://, or to read, http(s)://.")
]
CheckpointPath = Annotated[
    str,
    Argument(
        metavar="CHECKPOINT", help="A model folder or a weights file, as a path or a URL; or a version, as URL@41."
    ),
]
Dest = Annotated[str, Argument(metavar="DEST", help="The local model folder.")]
