"""The folder of vLLM's plug-in, which lies in memory and is lost with every restart."""

import shutil
from pathlib import Path

import pulse_cli
from examples.simulated import Simulation
from pulse_cli.folders import cached
from pulse_cli.sync.folder_update import opened_updater


def pulled(*, is_restart):
    if is_restart:
        shutil.rmtree("dest", ignore_errors=True)
    with opened_updater("stream", "dest", {}, cache=Path("cache")) as updater:
        result = updater.follow_once()
        updater.cached.renew_cache()
    assert pulse_cli.inspect("dest").digest == result.digest
    return result


def test_a_restart_downloads_only_what_is_new_and_the_cache_stays_small(monkeypatch):
    monkeypatch.setattr(cached, "_MOST_PATCHES", 0.05)
    simulation, renewals = Simulation(), set()
    for step in range(80):
        pushed = pulse_cli.push(simulation.step().save(Path("step")), "stream", anchor_every=3)
        result = pulled(is_restart=step % 7 == 0)
        assert result.downloaded_bytes == (pushed.patch_bytes if step else pushed.anchor_bytes)
        renewals |= {path.name for path in Path("cache/.pulse/versions").iterdir()}
    assert 1 <= len(renewals) < 20
    assert sum(file.stat().st_size for file in Path("cache/.pulse").glob("downloads/*")) < 0.06 * pushed.target_bytes


def test_a_damaged_cache_is_downloaded_again(steps):
    for step in steps[:2]:
        pulse_cli.push(step, "stream")
        pulled(is_restart=False)
    for file in Path("cache/.pulse/downloads").iterdir():
        file.write_bytes(file.read_bytes()[::-1])
    assert pulled(is_restart=True).downloaded_bytes
