from dataclasses import dataclass
from os import fspath

from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath, input_paths
from pulse_cli.files.outputs import Output
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel, SaveReader
from pulse_cli.pools import Progress, Threads
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.urls import StorageOptions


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
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Write the model of a version or of a trainer's save as a plain folder, which appears whole or not at all."""
    pool, gate = Threads(threads, progress), Gate(allow_files, allow_missing=allow_missing)
    with Output(out, force, pool) as output, Locator(storage_options, pool.count) as locate:
        as_model = AsModel.of(True, files, model, locate)
        reader = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), gate, as_model, True)
        checkpoint, _ = reader.open(locate(source))
        gate.check_tensors(checkpoint, lambda: None)
        output.check(input_paths(checkpoint))
        output.stage(checkpoint)
        output.commit()
    return ExportResult(fspath(out), *output.fingerprint, checkpoint.size, list(checkpoint.files))
