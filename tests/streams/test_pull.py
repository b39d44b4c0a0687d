import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import DamagedError, InputError, PulseError, TimedOutError
from pulse_cli.formats.records import seal
from pulse_cli.streams.stream import opened_stream
from tests.support.cli import eventually, running
from tests.support.files import contents, flip, only
from tests.support.proxy import proxy_to
from tests.support.servers import http_server, static_files

SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture
def stream(steps):
    """Five versions, with anchors at 1 and 4."""
    for number, step in enumerate(steps):
        pulse_cli.push(step, "stream", step=number, anchor_every=3)
    return "stream"


@pytest.fixture
def traffic(tmp_path):
    with http_server(static_files(tmp_path)) as port, proxy_to(port) as traffic:
        yield traffic


@pytest.mark.parametrize("in_place", [False, True])
def test_pull_takes_the_cheapest_route(stream, steps, in_place):
    def route(dest, **options):
        result = pulse_cli.pull(stream, dest, in_place=in_place, **options)
        assert contents(dest) == contents(steps[result.step])
        return result.anchor, result.patches

    assert route("a") == (4, 1)
    assert route("a") == (None, 0)
    assert route("a", version=2) == (1, 1)
    assert route("a") == (None, 3)
    assert route("b", seed=steps[2]) == (None, 2)
    assert route("c", seed=Simulation(seed=9).save(Path("stranger"))) == (4, 1)


def test_a_route_with_equal_patches(steps):
    for number in range(12):
        pulse_cli.push(steps[number % 2], "stream")
    first, *patches = [version.patch_bytes or version.anchor_bytes for version in pulse_cli.log("stream").versions]
    assert pulse_cli.pull("stream", "dest").downloaded_bytes == first + sum(patches[:2])
    assert contents("dest") == contents(steps[1])


def test_in_place_takes_over_a_copy_of_the_users(stream, steps):
    inode = (shutil.copytree(steps[1], Path("dest")) / SHARD).stat().st_ino
    assert pulse_cli.pull(stream, "dest", in_place=True).anchor is None
    assert (contents("dest"), Path("dest", SHARD).stat().st_ino) == (contents(steps[4]), inode)


@pytest.mark.parametrize("version", [3, 5])
@pytest.mark.parametrize(
    "spoil", [flip, os.remove, lambda file: os.truncate(file, 10), lambda file: file.resolve().unlink()]
)
def test_a_damaged_dest_heals(stream, steps, version, spoil):
    pulse_cli.pull(stream, "dest", version=version)
    spoil(Path("dest", SHARD))
    pulse_cli.pull(stream, "dest")
    assert contents("dest") == contents(steps[4])


@pytest.mark.parametrize("spoil", [flip, os.remove])
def test_a_broken_object_makes_pull_plan_again(stream, steps, spoil):
    pulse_cli.pull(stream, "dest", version=1)
    spoil(only(Path(stream).glob("objects/*3-patch*")))
    assert pulse_cli.pull(stream, "dest").anchor == 4
    with pytest.raises(DamagedError, match="version 3"):
        pulse_cli.verify(stream)
    with pytest.raises(DamagedError, match="cannot be rebuilt"):
        pulse_cli.pull(stream, "dest", version=3)
    assert contents("dest") == contents(steps[4])


def test_pull_never_deletes_a_file_that_it_did_not_write(steps):
    (steps[0] / "extra.txt").write_text("theirs")
    pulse_cli.push(steps[0], "stream")
    Path("dest").mkdir()
    Path("dest/config.json").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        pulse_cli.pull("stream", "dest")
    Path("dest/config.json").rename("dest/notes.txt")
    pulse_cli.pull("stream", "dest")
    pulse_cli.push(steps[1], "stream")
    pulse_cli.pull("stream", "dest")
    assert contents("dest") == contents(steps[1]) | {"notes.txt": b"mine"}


def test_waiting(stream, steps):
    with pytest.raises(InputError, match="no step 5"):
        pulse_cli.pull(stream, "dest", step=5)
    with pytest.raises(TimedOutError):
        pulse_cli.pull("absent", "dest", wait=0.1)
    threading.Timer(0.2, pulse_cli.push, [steps[0], stream]).start()
    assert pulse_cli.pull(stream, "dest", step=5, wait=60).version == 6


