from dataclasses import dataclass
from os import fspath
from pathlib import Path

from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath, input_paths
from pulse_cli.files.outputs import Output
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel, SaveReader
from pulse_cli.pools import Progress, Threads
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.urls import StorageOptions
from pulse_cli.streams.stream import Keys


@dataclass(frozen=True)
class ExportResult:
    """`digest` covers the tensors, and is that of the version which a push of the same source makes."""

    out: str
    digest: str
    files_digest: str
    bytes: int
    files: list[str]


def export(
    source: StrPath,
    out: StrPath,
    *,
    cast: str | None = None,
    keep: Globs = (),
    files: StrPath | None = None,
    model: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow_files: Globs = (),
    allow_missing: bool = False,
    force: bool = False,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Write the model of a trainer's save as a plain folder, which appears whole or not at all.

    A version, such as URL@41, gives exactly its own files, unless an option casts them or chooses among them.
    """
    pool, gate = Threads(threads, progress), Gate(allow_files, allow_missing=allow_missing)
    is_as_it_is = not (cast or keep or include or exclude) and files is None and model is None
    with (
        Output(out, force, pool) as output,
        Locator(storage_options, pool.count, trust=trust, progress=progress, room=output.room) as locate,
    ):
        if named := locate.version_named(source):
            output.check([Path(named.label), *locate.inputs])  # before the download
        if named and is_as_it_is:
            checkpoint, folder = locate.versions.copy_of(named)
            output.adopt(checkpoint, folder)
            fingerprint = named.version.fingerprint
        else:
            as_model = AsModel.of(True, files, model, locate)
            reader = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), gate, as_model, True)
            checkpoint, _ = reader.open(locate(source))
            gate.check_tensors(checkpoint, lambda: None)
            output.check([*input_paths(checkpoint), *locate.inputs])
            output.stage(checkpoint)
            fingerprint = output.fingerprint
        output.commit()
    return ExportResult(fspath(out), *fingerprint, checkpoint.size, list(checkpoint.files))
