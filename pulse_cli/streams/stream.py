"""Reads a stream's records. Nothing here lists the store, so any web server can serve it."""

import bisect
import contextlib
import os
from collections.abc import Iterable, Iterator

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError
from pulse_cli.formats.stream import RUN_KEY, Anchor, Handover, Horizon, Resume, StoredObject, Tags, Version
from pulse_cli.formats.wording import option, some_of
from pulse_cli.ledger.horizons import Horizons
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.stores.opening import check_is_no_model, open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url, split_selector
from pulse_cli.streams.routes import abandoned_among
from pulse_cli.waiting import NotYetError

Keys = StrPath | Iterable[StrPath]

LATEST = "latest"

_LARGEST_BATCH = 64


class PrunedError(InputError):
    """A version is older than all that the stream keeps."""


def pruned_error(stream: "Stream", version: Version, horizon: Horizon) -> PrunedError:
    detail = f"the oldest is {horizon.first_kept}"
    detail += f"; before it, prune keeps the steps that are multiples of {horizon.thin.every}" if horizon.thin else ""
    return PrunedError(f"version {version.number} of {stream.url} was pruned", detail=detail)


def listed_keys(keys: Keys) -> list[StrPath]:
    return [keys] if isinstance(keys, str | os.PathLike) else list(keys)


