"""The cache is bounded, never drops what is in use, and costs only time when it is gone."""

import os
import shutil
from pathlib import Path

import pytest

import pulse_cli
from pulse_cli import disk
from pulse_cli.folders.cache import cache_folder, cache_root
from pulse_cli.stores.opening import open_store
from tests.support import runs
from tests.support.cli import pulse, pulse_json
from tests.support.dead_end import DEAD_END
from tests.support.faults import run_with_fault
from tests.support.files import ROOT, contents, only


def cached():
    return [entry.url and Path(entry.url).name for entry in pulse_cli.cache().entries]


def age(folder, seconds):
    for path in [folder, *Path(folder).rglob("*")]:
        then = os.lstat(path).st_mtime - seconds
        os.utime(path, (then, then), follow_symlinks=False)


def test_the_least_recently_used_copy_goes_first(steps, monkeypatch, caplog):
    for name in "abc":
        pulse_cli.push(steps[0], name)
        age(cache_root(), 10)
    pulse_cli.push(steps[0], "a", step=0)
    assert cached() == ["a", "c", "b"]
    monkeypatch.setenv("PULSE_CACHE_SIZE", f"{2.5 * pulse_cli.cache('a').entries[0].bytes / 1000}kB")
    pulse_cli.push(steps[1], "c")
    assert cached() == ["c", "a"]
    assert "PULSE_CACHE_SIZE" in caplog.text
    monkeypatch.setenv("PULSE_CACHE_SIZE", "0")
    assert pulse_cli.push(steps[1], "b").patch_bytes
    assert cached() == ["b"]
    pulse_cli.pull("b", "dest")
    assert contents("dest") == contents(steps[1])


@pytest.mark.parametrize("lock", [".", ".pulse", ".pulse/current"])
def test_a_copy_in_use_stays(steps, lock, monkeypatch):
    pulse_cli.push(steps[0], "busy")
    folder = Path(only(pulse_cli.cache().entries).path)
    monkeypatch.setenv("PULSE_CACHE_SIZE", "0")
    with disk.locked(folder / lock, shared=True):
        pulse_cli.push(steps[0], "other")
        result = pulse_cli.cache(clear=True)
    assert [Path(only(entries).url).name for entries in (result.entries, result.cleared)] == ["busy", "other"]
    assert contents(folder) == contents(steps[0])


def test_whoever_waits_for_a_cleared_copy_waits_for_the_right_lock(steps):
    pulse_cli.push(steps[0], "stream")
    folder = Path(only(pulse_cli.cache().entries).path)
    waiting = os.open(folder / ".pulse", os.O_RDONLY)
    pulse_cli.cache(clear=True)
    assert os.path.samestat(os.fstat(waiting), (folder / ".pulse").stat())
    os.close(waiting)
    age(folder, 2 * 86400)
    pulse_cli.push(steps[0], "other")
    assert not folder.exists()


def test_a_kill_while_clearing_costs_only_time(steps):
    pulse_cli.push(steps[0], "stream")
    for nth in range(1, 100):
        was_killed = run_with_fault(lambda: pulse_cli.cache(clear=True), nth, "kill", ".")
        assert pulse_cli.push(steps[nth % 2], "stream").anchor_bytes is None
        if not was_killed:
            break
    assert 3 < nth < 99
    assert pulse_cli.verify("stream", deep=True).head == nth + 1


def test_what_the_first_release_left_is_listed_and_evicted_and_strangers_are_not(steps, monkeypatch):
    shutil.copytree(ROOT / "tests/golden/local/0.1.0/cache", cache_root(), symlinks=True)
    pulse_cli.loco_init(runs.save("model", runs.initial()), "run", trainers="a,b")
    runs.pulled("run")
    assert only(pulse_cli.cache("run").entries).purpose == "runs"
    only(cache_root().glob("runs/*/.pulse-cache.json")).unlink()
    strangers = [cache_root() / name for name in ("runs/mine/downloads/x", "runs/0123456789abcdef/x", "other/y/x")]
    for file in strangers:
        file.parent.mkdir(parents=True)
        file.write_text("not pulse's")
    assert cached() == [None, None]
    monkeypatch.setenv("PULSE_CACHE_SIZE", "1")
    pulse_cli.push(steps[0], "new")
    assert cached() == ["new"]
    assert all(file.exists() for file in strangers)


@pytest.mark.parametrize("how", ["clear", "evict"])
def test_the_files_of_others_stay_even_inside_an_entry(steps, monkeypatch, how):
    pulse_cli.push(steps[0], "stream")
    pulse_cli.loco_init(runs.save("model", runs.initial()), "run", trainers="a,b")
    runs.pulled("run")
    base, run = (Path(only(pulse_cli.cache(url).entries).path) for url in ("stream", "run"))
    theirs = {base / "notes.txt", base / ".pulse/displaced/1/config.json", run / "snapshots/results.csv"}
    theirs |= {cache_root() / f"runs/0123456789abcdef/{name}/results.csv" for name in ("snapshots", "downloads")}
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("not pulse's")
    if how == "clear":
        pulse_cli.cache(clear=True)
    else:
        monkeypatch.setenv("PULSE_CACHE_SIZE", "0")
    for _ in range(2):  # the second time, what was emptied is old enough to go
        cache_folder("bases", open_store("other"))
        age(cache_root(), 2 * 86400)
    left = {path for path in cache_root().rglob("*") if not path.is_dir() and path.name != ".pulse-cache.json"}
    assert left == theirs


def test_the_cache_is_where_the_platform_keeps_caches(monkeypatch, tmp_path):
    monkeypatch.delenv("PULSE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_root() in (tmp_path / ".cache/pulse", tmp_path / "Library/Caches/pulse")


def test_no_credential_is_stored():
    url = f"https://token22:hunter22@{DEAD_END}/policy?signature=secret22"
    (cache_folder("bases", open_store(url)) / "round.json").write_text("weights")
    assert only(pulse_cli.cache(url).entries).url == f"https://{DEAD_END}/policy"
    assert b"22:" not in (stored := only(cache_root().rglob(".pulse-cache.json")).read_bytes())
    assert b"hunter" not in stored
    assert b"secret" not in stored


def test_the_command_lists_and_clears_by_url(steps):
    for name in ("one", "two"):
        pulse_cli.push(steps[0], name)
    assert os.path.realpath("one") in pulse("cache", env={"PULSE_CACHE_SIZE": "2GiB"}).stdout
    result = pulse_json("cache", "one/", "--clear", env={"PULSE_CACHE_SIZE": "2GiB"})
    assert (result["entries"], result["limit_bytes"]) == ([], 2**31)
    assert only(result["cleared"])["bytes"] >= sum(map(len, contents(steps[0]).values()))
    assert cached() == ["two"]


def test_a_cache_that_cannot_work_names_its_variable(steps, monkeypatch):
    monkeypatch.setenv("PULSE_CACHE_SIZE", "lots")
    with pytest.raises(pulse_cli.InputError, match="PULSE_CACHE_SIZE"):
        pulse_cli.push(steps[0], "stream")
    monkeypatch.delenv("PULSE_CACHE_SIZE")
    monkeypatch.setenv("PULSE_CACHE_DIR", str(steps[0] / "config.json/cache"))
    with pytest.raises(pulse_cli.PulseError, match="cannot write to the cache") as raised:
        pulse_cli.push(steps[0], "stream")
    assert "PULSE_CACHE_DIR" in raised.value.hint
    pulse_cli.loco_init(runs.save("model", runs.initial()), "run", trainers="a,b")
    assert runs.bits(runs.pulled("run")) == runs.bits(runs.initial())
