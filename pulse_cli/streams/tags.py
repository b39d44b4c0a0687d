"""Names for versions. Each change appends the whole table, after a pin has told prune what it will need."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import Horizon, Pin, Tag, Tags, Version, is_name
from pulse_cli.formats.wording import option
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream, pruned_error
from pulse_cli.streams.writer import StreamWriter, opened_writer

log = logging.getLogger("pulse")

_RACES = 20


@dataclass(frozen=True)
class TagResult:
    """`version` and `step` are None once the tag is deleted. `previous` is the version that it named before."""

    url: str
    name: str
    version: int | None
    step: int | None
    previous: int | None
    changed: bool


def tag(
    url: Url,
    name: str,
    *,
    step: int | None = None,
    version: int | None = None,
    delete: bool = False,
    force: bool = False,
    sign_key: StrPath | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
) -> TagResult:
    """Give a name to a version of a stream, by default the latest. A tag that exists is moved.

    On a signed stream, it builds only on records that `sign_key` or a key in `trust` has signed.
    `force` drops the changes to the tags that other keys have made.
    """
    check_name(name, "a tag")
    if delete and (step is not None or version is not None):
        raise InputError(f"{option('delete', True)} cannot go with a step or a version")
    with opened_writer(url, storage_options, sign_key, trust) as writer:
        stream = writer.stream
        writer.check_may_follow(head := stream.require_head())
        target = None if delete else stream.select_to_keep(step=step, number=version)
        for _ in range(_RACES):
            sound, last = _last_sound(stream, force=force)
            before = sound.tags.get(name)
            is_done = (before and before.id) == (target and target.id) and sound.number == last
            if is_done or _append(writer, replace(sound, stream=head.stream, number=last), name, target):
                break
        else:
            raise ConflictError(f"other changes to the tags of {stream.url} keep coming first")
    if delete and not before:
        log.warning("%s has no tag %s", stream.url, name)
    number, previous = target.number if target else None, before.version if before else None
    return TagResult(stream.url, name, number, target.step if target else None, previous, number != previous)


def check_name(name: str, what: str) -> None:
    if not is_name(name):
        raise InputError(f"{name!r} cannot name {what}", hint="use up to 128 letters, digits, and . _ -")


def with_pins(horizon: Horizon, versions: Collection[int], tags_number: int, *, written: int) -> Horizon:
    """Prune keeps these versions until the table of that number is written. The pins of `written` tables end."""
    live = [pin for pin in horizon.pins if pin.tags_number > written]
    pins = [Pin(number, tags_number) for number in versions]
    return replace(horizon, pins=tuple(dict.fromkeys([*live, *pins])))


def _append(writer: StreamWriter, old: Tags, name: str, target: Version | None) -> bool:
    """False if another writer has taken the number."""
    number = old.number + 1
    tags = {other: tag for other, tag in old.tags.items() if other != name}
    if target:
        tags[name] = Tag(target.number, target.id, round(time.time(), 3))

        def pinned(horizon: Horizon) -> Horizon:
            if not horizon.keeps(target.number):
                raise pruned_error(writer.stream, target, horizon)
            return with_pins(horizon, [target.number], number, written=old.number)

        writer.stream.horizons.change(pinned)
    return writer.commit_tags(Tags(old.stream, number, tags))


def _last_sound(stream: Stream, *, force: bool) -> tuple[Tags, int]:
    """With the number of the last record. What a stranger wrote must never get our signature."""
    ledger = stream.tag_ledger
    ledger.forget()
    last = ledger.last_number() or 0
    for number in range(last, 0, -1):
        try:
            return ledger.get(number), last
        except DamagedError as error:
            if not force and _is_intact(ledger.raw(number)):
                error.hint = f"give its key with {option('trust')}, or drop its changes with {option('force', True)}"
                raise
            log.warning("%s; going on from the tags before it", error)
    return Tags("", 0, {}), last


def _is_intact(record: bytes | None) -> bool:
    try:
        open_envelope(record or b"", "")
    except DamagedError:
        return False
    return True
