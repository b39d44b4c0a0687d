"""Prune reads no more than its job needs, and deletes only what pulse has written."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli.formats.records import seal
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.opening import open_store
from pulse_cli.streams.stream import Stream
from tests.support import runs
from tests.support.files import only


@pytest.fixture
def reads(monkeypatch):
    keys, read = [], FolderBackend.read
    monkeypatch.setattr(FolderBackend, "read", lambda backend, key, at: keys.append(key) or read(backend, key, at))
    return keys


def push(count, anchors=()):
    simulation = Simulation(width=16)
    for number in range(1, count + 1):
        save = simulation.step().save(Path(f"ckpt/{number}"))
        pulse_cli.push(save, "stream", anchor_every=int(number in anchors))


def prune(url="stream", keep_last=1):
    return pulse_cli.prune(url, keep_last=keep_last, grace=0)


def test_an_anchor_is_read_once_for_all_its_tags_and_not_again_by_the_next_prune(reads):
    push(7, anchors=(2, 7))
    for number in range(3, 7):
        pulse_cli.tag("stream", f"eval-{number}", version=number)
    reads.clear()
    assert prune().deleted
    assert [key[:18] for key in reads if "objects/" in key] == ["objects/0000000007", "objects/0000000002"]
    reads.clear()
    assert not prune().deleted
    assert not [key for key in reads if key.startswith(("objects/", "anchors/"))]
    assert len([key for key in reads if key.startswith("versions/")]) <= 3
    pulse_cli.verify("stream", deep=True)


@pytest.mark.parametrize("keep_last", [1, 500])
def test_the_versions_between_anchors_are_not_read(reads, keep_last):
    push(3, anchors=(2,))
    versions = Stream(open_store("stream")).versions
    last = versions.get(3)
    for number in range(4, 1001):
        last = replace(last, number=number, id=f"{number:016x}", parent=last.id, chain_length=number - 2)
        Path("stream", versions.key(number)).write_bytes(seal(last))
    versions.hint(1000)
    for _ in range(2):
        reads.clear()
        assert prune(keep_last=keep_last).first_kept == 2
        assert len(reads) < 20


def test_a_stream_keeps_the_files_of_others(steps):
    push(2, anchors=(2,))
    pulse_cli.pull("stream", "dest", report="gone")
    anchor, report = only(Path("stream/objects").glob("*01-anchor*")), Path("stream/workers/gone.json")
    ours = [shutil.copy(anchor, f"{anchor}{end}") for end in (".1", ".lane-files.2", f".tmp-{'0' * 16}")]
    theirs = [f"{anchor}{end}" for end in (".backup", ".20260101", "~", ".tmp-mine")]
    theirs += ["stream/objects/0000000001-patch-1.pulse", "stream/workers/inventory.json"]
    for file in theirs:
        Path(file).write_text('{"hosts": 3}')
    for file in Path("stream/workers").iterdir():
        os.utime(file, (time.time() - 30 * 86400,) * 2)
    prune()
    assert not any(map(os.path.exists, [anchor, report, *ours]))
    assert all(map(os.path.exists, theirs))
    assert not pulse_cli.workers("stream").workers


def test_a_run_keeps_the_files_of_others():
    runs.start(snapshot_every=1)
    for _ in range(2):
        runs.merge_of("run")
    ours = [min(Path("run").glob(name)) for name in ("shards/*", "snapshots/*weights*", "deliveries/*")]
    theirs = [shutil.copy(file, f"{file}.backup") for file in ours]
    theirs += [shutil.copy(file, file.with_stem(f"{file.stem}-copy")) for file in ours]
    prune("run")
    assert not any(map(os.path.exists, ours))
    assert all(map(os.path.exists, theirs))
