"""Checkpoints that are read where they lie: in a store, or on the hub."""

import threading
from pathlib import Path

import pytest
import torch

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import InputError
from pulse_cli.stores import remote_files
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from tests.support import runs
from tests.support.cli import pulse
from tests.support.dead_end import DEAD_END
from tests.support.files import contents

in_every_store = pytest.mark.parametrize("place", ["s3", "ssh", "gcs"], indirect=True)


def uploaded(folder, url, options=None):
    with open_store(url, options) as store:
        for name, data in contents(folder).items():
            store.put(f"{folder.name}/{name}", data)
    return f"{url}/{folder.name}"


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(remote_files, "_RANGE", 5000)
    monkeypatch.setattr(remote_files, "_WINDOW", 100)


@in_every_store
def test_every_verb_that_only_reads_takes_a_url(place, steps, small_ranges):
    (steps[1] / "sub").mkdir()
    (steps[1] / "sub/notes #1.txt").write_text("a file in a folder")
    (steps[1] / "empty").touch()
    own = {"storage_options": place.options}
    old, new = (uploaded(step, place.url, place.options) for step in steps[:2])
    pulse_cli.diff(*steps[:2], "local.pulse")
    pulse_cli.diff(old, f"{new}/", "remote.pulse", **own)
    assert Path("remote.pulse").read_bytes() == Path("local.pulse").read_bytes()
    pulse_cli.apply(old, "remote.pulse", "out", **own)
    assert contents("out") == contents(steps[1])
    assert pulse_cli.verify("remote.pulse", old, **own).deep
    assert pulse_cli.inspect(new, **own) == pulse_cli.inspect(steps[1])
    shard = "model-00001-of-00002.safetensors"
    assert pulse_cli.inspect(f"{old}/{shard}", **own) == pulse_cli.inspect(steps[0] / shard)
    assert pulse_cli.stats([old, new], **own).steps[0].density == pulse_cli.stats(steps[:2]).steps[0].density

    for checkpoint in (old, new):
        pulse_cli.push(checkpoint, "stream", **own)
    assert pulse_cli.pull("stream", "dest", seed=old, **own).anchor is None
    assert contents("dest") == contents(steps[1])
    pulse_cli.loco_init(
        uploaded(runs.save("initial", runs.initial()), place.url, place.options), "run", trainers="a", **own
    )
    assert runs.bits(runs.pulled("run")) == runs.bits(runs.initial())
    with pytest.raises(InputError, match=f"{place.url}/absent does not exist"):
        pulse_cli.diff(old, f"{place.url}/absent", "x.pulse", **own)


def test_a_pickle_is_read_by_tensor(s3, small_ranges):
    Path("saved").mkdir()
    torch.save({f"w{number}": torch.randn(900) for number in range(9)}, "saved/pytorch_model.bin")
    assert pulse_cli.inspect(uploaded(Path("saved"), s3)) == pulse_cli.inspect("saved")


def test_a_pulled_folder_is_read_through_its_links(ssh, steps):
    pulse_cli.push(steps[0], "stream")
    pulse_cli.pull("stream", "dest")
    url = "ssh://" + ssh.split("/")[2] + str(Path("dest").absolute())
    assert pulse_cli.inspect(url) == pulse_cli.inspect(steps[0])


@pytest.mark.parametrize("threads", [2, 16])
def test_each_byte_is_downloaded_about_once(s3, monkeypatch, threads):
    url, sizes, get_range = uploaded(Simulation(width=2048).save(Path("large")), s3), [], Store.get_range
    monkeypatch.setattr(remote_files, "_RANGE", 1 << 20)
    monkeypatch.setattr(Store, "get_range", lambda *call: sizes.append(call[3]) or get_range(*call))
    size = pulse_cli.inspect(url, threads=threads).bytes
    assert size <= sum(sizes) < 1.02 * size


@in_every_store
def test_a_checkpoint_that_is_replaced_meanwhile_is_not_published(place, steps, small_ranges):
    url = uploaded(steps[0], place.url, place.options)

    def replace_it(*_):
        threading.Event().wait(1.1 if url.startswith("ssh") and not replaced else 0)  # its times are whole seconds
        with open_store(url, place.options) as store:
            for name, data in contents(steps[1]).items() if not replaced else ():
                store.put(name, data)
        replaced.append(True)

    replaced = []
    with pytest.raises(InputError, match="changed while it was read"):
        pulse_cli.push(url, "stream", storage_options=place.options, progress=replace_it)
    assert not Path("stream/versions").exists()


def test_a_watcher_waits_for_an_upload_to_finish(s3, steps, caplog):
    uploaded(steps[0], s3)
    last = steps[1] / "model-00002-of-00002.safetensors"
    late = last.rename("late")
    uploaded(steps[1], s3)
    stop = threading.Event()
    pushes = pulse_cli.watch(s3, "stream", interval=0.02, settle=0.05, stop=stop)
    assert next(pushes).step == 0
    threading.Timer(1, lambda: (late.rename(last), uploaded(steps[1], s3))).start()
    assert next(pushes).step == 1
    pushes.close()
    assert f"passing over {s3}/step-1" in caplog.text
    pulse_cli.pull("stream", "dest")
    assert contents("dest") == contents(steps[1])


def test_what_cannot_work_is_refused_by_name(s3, steps):
    url = uploaded(steps[0], s3)
    pulse_cli.diff(*steps[:2], "1.pulse")
    shard = f"{url}/model-00001-of-00002.safetensors"
    for cause, arguments in {
        "local path": ["apply", url, "1.pulse", "--in-place"],
        "web server": ["push", f"https://{DEAD_END}/model", "stream"],
        "inside the checkpoint": ["push", url, f"{url}/stream"],
        "one of the inputs": ["diff", url, steps[1], "-o", shard, "--force"],
        "on the hub": ["push", steps[0], "stream", "--base", url],
    }.items():
        assert cause in pulse(*arguments, code=2).stderr


def test_options_go_only_to_their_own_kind_of_store(s3, s3_port, ssh, steps):
    url = uploaded(steps[0], ssh)
    pulse_cli.push(url, s3, storage_options={"endpoint_url": f"http://127.0.0.1:{s3_port}"})
    assert pulse_cli.log(s3).versions[0].digest == pulse_cli.inspect(url).digest