def test_a_current_follower_fetches_the_patch_and_little_else(steps, traffic):
    pulse_cli.push(steps[0], "stream")
    follower = pulse_cli.follow(f"{traffic.url}/stream", "dest", interval=0.01)
    next(follower)
    patch_bytes, traffic.downloaded = pulse_cli.push(steps[1], "stream").patch_bytes, 0
    assert next(follower).version == 2
    assert patch_bytes < traffic.downloaded < patch_bytes + 4000


def test_the_head_of_a_long_stream_is_found_without_a_listing(stream, traffic):
    with opened_stream(stream, None) as opened:
        last = opened.head()
    for number in range(6, 10_001):
        Path(stream, opened.versions.key(number)).write_bytes(seal(replace(last, number=number, step=number)))

    def requests(known):
        traffic.requests.clear()
        with opened_stream(f"{traffic.url}/stream", None) as remote:
            assert remote.head(known).number == 10_000
        return len(traffic.requests)

    assert requests(known=10_000) == 2
    assert requests(known=None) <= 30  # the hint is stale
    Path(stream, "versions/latest").write_text("10000")
    assert requests(known=None) == 3


@pytest.mark.in_a_ram_disk
def test_sixteen_followers_and_shared_folders_beside_pushes_and_prunes(s3):
    simulation, stop, last = Simulation(), threading.Event(), 8
    folders = [simulation.step().save(Path(str(step)), shards=2) for step in range(last + 1)]

    def follow(number):
        for result in pulse_cli.follow(s3, f"dest-{number % 12}", interval=0.1, stop=stop):
            if result.step == last:
                return contents(result.dest)

    with ThreadPoolExecutor(16) as pool:
        try:
            followers = [pool.submit(follow, number) for number in range(16)]
            for step, folder in enumerate(folders):
                pulse_cli.push(folder, s3, step=step, anchor_every=2)
                pulse_cli.prune(s3, keep_last=1, grace=0)
            assert all(follower.result(120) == contents(folders[last]) for follower in followers)
        finally:
            stop.set()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reader_of_a_sharded_dest_sees_whole_versions(stream, steps, in_place):
    versions, seen = [contents(step) for step in steps], set()
    pulse_cli.pull(stream, "dest")
    with ThreadPoolExecutor(1) as pool:
        puller = pool.submit(lambda: [pulse_cli.pull(stream, "dest", step=n % 5, in_place=in_place) for n in range(25)])
        while not puller.done():
            with pulse_cli.hold("dest") as path:
                seen.add(versions.index(contents(path)))
            if not in_place:
                assert contents(f"dest/{SHARD}") in [version[SHARD] for version in versions]
        puller.result()
    assert len(seen) > 1


def test_a_hook_gets_its_facts_and_a_copy_that_outlasts_later_pulls(stream, steps):
    hook = 'echo $PULSE_VERSION $PULSE_STEP > facts; until [ -e go ]; do sleep 0.02; done; cp -r "$PULSE_PATH" seen'
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(pulse_cli.pull, stream, "dest", version=1, on_update=hook, hook_timeout=60)
        eventually(Path("facts").exists)
        for version in (2, 3, 4):
            pulse_cli.pull(stream, "dest", version=version)
        Path("go").touch()
        first.result()
    assert (Path("facts").read_text(), contents("seen")) == ("1 0\n", contents(steps[0]))


def test_status_tells_on_disk_from_hook_succeeded(stream):
    assert not pulse_cli.status(stream, "dest").ready
    pulse_cli.pull(stream, "dest", version=3)
    assert [pulse_cli.status(stream, "dest", max_lag=lag).ready for lag in (1, 2)] == [False, True]
    with pytest.raises(PulseError, match="hook failed"):
        pulse_cli.pull(stream, "dest", on_update="echo >> tries; test -e fixed")
    status = pulse_cli.status(stream, "dest")
    assert (status.version, status.ready, status.hooks[0].version) == (5, False, None)
    assert Path("tries").read_text() == "\n" * 3
    Path("fixed").touch()
    pulse_cli.pull(stream, "dest", on_update="echo >> tries; test -e fixed")
    assert pulse_cli.status(stream, "dest").ready


