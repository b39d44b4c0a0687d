"""Writes a stream's objects and records: an object first, and then the record that commits it."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, HeldError, InputError, RefusedError, SetupError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import Anchor, Lane, NonFinite, PublicBase, Resume, StoredObject, Tags, Version
from pulse_cli.formats.wording import option
from pulse_cli.patches.encoding import Encoded, encode_patch
from pulse_cli.patches.non_finite import NonFiniteSearch, added_up
from pulse_cli.patches.summary import PatchInfo, summarize
from pulse_cli.pools import Threads
from pulse_cli.saves.gate import Gate
from pulse_cli.staging import token
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.routes import is_anchor_due, object_key
from pulse_cli.streams.stream import Keys, Stream, listed_keys, opened_stream

if TYPE_CHECKING:
    from pulse_cli.ledger.signing import Signer

_OPEN = Gate(allow_files="*", allow_secrets="*", allow_missing=True, allow_nan=True)


class Upload(NamedTuple):
    stored: StoredObject
    info: PatchInfo
    non_finite: NonFinite | None
    digests: list[bytes]  # of the target's segments
    lanes: tuple[Lane, ...] = ()
    base: PublicBase | None = None
    restores: int | None = None


def joined_upload(key: str, lanes: Mapping[str, Upload], whole: Fingerprint) -> Upload:
    """The uploads of a version's lanes, by name, as one."""
    infos = [lane.info for lane in lanes.values()]
    info = replace(
        infos[0],
        target_digest=whole.weights,
        files_digest=whole.files,
        target_bytes=sum(info.target_bytes for info in infos),
        elements=sum(info.elements for info in infos),
        changed=sum(info.changed for info in infos),
        notes=max((info.notes for info in infos), key=[info.notes for info in infos].count),  # those of most lanes
    )
    return Upload(
        stored=StoredObject.joined(key, [lane.stored for lane in lanes.values()]),
        info=info,
        non_finite=added_up([lane.non_finite for lane in lanes.values() if lane.non_finite]),
        digests=[],
        lanes=tuple(Lane(name, info.target_digest, info.files_digest) for name, info in zip(lanes, infos, strict=True)),
    )


