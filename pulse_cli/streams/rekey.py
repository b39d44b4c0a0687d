"""Hands a signed stream over to a new key."""

from dataclasses import dataclass, replace

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, InputError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import Handover
from pulse_cli.formats.wording import option
from pulse_cli.ledger.signing import Signer
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import opened_stream
from pulse_cli.streams.writer import StreamWriter


@dataclass(frozen=True)
class RekeyResult:
    """`changed` is False if the stream had this key already."""

    url: str
    public_key: str
    changed: bool


def rekey(
    url: Url,
    new_key: StrPath,
    *,
    sign_key: StrPath | None = None,
    force: bool = False,
    storage_options: StorageOptions | None = None,
) -> RekeyResult:
    """From now on only `new_key` may write. Readers who trust either key go on, since each vouches for the other.

    `sign_key` is the old key. `force` does without it, and readers must then be given the new one.
    """
    if sign_key is None and not force:
        hint = f"if it is lost, {option('force', True)} goes on, but strands the readers who trust only that key"
        raise InputError(f"give the stream's present key with {option('sign_key')}", hint=hint)
    new, old = Signer(new_key), None if sign_key is None else Signer(sign_key)
    with opened_stream(url, storage_options) as stream:
        head = stream.require_head()
        if not open_envelope(stream.versions.raw(head.number) or b"", stream.url).signature:
            raise InputError(f"{stream.url} is not signed", hint=f"a push with {option('sign_key')} starts to sign it")
        if old and not force:
            last = stream.handovers.last()
            if last and (last.old_key, last.new_key) == (old.public_key, new.public_key):
                return RekeyResult(stream.url, new.public_key, changed=False)
            if not last or last.new_key != new.public_key:  # or a lost key has turned up again
                StreamWriter(stream, None, sign_key).check_may_follow(head)
        number, last_tags = (stream.handovers.last_number() or 0) + 1, stream.tag_ledger.last_number() or 0
        old_key = old.public_key if old else None
        handover = Handover(head.stream, number, old_key, new.public_key, head.number, last_tags)
        if not stream.handovers.append(replace(handover, acceptance=new(handover.terms)), old or new):
            raise ConflictError(f"another change of the key of {stream.url} came first")
        return RekeyResult(stream.url, new.public_key, changed=True)
