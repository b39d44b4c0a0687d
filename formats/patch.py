"""The patch: blocks and a manifest in a container. docs/patch-format.md specifies it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
import xxhash

from pulse_cli.formats import manifest as manifests
from pulse_cli.formats.blocks import Mode
from pulse_cli.formats.container import FIRST_PAYLOAD, ContainerWriter, Kind, Write, read_table, require_intact
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, NewerFormatError
from pulse_cli.formats.fields import MALFORMED, UnknownError
from pulse_cli.formats.layout import BLOCK, Read
from pulse_cli.formats.manifest import Column, Entry, Manifest
from pulse_cli.formats.paths import check_paths

PATCH = Kind("patch", b"\x89PULSE\r\n", 1)

_REPEAT = 4  # in place of a mode: the block is coded exactly as an earlier one
_LARGEST_PAYLOAD = BLOCK + 64
_WORTH_REPEATING = 256


class PatchWriter:
    """Takes the blocks in the manifest's order, and the manifest last."""

    def __init__(self, write: Write) -> None:
        self._container = ContainerWriter(PATCH, write)
        self._modes: list[int] = []
        self._sizes: list[int] = []
        self._seen: dict[int, int] = {}

    def add(self, modes: Sequence[int], payloads: Sequence[bytes]) -> list[int]:
        """Gives the bytes that each of these blocks takes in the patch."""
        start, stored = len(self._modes), list(payloads)
        self._modes += modes
        self._sizes += map(len, payloads)
        for number, payload in enumerate(payloads, start):
            if len(payload) < _WORTH_REPEATING:
                continue
            first = self._seen.setdefault(xxhash.xxh3_128_intdigest(payload, self._modes[number]), number)
            if first != number:  # tied weights that are saved twice cost once
                self._modes[number], self._sizes[number], stored[number - start] = _REPEAT, number - first, b""
        self._container.add(b"".join(stored))
        return list(map(len, stored))

    def finish(self, manifest: Manifest) -> int:
        """Gives the size of the patch."""
        self._container.finish(manifests.pack(manifest, self._modes, self._sizes))
        return self._container.size


class Patch:
    """An open patch whose structure has been checked; and its checksum, unless the caller has a better one."""

    def __init__(self, read: Read, size: int, label: str, *, checksum: bool = True) -> None:
        self.read, self.size, self.label = read, size, label
        table, payloads_end, self.format = read_table(PATCH, read, size, label, checksum=checksum)
        try:
            self.manifest, modes, sizes = manifests.unpack(table)
            self._locate(modes, sizes, payloads_end)
        except UnknownError as error:
            if not checksum:  # a bad byte can look like a novelty
                require_intact(read, size, label)
            raise NewerFormatError.having(label, str(error)) from None
        except MALFORMED as error:
            raise DamagedError(f"{label} has a malformed manifest", detail=str(error)) from None

    def _locate(self, modes: Column, sizes: Column, payloads_end: int) -> None:
        if modes.max(initial=0) > _REPEAT:
            raise UnknownError(f"it has a block of mode {modes.max()}")
        repeats = modes == _REPEAT
        stored = np.where(repeats, 0, sizes)
        origins = np.arange(len(modes)) - np.where(repeats, sizes, 0)
        if origins.min(initial=0) < 0 or modes[origins].max(initial=0) > Mode.DENSE:
            raise ValueError("a block repeats nothing, or a repeat")
        if stored.max(initial=0) > _LARGEST_PAYLOAD or FIRST_PAYLOAD + stored.sum() != payloads_end:
            raise ValueError("the sizes of the blocks do not add up")
        self.modes = modes[origins].astype(np.uint8).tobytes()
        self.offsets = (FIRST_PAYLOAD + np.cumsum(stored) - stored)[origins]
        self.sizes, self._stored = stored[origins], stored

        entries = [entry for entries in self.manifest.files.values() for entry in entries]
        self.blocks = _in_a_row(manifests.block_counts(entries))  # the block numbers of each entry of the manifest
        for entry, blocks in zip(entries, self.blocks, strict=True):
            if entry.source is None and self.modes_of(blocks) - {Mode.DENSE}:
                raise ValueError("a segment without a source has a sparse block")

    def modes_of(self, blocks: range) -> set[int]:
        return set(self.modes[blocks.start : blocks.stop])

    def bytes_of(self, blocks: range) -> int:
        return int(self._stored[blocks.start : blocks.stop].sum())

    def payload(self, block: int) -> bytes:
        return self.read(self.offsets.item(block), self.sizes.item(block))


class JoinedPatch(Patch):
    """The patches of a version's lanes, as one. `read` gives their bytes end to end."""

    def __init__(self, lanes: Sequence[Patch], read: Read, label: str, target: Fingerprint) -> None:
        self.read, self.size, self.label = read, sum(lane.size for lane in lanes), label
        self.format = max(lane.format for lane in lanes)
        files: dict[str, list[tuple[Entry, range]]] = {}
        first = 0
        for lane in lanes:
            blocks = (range(first + own.start, first + own.stop) for own in lane.blocks)
            for path, entries in lane.manifest.files.items():
                if path in files:
                    raise DamagedError(f"two lanes of {label} hold {path}")
                files[path] = list(zip(entries, blocks, strict=False))
            first += len(lane.modes)
        files = dict(sorted(files.items()))
        try:
            check_paths(list(files))
        except MALFORMED as error:
            raise DamagedError(f"the lanes of {label} do not fit together", detail=str(error)) from None
        self.manifest = replace(
            lanes[0].manifest,
            target=target,
            files={path: [entry for entry, _ in entries] for path, entries in files.items()},
            removed=[path for lane in lanes for path in lane.manifest.removed if path not in files],
        )
        # Readers count on blocks that are numbered in the manifest's order, and the lanes come in another.
        joined = [blocks for entries in files.values() for _, blocks in entries]
        order = np.fromiter(chain.from_iterable(joined), np.int64)
        self.blocks = _in_a_row(map(len, joined))
        starts = accumulate((lane.size for lane in lanes), initial=0)
        self.offsets = np.concatenate([lane.offsets + start for lane, start in zip(lanes, starts, strict=False)])[order]
        self.modes = np.frombuffer(b"".join(lane.modes for lane in lanes), np.uint8)[order].tobytes()
        self.sizes = np.concatenate([lane.sizes for lane in lanes])[order]
        self._stored = np.concatenate([lane._stored for lane in lanes])[order]


def _in_a_row(counts: Iterable[int]) -> list[range]:
    starts = [0, *accumulate(counts)]
    return list(map(range, starts, starts[1:]))
