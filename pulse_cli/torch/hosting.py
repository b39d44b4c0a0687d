"""A version of a stream in the host's memory."""

import tempfile
from pathlib import Path

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.stream import Version
from pulse_cli.patches.updates import in_memory
from pulse_cli.replicas.follower import Copy, Trip, fetch
from pulse_cli.streams.stream import Stream
from pulse_cli.workers import Workers

NOTHING = Checkpoint("nothing")


def host(stream: Stream, version: Version, base: Checkpoint, workers: Workers) -> tuple[Checkpoint, Trip]:
    """The verified version, as updates over `base`, which is left as it is."""
    hosted = []
    with staging.workspace(Path(tempfile.gettempdir())) as downloads:
        copies = [Copy(base.expected, base)] if base.expected else []
        trip = fetch(
            stream, version, copies, lambda target: hosted.append(in_memory(target, base, workers)), downloads, workers
        )
    return hosted[-1], trip
