"""The verb loco-merge: closes a round, and publishes its model."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, HeldError, InputError, OutageError, PulseError, TimedOutError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.wording import option
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.closing import Merger, MergeResult, why_overdue
from pulse_cli.loco.global_weights import global_weights
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.loco.trained import open_trained
from pulse_cli.pools import Progress, Threads
from pulse_cli.replicas.version_writer import Rewind, VersionWriter
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.sync.push import opened_publisher
from pulse_cli.waiting import patience, wait_for

log = logging.getLogger("pulse")


def loco_merge(
    url: Url,
    checkpoints: Mapping[str, StrPath] | None = None,
    *,
    round: int | None = None,
    wait: float | None = None,
    publish: Url | None = None,
    sign_key: StrPath | None = None,
    dry_run: bool = False,
    fail_if_overdue: bool = False,
    trust: Keys = (),
    as_model: bool = False,
    files: StrPath | None = None,
    model: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow_files: Globs = (),
    allow_secrets: Globs = (),
    allow_missing: bool = False,
    allow_nan: bool = False,
    storage_options: StorageOptions | None = None,
    publish_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> MergeResult:
    """Merge every round that may close, or only `round`. It waits up to `wait` seconds for the first.

    `checkpoints`, by trainer, are gated first, with buffers that are stored with the run.
    `publish` is a stream that gets each round's BF16 model. `sign_key` signs that stream, and a signed run.
    With `fail_if_overdue`, a round that is past its deadline without a quorum raises TimedOutError.
    """
    if checkpoints and round is None:
        raise InputError(
            f"checkpoints need {option('round')}", detail="weights do not show which round they started from"
        )
    if publish is None and publish_options:
        raise InputError(f"{option('publish_options')} needs {option('publish')}")
    pool = Threads(threads, progress)
    with patience(wait), opened_run(url, storage_options, trust) as run, contextlib.ExitStack() as stack:
        is_for_stream_alone = publish is not None and not run.start.signer
        sign = None if is_for_stream_alone or (dry_run and not sign_key) else run.keys.for_merge(sign_key)
        publisher = None
        if publish is not None:
            options = storage_options if publish_options is None else publish_options
            gate = Gate(allow_files, allow_secrets, allow_missing=allow_missing, allow_nan=allow_nan)
            publisher = stack.enter_context(opened_publisher(publish, options, None, sign_key, pool, gate))
        before = run.head().number
        merger = Merger(run, before + 1 if round is None else round, sign, pool, dry_run=dry_run)
        if round is not None:
            run.check_is_open_or_merged(round)

        if publisher:
            with contextlib.suppress(OutageError):  # an outage there must not hold up the trainers
                _next_to_publish(run, publisher.stream, before)
        published = []
        if publisher and not dry_run and wait is not None:  # what a crash left must not wait for the trainers
            with contextlib.suppress(HeldError):  # the round is merged all the same
                published += _publish(run, publisher, before)
        if checkpoints and merger.number > before:
            locate = stack.enter_context(Locator(storage_options, pool.count, url, trust=trust, progress=progress))
            view = AsModel.of(as_model, files, model, locate)
            merger.deliver(checkpoints, lambda path: open_trained(locate(path), include, exclude, view))
        result = merger.attempt() if wait is None else wait_for(merger.insist, wait)
        for name in sorted(set(checkpoints or ()).difference(result.contributors)) if merger.number <= before else ():
            log.warning("the checkpoint of %s is not used, since round %d is already merged", name, merger.number)
        last, overlap = result, max(run.settings().overlap, run.settings_at(run.round(before).settings).overlap)
        while round is None and last.merged and len(result.merged) <= overlap:  # no more were ready
            if publisher:  # now, while the cache holds that round
                with contextlib.suppress(PulseError):  # it is raised below, and must not hold up the trainers
                    run.refresh_head()
                    published += _publish(run, publisher, before)
            merger = merger.next()
            if (last := merger.attempt()).merged:
                result = replace(last, merged=result.merged + last.merged)
        if publisher and not dry_run:
            run.refresh_head()
            try:
                published += _publish(run, publisher, before)
            except PulseError as error:
                error.message = f"round {run.head().number} is merged, but not published: {error.message}"
                raise
        if fail_if_overdue and last.overdue:
            raise TimedOutError(why_overdue(last), hint="bring them back, or change the quorum with `pulse loco-set`")
        return replace(result, published=published)


def _next_to_publish(run: Run, stream: Stream, first: int) -> int:
    """A round is its version's step. A new stream starts at `first`, and no stream gets what a rewind has given up."""
    if (latest := stream.head()) is None:
        stream.check_is_free()
    elif latest.step > run.head().number and latest.step > (head := run.refresh_head().number):
        raise ConflictError(f"{stream.url} is at step {latest.step}, past round {head}", hint="publish to a new URL")
    number = max(latest.step + 1 if latest else first, run.first_kept, run.head().rewound_at)
    if latest and latest.last_rollback:  # the rounds that it has taken back stay out, published or not
        rollback = given_up = stream.versions.get(latest.last_rollback)
        while given_up.restores:
            given_up = stream.versions.get(given_up.number - 1)
        number = max(number, given_up.step + 1)
        while number <= run.head().number and run.round(number).time < rollback.time:
            number += 1
    return number


def _publish(run: Run, publisher: VersionWriter[Checkpoint], first: int) -> list[int]:
    published: list[int] = []
    latest, head = publisher.stream.head(), run.head()
    if latest and latest.step == head.number and latest.time < head.time and not latest.restores:
        published += _publish_round(run, head, publisher, Rewind.RESTART)  # a restored run has merged it anew
    while (number := _next_to_publish(run, publisher.stream, first)) <= run.head().number:
        try:
            published += _publish_round(run, run.round(number), publisher, Rewind.NO)
        except ConflictError:  # harmless if another merge came first
            if _next_to_publish(run, publisher.stream, first) == number:
                raise
    return published


def _publish_round(run: Run, merged: Round, publisher: VersionWriter[Checkpoint], rewind: Rewind) -> list[int]:
    with opened_cache(run, publisher.threads) as cache:
        model = global_weights(cache, merged, "BF16")
        model = model.without(model.files.keys() - publisher.gate.chosen(model.files))
        return [merged.number] if publisher.publish(model, merged.number, rewind).result().pushed else []
