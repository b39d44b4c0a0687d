"""Retries, patience, and what a commit makes of a lost answer."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import StoreError, TimedOutError, waiting
from pulse_cli.formats.errors import OutageError
from pulse_cli.stores.backend import MissingError
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.objects import ObjectWriter, Uploads
from pulse_cli.stores.opening import open_store
from tests.support import runs
from tests.support.proxy import Reply
from tests.support.servers import http_server, static_files


@pytest.fixture
def no_grace(monkeypatch):
    """The store's own limits are so long that only the caller's patience can end a request."""
    monkeypatch.setenv("PULSE_STORE_TIMEOUT", "600")
    monkeypatch.setenv("PULSE_STORE_RETRIES", "10000")
    monkeypatch.setattr("pulse_cli.stores.attempts._GRACE", 0.05)
    monkeypatch.setattr("pulse_cli.stores.attempts._SILENCE", 0.05)


@pytest.fixture
def stall():
    """A fault that never answers. `reached` tells that a request has met it."""
    over = threading.Event()

    def fault(*_):
        fault.reached.set()
        assert over.wait(60)

    fault.reached = threading.Event()
    yield fault
    over.set()


def stored_object(data):
    with open_store(".") as store, Uploads(store) as uploads:
        (writer := ObjectWriter(uploads, "object")).write(data)
        return writer.finish()


def lose_the_commit(patch, folder, stale_reads):
    """The create succeeds but its answer is lost, and then reads miss the key."""
    create, read, lost = FolderBackend.create, FolderBackend.read, []

    def creating(backend, key, data):
        create(backend, key, data)
        if key.startswith(folder) and not lost:
            lost.extend([key] * (1 + stale_reads))
            raise OutageError("lost")

    def reading(backend, key, offset):
        if key in lost[1:]:
            lost.pop()
            raise MissingError
        return read(backend, key, offset)

    patch.setattr(FolderBackend, "create", creating)
    patch.setattr(FolderBackend, "read", reading)
    patch.setenv("PULSE_STORE_RETRIES", "2")
    return lost


@pytest.mark.parametrize("stale_reads", [1, 99])
@pytest.mark.parametrize("record", ["versions", "anchors", "run.json", "rounds"])
def test_nothing_committed_is_deleted(record, stale_reads, steps, monkeypatch):
    trained = {"a": runs.save("a", runs.trained(runs.initial(), 1))}

    def write():
        if record in ("versions", "anchors"):
            for number in (0, 1):
                pulse_cli.push(steps[number], "url", step=number, anchor_every=1)
        else:
            pulse_cli.loco_init(runs.save("model", runs.initial()), "url", trainers="a", snapshot_every=1)
            pulse_cli.loco_merge("url", trained, round=1)

    with monkeypatch.context() as patch:
        lost = lose_the_commit(patch, record, stale_reads)
        try:
            write()
        except OutageError:
            assert stale_reads > 1
    assert 0 < len(lost) <= stale_reads
    pulse_cli.verify("url", deep=True)


@pytest.mark.parametrize("where", ["versions", "objects"])
@pytest.mark.parametrize("is_silent", [False, True], ids=["errors", "silence"])
def test_requests_end_with_the_callers_wait(where, is_silent, web, steps, no_grace, stall):
    pulse_cli.push(steps[0], "stream")
    web.fault = lambda _, path: None if where not in path else stall() if is_silent else 503
    with pytest.raises(StoreError, match="cannot reach"):
        pulse_cli.pull(f"{web.url}/stream", "dest", wait=0.3)


def test_a_download_outlasts_the_wait_for_its_version(web, steps):
    pulse_cli.push(steps[0], "stream")
    faults = iter([503, "cut"])
    web.fault = lambda _, path: next(faults, None) if "objects" in path else None
    assert pulse_cli.pull(f"{web.url}/stream", "dest", wait=0).version == 1


def test_a_stop_ends_a_stalled_download(web, no_grace, stall):
    stored, web.fault = stored_object(b"data"), stall
    with open_store(web.url) as store, waiting.patience(None, stall.reached), pytest.raises(TimedOutError):
        Downloads(store, Path("downloads"), lambda *_: None).fetch([stored])


def test_an_interrupt_does_not_wait_for_a_stalled_download(web, no_grace, stall):
    stored, web.fault = stored_object(b"data"), stall
    with open_store(web.url) as store, Downloads(store, Path("d"), lambda *_: None).started([stored]) as transfer:
        assert stall.reached.wait(60)
    with pytest.raises(TimedOutError):
        transfer.check()


def test_progress_shows_bytes_before_a_part_is_whole(tmp_path):
    data, shown = np.random.default_rng(0).bytes(200_000), threading.Event()
    stored, reports = stored_object(data), []

    class Trickle(static_files(tmp_path)):
        def copyfile(self, source, sink):
            sink.write(source.read(1000))
            assert shown.wait(10)
            sink.write(source.read())

    def report(*progress):
        reports.append(progress)
        if progress[1]:
            shown.set()

    with (
        http_server(Trickle) as port,
        open_store(f"http://127.0.0.1:{port}") as store,
        Downloads(store, Path("downloads"), report).started([stored]) as transfer,
    ):
        transfer.check()
    assert reports[:2] == [("download", 0, len(data)), ("download", 1000, len(data))]
    assert reports[-1] == ("download", len(data), len(data))


def test_bytes_that_were_already_there_earn_no_retries(web, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_RETRIES", "2")
    pulse_cli.push(Simulation().save(Path("model")), "stream")
    web.fault = lambda _, path: "cut" if "objects" in path and len(web.requests) < 50 else None
    with pytest.raises(StoreError, match="cannot reach"):
        pulse_cli.pull(f"{web.url}/stream", "dest")


def test_retry_after_is_obeyed(web):
    Path("key").write_text("value")
    times = []
    web.fault = lambda *_: times.append(time.monotonic()) or (Reply(429, Retry_After=1) if len(times) == 1 else None)
    with open_store(web.url) as store:
        assert store.get("key") == b"value"
    assert times[1] - times[0] >= 1


def test_a_mirror_that_fails_leaves_no_gap_and_goes_on(steps, monkeypatch):
    for step in steps:
        pulse_cli.push(step, "stream", anchor_every=2)
    put = FolderBackend.put

    def failing(backend, key, data):
        if "3-patch" in key:
            raise StoreError("full")
        put(backend, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderBackend, "put", failing)
        with pytest.raises(StoreError):
            pulse_cli.mirror("stream", "mirror")
    assert pulse_cli.verify("mirror", deep=True).head == 2
    assert pulse_cli.mirror("stream", "mirror").copied_versions == 3
    assert pulse_cli.log("mirror").versions == pulse_cli.log("stream").versions