class Stream:
    def __init__(self, store: Store, trust: Keys = ()) -> None:
        self.store, self.url = store, store.url
        self.handovers = Ledger(store, "keys", Handover)
        check = None
        if keys := listed_keys(trust):
            from pulse_cli.streams.keyring import Keyring

            check = Keyring(keys, self.handovers).check
        self.versions = Ledger(store, "versions", Version, check)
        self.anchors = Ledger(store, "anchors", Anchor, check)
        self.resumes = Ledger(store, "resumes", Resume, check)
        self.tag_ledger = Ledger(store, "tags", Tags, check)
        self._last_tags = 0
        self.seen_head: Version | None = None  # at the last look
        self.horizons = Horizons(store)

    def forget(self) -> None:
        """The stream may have been deleted, restored, or made anew."""
        self.versions.forget()
        self.anchors.forget()
        self.resumes.forget()
        self.handovers.forget()

    def last_number(self, known: int | None = None) -> int | None:
        """A reader that knows an earlier version needs two requests if nothing is new."""
        self.forget()
        return self.versions.last_since(known) if known else self.versions.last_number()

    def head(self, known: int | None = None) -> Version | None:
        number = self.last_number(known)
        self.seen_head = head = None if number is None else self.versions.get(number)
        return head

    def require_head(self, known: int | None = None) -> Version:
        if (head := self.head(known)) is None:
            self._check_is_no_run()
            hint = "check the URL; the first push creates a stream"
            if split_selector(self.url):
                hint = f"a name with @ stands for a checkpoint; here, choose by {option('step')} or {option('tag')}"
            raise NotYetError(f"there is no stream at {self.url}", hint=hint)
        return head

    def _check_is_no_run(self) -> None:
        if self.store.size(RUN_KEY) is not None:
            raise InputError(f"{self.url} is a LoCo run, not a stream", hint="see `pulse loco-status` and `loco-pull`")

    def check_is_free(self) -> None:
        """Before the first version."""
        if self.store.size(RUN_KEY) is not None:
            raise ConflictError(f"{self.url} holds a LoCo run", hint="give the stream a URL of its own")
        check_is_no_model(self.store)

    def select(
        self,
        *,
        step: int | None = None,
        number: int | None = None,
        tag: str | None = None,
        known: int | None = None,
        is_waiting: bool = False,
    ) -> Version:
        """Who `is_waiting` for a step past the head wants the coming one, and not one that a rewind gave up."""
        if step is not None and number is not None:
            raise InputError("give a step or a version, not both")
        if tag is not None and (step is not None or number is not None):
            raise InputError("a tag cannot go with a step or a version")
        head = self.require_head(known)
        if tag is not None:
            return self.tagged(tag, head)[0]
        if number is not None:
            if not 1 <= number <= head.number:
                kind = NotYetError if number > head.number else InputError
                raise kind(f"{self.url} has no version {number}", detail=f"the latest is {head.number}")
            return self.versions.get(number)
        if is_waiting and step is not None and step > head.step:
            raise NotYetError(f"{self.url} has no step {step}", detail=f"the latest is {head.step}")
        return head if step is None else self._with_step(head, step)

    def named(self, selector: str) -> Version | None:
        """By what follows the @ of URL@41: a step, a tag or `latest`. None if there is no stream."""
        if (head := self.head()) is None:
            self._check_is_no_run()
            return None
        if selector != LATEST and not selector.isdecimal():
            return self.tagged(selector, head)[0]
        tag = None
        with contextlib.suppress(DamagedError):
            tag = self.tags().tags.get(selector)  # a tag may have any name
        try:
            version = head if selector == LATEST else self._with_step(head, int(selector))
        except InputError:
            if not tag:
                raise
            return self.tagged(selector, head)[0]
        if tag and tag.id != version.id:
            detail = f"it is version {version.number}, but a tag of that name is on version {tag.version}"
            raise ConflictError(f"{self.url}@{selector} has two meanings", detail=detail, hint="rename the tag")
        return version

    def tags(self) -> Tags:
        """As they are now. A poll takes two requests side by side."""
        ledger = self.tag_ledger
        ledger.forget()
        self._last_tags = number = (
            ledger.last_since(self._last_tags) if self._last_tags else ledger.last_by_hint()
        ) or 0
        return ledger.get(number) if number else Tags("", 0, {})

    def tagged(self, name: str, head: Version) -> tuple[Version, float]:
        """The version with this tag, and when the tag was put there."""
        tags = self.tags().tags
        if (tag := tags.get(name)) is None:
            known = f"its tags are {some_of(sorted(tags))}" if tags else None
            raise NotYetError(f"{self.url} has no tag {name}", detail=known, hint="`pulse tag` sets one")
        version = self.versions.find(tag.version)
        if version is None or (version.stream, version.id) != (head.stream, tag.id):
            detail = "the store may have been restored from a backup"
            raise DamagedError(f"{self.url} lacks the version of the tag {name}", detail=detail, hint="set it again")
        return version, tag.time

    def is_held(self, head: Version) -> bool:
        """Whether the head is a rollback that nobody has resumed."""
        resume = self.resumes.find(head.number) if head.restores else None
        return bool(head.restores) and not (resume and resume.version_id == head.id)

    def is_abandoned(self, version: Version, head: Version) -> bool:
        """Whether a rewind or a rollback has gone back past it."""
        turns = [head]
        while turns[-1].run_start > version.number:
            start = self.versions.get(turns[-1].run_start)
            turns += [start, self.versions.get(start.number - 1)]
        ordered = {turn.number: turn for turn in [version, *reversed(turns)]}
        return version.number in abandoned_among(list(ordered.values()))

    def select_to_keep(self, *, step: int | None, number: int | None, tag: str | None = None) -> Version:
        """For a tag or a rollback. A step may slip into what was abandoned, so only a number or a tag can name that."""
        version = self.select(step=step, number=number, tag=tag)
        if step is not None and self.is_abandoned(version, self.require_head(version.number)):
            hint = f"`pulse log` shows the steps; {option('version', version.number)} chooses it all the same"
            raise InputError(f"step {step} of {self.url} was abandoned by a rewind or a rollback", hint=hint)
        return version

    def _with_step(self, head: Version, step: int) -> Version:
        """The latest version with this step. Steps never fall between rewinds, so each such stretch is bisected."""
        last: Version | None = head
        while last:
            stretch = range(last.run_start, last.number + 1)
            place = bisect.bisect_right(stretch, step, key=self._step_of) if step <= last.step else 0
            if place and self._step_of(stretch[place - 1]) == step:
                return self.versions.get(stretch[place - 1])
            last = self.versions.find(last.run_start - 1)
        kind = NotYetError if step > head.step else InputError
        raise kind(f"{self.url} has no step {step}", detail=f"the latest is {head.step}")

    def _step_of(self, number: int) -> int:
        try:
            return self.versions.get(number).step
        except DamagedError:  # as are those of a key that is not trusted
            return -1

    def anchor_of(self, version: Version) -> StoredObject | None:
        if version.anchor or not version.anchor_due:
            return version.anchor
        if (anchor := self.anchors.find(version.number)) and anchor.version_id != version.id:
            raise DamagedError(f"{self.store.label(self.anchors.key(version.number))} is of another version")
        return version.share_of(anchor.object) if anchor else None

    def history(self, version: Version, first: int = 1) -> Iterator[Version]:
        """This version and its ancestors, as far as their records are sound. They are read in growing batches."""
        batch = 1
        fetched = version.number
        while True:
            yield version
            if version.number <= max(first, 1):
                return
            if version.number == fetched:
                self.versions.prefetch(range(max(fetched - batch, first, 1), fetched))
                fetched, batch = fetched - batch, min(2 * batch, _LARGEST_BATCH)
            try:
                parent = version.alike(self.versions.get(version.number - 1))
            except DamagedError:
                return
            if parent is None or parent.id != version.parent:
                return
            version = parent


@contextlib.contextmanager
def opened_stream(url: Url, storage_options: StorageOptions | None, trust: Keys = ()) -> Iterator[Stream]:
    with open_store(url, storage_options) as store:
        yield Stream(store, trust)
