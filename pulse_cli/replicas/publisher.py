"""Adds a version to a stream: first its object, then the record that commits it, then any anchor."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, SetupError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import Anchor, StoredObject, Version
from pulse_cli.formats.wording import option
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.summary import PatchInfo, summarize
from pulse_cli.replicas.follower import fingerprint_in
from pulse_cli.staging import token
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.streams.routes import is_anchor_due, object_key
from pulse_cli.streams.stream import Stream
from pulse_cli.workers import Workers

if TYPE_CHECKING:
    from pulse_cli.streams.signing import Signer

BaseFor = Callable[[Version], Checkpoint | None]
"""Gives the checkpoint of a version, or None if it is lost."""

log = logging.getLogger("pulse")

_RACES = 5


@dataclass(frozen=True)
class Published:
    """`info` is None if the head already was this checkpoint."""

    version: Version
    info: PatchInfo | None


def _is_repeat(pushed: Fingerprint, head: Version, rewind: bool) -> bool:
    if pushed.weights != head.weights or (rewind and pushed.files != head.files):
        return False
    if pushed.files != head.files:
        log.warning(
            "step %d has these tensors already, but other files; %s publishes them", head.step, option("rewind", True)
        )
    return True


class Writer:
    def __init__(self, stream: Stream, workers: Workers, anchor_every: int | None, sign_key: StrPath | None):
        if anchor_every is not None and anchor_every < 0:
            raise InputError(f"{option('anchor_every')} cannot be negative")
        self.stream, self.workers, self._anchor_every = stream, workers, anchor_every
        self._signer: Signer | None = None
        if sign_key is not None:
            from pulse_cli.streams import signing

            self._signer = signing.Signer(sign_key)

    def publish(self, target: Checkpoint, step: int | None, rewind: bool, base_for: BaseFor) -> Published:
        """Raises DecodeError, with nothing committed, if a base is not what it should be."""
        if step is not None and not 0 <= step < 1 << 62:
            raise InputError(f"a step cannot be {step}")
        for _ in range(_RACES):
            head, number = self._head(rewind)
            if not head:
                self.stream.check_is_free()
            self.stream.store.check_exclusive()
            if head and step is not None and step <= head.step:
                if step == head.step and _is_repeat(fingerprint_of(target, self.workers), head, rewind):
                    return Published(head, None)
                if not rewind:
                    raise ConflictError(
                        f"step {step} does not advance {self.stream.url}, which is at step {head.step}",
                        hint=f"if the trainer restarted from an earlier step, add {option('rewind', True)}",
                    )
            if head and not self._signer and self._envelope(head)[1]:
                raise SetupError(f"{self.stream.url} is signed", hint=f"give the key with {option('sign_key')}")

            base = base_for(head) if head and head.number + 1 == number else None
            if head and base:
                base = replace(base, expected=fingerprint_in(head))
            stored, info = self._upload(base, target, number)
            if head and step is None and base and info.files_digest == head.files:
                discard(self.stream.store, part_keys(stored))
                return Published(head, None)
            version = self._record(head, number, step, stored, info)
            if self.stream.versions.append(version, self._signer):
                return Published(version, info)
            discard(self.stream.store, part_keys(stored))
        raise ConflictError(f"other pushes to {self.stream.url} keep coming first")

    def add_anchor(self, version: Version, checkpoint: Callable[[], Checkpoint]) -> StoredObject | None:
        """The version's anchor, which is made now if it is due and missing."""
        if (stored := self.stream.anchor_of(version)) or not version.anchor_due:
            return stored
        stored, _ = self._upload(None, replace(checkpoint(), expected=fingerprint_in(version)), version.number)
        if not self.stream.anchors.create(Anchor(version.stream, version.number, version.id, stored), self._signer):
            discard(self.stream.store, part_keys(stored))
        return self.stream.anchor_of(version)

    def _head(self, rewind: bool) -> tuple[Version | None, int]:
        """The last sound version, and the next number. A rewind may pass over damaged records."""
        self.stream.versions.forget()
        last = self.stream.versions.last_number() or 0
        for number in range(last, 0, -1):
            try:
                return self.stream.versions.get(number), last + 1
            except DamagedError as error:
                if not rewind:
                    error.hint = f"{option('rewind', True)} starts afresh after it"
                    raise
        return None, last + 1

    def _envelope(self, version: Version) -> tuple[bytes, str | None]:
        data = self.stream.versions.raw(version.number) or b""
        return data, open_envelope(data, self.stream.url).signature

    def _upload(self, base: Checkpoint | None, target: Checkpoint, number: int) -> tuple[StoredObject, PatchInfo]:
        with Uploads(self.stream.store) as uploads:
            writer = ObjectWriter(uploads, object_key(number, "patch" if base else "anchor", token()))
            encoded = encode_patch(base, target, writer.write, self.workers)
            return writer.finish(), summarize(*encoded)

    def _record(
        self, head: Version | None, number: int, step: int | None, stored: StoredObject, info: PatchInfo
    ) -> Version:
        if step is None:
            step = head.step + 1 if head else 0
        length = size = 0
        is_due = False
        if head and info.base_digest:
            is_anchored = self._is_anchored(head)
            length = 1 + (0 if is_anchored else head.chain_length)
            size = stored.size + (0 if is_anchored else head.chain_bytes)
            # Readers who trust only this key cannot start from anything before it.
            is_new_key = self._signer and not self._signer.trust.accepts(self._envelope(head)[0], self.stream.url)
            is_owed = head.anchor_due and not is_anchored
            is_due = bool(is_new_key) or is_owed or is_anchor_due(length, size, info.target_bytes, self._anchor_every)
        continues = head is not None and step > head.step and head.number + 1 == number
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
            patch=stored if number > 1 else None,  # a patch from nothing applies to any base
            anchor=None if info.base_digest else stored,
            anchor_due=is_due,
            chain_length=length,
            chain_bytes=size,
        )

    def _is_anchored(self, version: Version) -> bool:
        try:
            return self.stream.anchor_of(version) is not None
        except DamagedError:
            return False
