import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Argument, Context, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import facts, percent, plural, size, table, times
from pulse_cli.formats.errors import InputError
from pulse_cli.stores.urls import is_url, redacted, split_selector

if TYPE_CHECKING:
    from pulse_cli import CheckpointInfo, PatchCheck, PatchInfo, StoreCheck

Base = Annotated[str, Argument(metavar="BASE", help="The checkpoint to start from: a path, a URL, or URL@41.")]


class Codec(StrEnum):
    context = "context"
    plain = "plain"


def _patch_input(name: str) -> str | BinaryIO:
    if name == "-" and sys.stdin.isatty():
        raise InputError("- reads a patch from standard input, which is a terminal")
    return sys.stdin.buffer if name == "-" else name


def _warn_of_local(context: Context, *places: str) -> None:
    if not any(map(is_url, places)):
        o.warn_if_given(context, "without a URL", "storage_option")


def diff(
    context: Context,
    base: Base,
    target: Annotated[str, Argument(metavar="TARGET", help="The checkpoint to arrive at.")],
    out: Annotated[str, Option("--out", "-o", metavar="PATCH", help="A path, a URL, or - for standard output.")],
    cast: o.CastTo = None,
    keep: o.Keep = None,
    codec: Annotated[Codec, Option(help="The plain codec is larger, and decodes without the base.")] = Codec.context,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_missing: o.AllowMissing = False,
    allow_file: o.AllowFile = None,
    allow_secret: o.AllowSecret = None,
    force: Annotated[bool, Option("--force", help="Replace the output, whatever it is.")] = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Make the patch that turns BASE into TARGET.

    \b
    Examples:
      pulse diff ckpt/step-40 ckpt/step-41 -o 41.pulse
      pulse diff s3://bucket/policy@stable s3://bucket/policy@41 -o 41.pulse
    """
    with reporting(as_json, quiet) as output:
        if out == "-":
            output.stream = sys.stderr
            o.warn_if_given(context, "on standard output", "force")
            if sys.stdout.isatty():
                raise InputError("a patch is binary, and standard output is a terminal", hint="pipe it, or name a file")
        _warn_of_local(context, base, target, out)
        o.warn_without_version(context, base, target, files)
        info = pulse_cli.diff(
            base,
            target,
            sys.stdout.buffer if out == "-" else out,
            cast=cast,
            keep=keep or (),
            codec="plain" if codec is Codec.plain else "context",
            as_model=as_model,
            files=files,
            model=model,
            include=include or (),
            exclude=exclude or (),
            allow_files=allow_file or (),
            allow_secrets=allow_secret or (),
            allow_missing=allow_missing,
            force=force,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        saving = f"{size(info.patch_bytes)} for {size(info.target_bytes)} ({times(info.ratio)})"
        name = "patch" if out == "-" else redacted(out)
        changed = f"{percent(info.density)} of the weights" if info.changed else "no tensor"
        output.result(info, lambda: [f"{name}: {saving}, {changed} changed"])
        output.notes(info.notes)


def apply(
    context: Context,
    base: Base,
    patches: Annotated[list[str], Argument(metavar="PATCH", help="Paths or URLs in order, or - for standard input.")],
    out: Annotated[str | None, Option("--out", "-o", metavar="OUT", help="Where the target goes.")] = None,
    in_place: o.InPlace = False,
    force: o.Force = False,
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_missing: o.AllowMissing = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Rebuild a target, bit for bit, from BASE and patches.

    \b
    Examples:
      pulse apply ckpt/step-40 41.pulse 42.pulse -o step-42
      pulse apply /dev/shm/model 43.pulse --in-place
    """
    with reporting(as_json, quiet) as output:
        if out == "-" or patches.count("-") > 1:
            raise InputError("- can stand for one patch, and not for a checkpoint")
        if in_place:
            o.warn_if_given(context, "with --in-place", "force")
        _warn_of_local(context, base, *patches)
        o.warn_without_version(context, base)
        result = pulse_cli.apply(
            base,
            [_patch_input(name) for name in patches],
            out,
            in_place=in_place,
            force=force,
            include=include or (),
            exclude=exclude or (),
            allow_missing=allow_missing,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        how = (
            "the base is already the target" if result.already_target else f"{plural(result.patches, 'patch')} applied"
        )
        output.result(result, lambda: [f"{result.out}: {how}; {size(result.target_bytes)} verified"])


def export(
    context: Context,
    source: Annotated[str, Argument(metavar="SOURCE", help="A trainer's save, a model, or a version such as URL@41.")],
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="Where the model goes.")],
    cast: o.CastTo = None,
    keep: o.Keep = None,
    files: o.Files = None,
    model: o.Model = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_file: o.AllowFile = None,
    allow_missing: o.AllowMissing = False,
    force: o.Force = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Write the model of a save or a version as a plain folder.

    \b
    Examples:
      pulse export ckpt/global_step_41 -o model --cast bf16
      pulse export s3://bucket/policy@stable -o model
    """
    with reporting(as_json, quiet) as output:
        _warn_of_local(context, source, files or "")
        o.warn_without_version(context, source, files)
        result = pulse_cli.export(
            source,
            out,
            cast=cast,
            keep=keep or (),
            files=files,
            model=model,
            include=include or (),
            exclude=exclude or (),
            allow_files=allow_file or (),
            allow_missing=allow_missing,
            force=force,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: [f"{result.out}: {plural(len(result.files), 'file')}, {size(result.bytes)}"])


def inspect(
    context: Context,
    subject: Annotated[str, Argument(metavar="PATCH|CHECKPOINT", help="A path, a URL, or - for a piped patch.")],
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_missing: o.AllowMissing = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Show the tensors and digests of a patch or a checkpoint.

    \b
    Example:
      pulse inspect 41.pulse
    """
    with reporting(as_json, quiet) as output:
        info = pulse_cli.inspect(
            _patch_input(subject),
            include=include or (),
            exclude=exclude or (),
            allow_missing=allow_missing,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        _warn_of_local(context, subject)
        o.warn_without_version(context, subject)
        if isinstance(info, pulse_cli.PatchInfo):
            o.warn_if_given(context, "on a patch", "include", "exclude", "allow_missing")
            output.result(info, lambda: _patch_lines(info))
            output.notes(info.notes)
        else:
            output.result(info, lambda: _checkpoint_lines(info))


def _patch_lines(info: "PatchInfo") -> list[str]:
    rows = [
        (
            t.name,
            t.dtype,
            list(t.shape),
            "new" if t.is_new else percent(t.changed / max(t.elements, 1)),
            size(t.patch_bytes),
        )
        for t in info.tensors
    ]
    summary = facts(
        ("patch", f"{size(info.patch_bytes)}, format {info.format}, {info.codec} codec"),
        ("base digest", info.base_digest or "none: this is an anchor"),
        ("target digest", info.target_digest),
        ("target", f"{size(info.target_bytes)} in {plural(len(info.files), 'file')}"),
        ("density", f"{percent(info.density)} ({info.changed:,} of {info.elements:,} weights changed)"),
        ("ratio", times(info.ratio)),
        ("bits per change", f"{info.bits_per_change:.2f}" if info.bits_per_change else "-"),
    )
    return [*table(("tensor", "dtype", "shape", "changed", "in patch"), rows, left=3), "", *summary]


def _checkpoint_lines(info: "CheckpointInfo") -> list[str]:
    rows = [(tensor.name, tensor.dtype, list(tensor.shape), size(tensor.bytes)) for tensor in info.tensors]
    summary = facts(
        ("checkpoint", f"{size(info.bytes)} in {plural(len(info.files), 'file')}"),
        ("weights", f"{info.elements:,} in {plural(len(info.tensors), 'tensor')}"),
        ("digest", info.digest),
    )
    return [*table(("tensor", "dtype", "shape", "size"), rows, left=3), "", *summary]


def verify(
    context: Context,
    subject: Annotated[str, Argument(metavar="PATCH|URL", help="A patch, a stream or a LoCo run.")],
    base: Annotated[str | None, Option(metavar="BASE", help="Apply the patch to this, and write nothing.")] = None,
    deep: Annotated[bool, Option("--deep", help="Also rebuild every kept version or round.")] = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Check a patch, a stream or a LoCo run for damage.

    \b
    Examples:
      pulse verify 41.pulse --base ckpt/step-40
      pulse verify s3://bucket/policy --deep
    """
    with reporting(as_json, quiet) as output:
        if not o.is_given(context, "trust") and _is_a_patch(subject, base) and not split_selector(base or ""):
            trust = None  # $PULSE_TRUST is for streams, their versions, and runs
        check = pulse_cli.verify(
            _patch_input(subject),
            base=base,
            deep=deep,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(check, lambda: [f"ok: {_verdict(check)}"])


def _is_a_patch(subject: str, base: str | None) -> bool:
    return base is not None or subject == "-" or subject.partition("?")[0].endswith(".pulse") or Path(subject).is_file()


def _verdict(check: "PatchCheck | StoreCheck") -> str:
    if not isinstance(check, pulse_cli.PatchCheck):
        kept = f"{'versions' if check.kind == 'stream' else 'rounds'} {check.first_kept} to {check.head} of {check.url}"
        kept += f", and {check.earlier:,} before them," if check.earlier else ""
        return f"{kept} {'were' if check.deep else 'can be'} rebuilt"
    if check.already_target:
        return "the patch is intact, and the base is already the target"
    return "the patch is intact, and rebuilds its target from this base" if check.deep else "the patch is intact"
