import logging
from typing import TYPE_CHECKING, get_args

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.completeness import missing_parts, missing_weights, refuse_any
from pulse_cli.checkpoints.listing import Globs, Selection, as_globs, list_files
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import StrPath, input_paths, open_checkpoint
from pulse_cli.formats.blocks import Codec
from pulse_cli.formats.errors import InputError
from pulse_cli.inputs.locating import Locator
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.locations import Location, patch_output
from pulse_cli.patches.summary import PatchInfo, summarize
from pulse_cli.pools import Progress, Threads
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.urls import StorageOptions, is_url

if TYPE_CHECKING:
    from pulse_cli.streams.stream import Keys

log = logging.getLogger("pulse")


def diff(
    base: StrPath,
    target: StrPath,
    out: Location,
    *,
    cast: str | None = None,
    keep: Globs = (),
    codec: Codec = "context",
    as_model: bool = False,
    files: StrPath | None = None,
    model: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow_files: Globs = (),
    allow_secrets: Globs = (),
    allow_missing: bool = False,
    force: bool = False,
    trust: "Keys" = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PatchInfo:
    """Write the patch that turns `base` into `target`.

    `out` is a path, a URL or a binary file. Anything else there needs `force`, unless it is this very patch.
    """
    if codec not in get_args(Codec):
        raise InputError(f"there is no codec {codec!r}", hint="choose context or plain")
    pool = Threads(threads, progress)
    gate = Gate(allow_files, allow_secrets, training_state=True)
    with Locator(storage_options, pool.count, beside=out, trust=trust, progress=progress) as locate:
        places = locate.all([base, target])
        models = None
        if cast or as_model or files is not None or model is not None:
            from pulse_cli.inputs.reading import AsModel, SaveReader  # it would slow a plain diff

            view, of_models = AsModel.of(as_model, files, model, locate), Gate(allow_files, allow_missing=allow_missing)
            reader = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), of_models, view)
            if any(map(reader.reads_as_model, places)):
                models = [reader.open_uncast(place)[0] for place in places]
        old, new = models or _as_they_lie(places, gate, gate.selection(include, exclude), allow_missing)
        gate.check_files(new)
        if is_url(out) and any(str(file.path) == out for file in (*old.inputs, *new.inputs)):
            raise InputError(f"the output {out} is one of the inputs")
        if cast is not None or as_globs(keep):
            from pulse_cli.checkpoints.cast_notes import NotedCast

            old, new = NotedCast(cast, as_globs(keep)).views(old, new)
        inputs = [*input_paths(old), *input_paths(new), *locate.inputs]
        with patch_output(out, inputs, force, storage_options) as write:
            encoded = encode_patch(old, new, write, pool, codec)
    return summarize(*encoded[:3])


def _as_they_lie(places: list[Place], gate: Gate, selection: Selection, allow_missing: bool) -> list[Checkpoint]:
    old, new = (open_checkpoint(place, selection, allow_missing=allow_missing) for place in places)
    if places[1].is_dir():
        present, chosen = list_files(places[1]), Selection(selection.include, selection.exclude)
        if left_out := [path for path in present if path in chosen and path not in selection]:
            log.info("%s", gate.note_on(left_out))
        if not allow_missing:
            _check_whole(new, present)
    return [old, new]


def _check_whole(target: Checkpoint, present: list[str]) -> None:
    refuse_any(missing_parts(target, set(present)), allow_missing=False)
    if cause := next(missing_weights(target), None):
        log.warning("%s", cause)  # a patch publishes nothing, and is exact all the same