def test_follow_outlives_an_outage_and_stops_on_sigterm(steps, traffic, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_RETRIES", "0")
    pulse_cli.push(steps[0], "stream")
    with running("pull", f"{traffic.url}/stream", "dest", "--follow", "--interval", "20ms") as process:
        assert process.stdout.readline().startswith("version 1, step 0")
        traffic.fault = lambda *_: 503
        assert "trying again" in process.stderr.readline()
        pulse_cli.push(steps[1], "stream")
        traffic.fault = lambda *_: None
        assert "download" in process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert contents("dest") == contents(steps[1])


def test_prune_keeps_a_chain_back_to_an_anchor_that_exists(stream, steps):
    assert not pulse_cli.prune(stream, keep_last=1).deleted  # within the grace period
    assert not pulse_cli.prune(stream, keep_last=3, grace=0).deleted
    planned = pulse_cli.prune(stream, keep_last=2, grace=0, dry_run=True)
    assert pulse_cli.verify(stream).first_kept == 1
    shutil.copytree(stream, "lame")
    flip(only(Path("lame").glob("objects/*4-anchor*")))
    assert not pulse_cli.prune("lame", keep_last=1, grace=0).deleted

    assert pulse_cli.prune(stream, keep_last=2, grace=0).deleted == planned.deleted != []
    assert [version.pruned for version in pulse_cli.log(stream).versions] == [True] * 3 + [False] * 2
    with pytest.raises(InputError, match="pruned"):
        pulse_cli.pull(stream, "dest", version=2)


def test_log_lists_the_streams_under_a_prefix_and_a_mirror_refuses_another_history(steps):
    for name in ("policy", "team/critic"):
        pulse_cli.push(steps[0], f"all/{name}")
    assert [stream.name for stream in pulse_cli.log("all").streams] == ["policy", "team/critic"]
    with pytest.raises(pulse_cli.ConflictError):
        pulse_cli.mirror("all/policy", "all/team/critic")


def test_a_follower_with_a_hook_outlives_its_dest(stream, steps):
    follower = pulse_cli.follow(stream, "dest", on_update="echo >> runs")
    next(follower)
    shutil.rmtree("dest")
    assert next(follower).anchor == 4
    assert (contents("dest"), Path("runs").read_text()) == (contents(steps[4]), "\n\n")


def test_in_place_takes_over_a_copy_without_links_and_keeps_an_edited_config(stream, steps):
    pulse_cli.pull(stream, "dest", version=2)
    (shutil.copytree("dest", Path("copy")) / "config.json").write_text("mine")
    assert pulse_cli.pull(stream, "copy", in_place=True).anchor is None
    assert contents("copy") == contents(steps[4])
    assert only(Path("copy/.pulse/displaced").glob("*/*")).read_text() == "mine"


def test_waiting_for_a_step_passes_over_the_run_that_a_rewind_gave_up(stream, steps):
    pulse_cli.push(steps[2], stream, step=2, rewind=True)
    with pytest.raises(TimedOutError):
        pulse_cli.pull(stream, "dest", step=3, wait=0.05)


@pytest.mark.parametrize("broken", ["objects/*2-patch*", "versions/*2.json"])
def test_a_mirror_goes_on_from_the_next_anchor(stream, steps, broken):
    flip(only(Path(stream).glob(broken)))
    pulse_cli.mirror(stream, "mirror")
    assert pulse_cli.verify("mirror", deep=True).first_kept == 4


@pytest.mark.parametrize("spoil", [None, "first part", "manifest", "checksum", "missing part", "short part"])
def test_a_large_anchor_is_written_as_it_arrives_and_shown_only_once_it_is_verified(spoil, monkeypatch):
    for module in ("formats.stream", "stores.objects", "stores.downloads", "replicas.follower"):
        monkeypatch.setattr(f"pulse_cli.{module}.PART_BYTES", 20_000)
    simulation = Simulation()
    for step in "ab":
        pulse_cli.push(simulation.step().save(Path(step)), "stream")
    first, middle, last = sorted(Path("stream").glob("objects/*anchor*"))
    if spoil is None:
        assert "apply" not in pulse_cli.pull("stream", "dest").seconds
        assert contents("dest") == contents("b")
        return
    {
        "first part": lambda: flip(first),
        "manifest": lambda: flip(last, -60),
        "checksum": lambda: flip(last, -1),
        "missing part": middle.unlink,
        "short part": lambda: os.truncate(middle, 100),
    }[spoil]()
    with pytest.raises(DamagedError, match="cannot be rebuilt"):
        pulse_cli.pull("stream", "dest")
    assert contents("dest") == {}
