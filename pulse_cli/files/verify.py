from dataclasses import dataclass

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.checkpoints.reading import StrPath, open_checkpoint
from pulse_cli.inputs.locating import Locator
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.locations import Location, opened_patch
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.pools import Threads
from pulse_cli.stores.urls import StorageOptions
from pulse_cli.streams.stream import Keys


@dataclass(frozen=True)
class PatchCheck:
    """`deep` says that the target was rebuilt and hashed."""

    kind: str
    base_digest: str | None
    target_digest: str
    deep: bool
    already_target: bool


def verify_patch(
    location: Location, base: StrPath | None, trust: Keys, storage_options: StorageOptions | None, threads: Threads
) -> PatchCheck:
    locate = Locator(storage_options, threads.count, location, trust=trust, progress=threads.report)
    with opened_patch(location, storage_options) as patch, locate:
        needed = 1
        if base is not None:
            needed = rebuild(open_checkpoint(locate(base)), Chain.of(patch), _Nowhere(threads), threads)
        return PatchCheck("patch", patch.manifest.base, patch.manifest.target.weights, base is not None, not needed)


class _Nowhere:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    def stage(self, target: Checkpoint, /) -> None:
        scan(target, self._threads, "verify")