class StreamWriter:
    """It has no `gate` if it only repeats what the stream holds already."""

    def __init__(
        self, stream: Stream, anchor_every: int | None, sign_key: StrPath | None, gate: Gate | None = None
    ) -> None:
        if anchor_every is not None and anchor_every < 0:
            raise InputError(f"{option('anchor_every')} cannot be negative")
        self.stream, self._anchor_every, self.gate = stream, anchor_every, gate or _OPEN
        self._signer: Signer | None = None
        if sign_key is not None:
            from pulse_cli.ledger import signing

            self._signer = signing.Signer(sign_key)

    def check_may_follow(self, head: Version) -> None:
        """A record under another key than the stream's would strand the readers who trust that one."""
        record, url = self._record_of(head), self.stream.url
        if not open_envelope(record, url).signature:
            return
        if not self._signer:
            raise SetupError(f"{url} is signed", hint=f"give the key with {option('sign_key')}")
        handover = self.stream.handovers.last()
        if not (handover.new_key == self._signer.public_key if handover else self._signer.trust.accepts(record, url)):
            raise SetupError(f"{url} is signed by another key", hint="`pulse rekey` hands a stream over to a new key")

    def check_is_not_held(self, head: Version) -> None:
        if self.stream.is_held(head):
            raise HeldError(
                f"{self.stream.url} is held by a rollback to step {head.step}",
                hint=f"`pulse resume` lifts the hold, and so does a push with {option('rewind', True)}",
            )

    def new_key(self, number: int, kind: str) -> str:
        return object_key(number, kind, token())

    def upload_version(
        self, base: Checkpoint | None, target: Checkpoint, key: str, threads: Threads, *, is_first: bool = False
    ) -> Upload:
        """A patch, or without a base an anchor. One that the gate refuses leaves nothing in the store."""
        self.gate.check_files(target)
        stored, encoded = self._upload(base, target, key, threads, search := NonFiniteSearch(is_first=is_first))
        try:
            self.gate.check_values(target.label, found := search.result(), may_be_masks=search.may_be_masks)
        except RefusedError:
            self.discard(stored)
            raise
        return Upload(stored, summarize(*encoded[:3]), found, encoded.digests)

    def upload_anchor(self, checkpoint: Checkpoint, key: str, threads: Threads) -> StoredObject:
        return self._upload(None, checkpoint, key, threads, None)[0]

    def _upload(
        self, base: Checkpoint | None, target: Checkpoint, key: str, threads: Threads, search: NonFiniteSearch | None
    ) -> tuple[StoredObject, Encoded]:
        """Raises DecodeError if either side is not what it is expected to be."""
        with Uploads(self.stream.store) as uploads:
            writer = ObjectWriter(uploads, key)
            encoded = encode_patch(base, target, writer.write, threads, search=search)
            return writer.finish(), encoded

    def discard(self, stored: StoredObject) -> None:
        discard(self.stream.store, part_keys(stored))

    def describe(
        self, head: Version | None, number: int, step: int | None, upload: Upload, *, is_head_anchored: bool
    ) -> Version:
        """The record of an object that leads on from the head."""
        stored, info = upload.stored, upload.info
        if step is None:
            step = head.step + 1 if head else 0
        length = size = 0
        is_due = False
        if head and info.base_digest:
            length = 1 + (0 if is_head_anchored else head.chain_length)
            size = stored.size + (0 if is_head_anchored else head.chain_bytes)
            # Readers who trust only this key cannot start from anything before it.
            is_new_key = self._signer and not self._signer.trust.accepts(self._record_of(head), self.stream.url)
            is_owed = head.anchor_due and not is_head_anchored
            is_due = bool(is_new_key) or is_owed or is_anchor_due(length, size, info.target_bytes, self._anchor_every)
        is_onward = head is not None and (step > head.step or (step, info.target_digest) == (head.step, head.weights))
        continues = head is not None and is_onward and head.number + 1 == number and not upload.restores
        return Version(
            stream=head.stream if head else token(),
            number=number,
            id=token(),
            parent=head.id if head else None,
            step=step,
            run_start=head.run_start if head and continues else number,
            time=round(time.time(), 3),
            weights=info.target_digest,
            files=info.files_digest,
            size=info.target_bytes,
            elements=info.elements,
            changed=info.changed,
            patch=stored if number > 1 or upload.base else None,  # a patch from nothing applies to any base
            anchor=None if info.base_digest else stored,
            anchor_due=is_due,
            chain_length=length,
            chain_bytes=size,
            non_finite=upload.non_finite,
            lanes=upload.lanes,
            base=upload.base,
            restores=upload.restores,
            last_rollback=number if upload.restores else head.last_rollback if head else 0,
        )

    def commit(self, version: Version) -> bool:
        """Whether it won its number."""
        return self.stream.versions.append(version, self._signer)

    def commit_tags(self, tags: Tags) -> bool:
        return self.stream.tag_ledger.append(tags, self._signer)

    def commit_resume(self, head: Version) -> None:
        self.stream.resumes.create(Resume(head.stream, head.number, head.id, round(time.time(), 3)), self._signer)

    def commit_anchor(self, version: Version, stored: StoredObject) -> StoredObject | None:
        """Gives the anchor that won."""
        if self.stream.anchors.create(Anchor(version.stream, version.number, version.id, stored), self._signer):
            return stored
        self.discard(stored)
        return self.stream.anchor_of(version)

    def _record_of(self, version: Version) -> bytes:
        return self.stream.versions.raw(version.number) or b""


def keys_of_signer(trust: Keys, sign_key: StrPath | None) -> list[StrPath]:
    """Who signs what it has read from a stream must first check who wrote that."""
    keys = listed_keys(trust)
    if sign_key is not None:
        from pulse_cli.ledger import signing

        keys.append(signing.Signer(sign_key).public_key)
    return keys


@contextlib.contextmanager
def opened_writer(
    url: Url, storage_options: StorageOptions | None, sign_key: StrPath | None, trust: Keys
) -> Iterator[StreamWriter]:
    """For a writer that builds on what it has read from the stream."""
    with opened_stream(url, storage_options, keys_of_signer(trust, sign_key)) as stream:
        try:
            stream.head()
        except DamagedError as error:
            if sign_key is not None:
                error.hint = f"`pulse rekey` changes a stream's key, and {option('trust')} names an earlier one"
            raise
        yield StreamWriter(stream, None, sign_key)
