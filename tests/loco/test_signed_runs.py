import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import pulse_cli
from pulse_cli import DamagedError, InputError
from pulse_cli.formats.loco import Delivery, Round, Settings
from pulse_cli.formats.records import seal, unseal
from pulse_cli.loco.run import opened_run
from tests.support.files import flip, only
from tests.support.runs import bits, forget_cache, initial, pulled, start, train

pytestmark = pytest.mark.in_a_ram_disk


def signed(url="run", **settings):
    return start(url, sign_key="merge", trainer_keys={"a": "a.pub", "b": "b.pub"}, **settings)


def play_round(url="run"):
    for name in "ab":
        train(url, name, trust="merge.pub")(sign_key=name)
    return pulse_cli.loco_merge(url, sign_key="merge", trust="merge.pub")


@pytest.fixture(autouse=True)
def keys(isolated):
    for name in ("merge", "a", "b", "stranger"):
        pulse_cli.keygen(name)


def test_a_signed_run_works_from_start_to_prune():
    assert signed(send=0.04, snapshot_every=2) == signed(send=0.04, snapshot_every=2)
    for _ in range(3):
        play_round()
    pulse_cli.loco_set("run", rewind_to=1, add="c", trainer_keys={"c": "stranger.pub"}, sign_key="merge")
    train("run", "c")(sign_key="stranger")
    assert play_round().contributors == ["a", "b", "c"]
    pulse_cli.loco_set("run", overlap=0, sign_key="merge")
    pulse_cli.prune("run", keep_last=1, grace=0)
    forget_cache()
    assert pulse_cli.verify("run", deep=True, trust="merge.pub").first_kept == 4
    assert pulse_cli.loco_merge("run", sign_key="merge", publish="stream").published == [5]
    pulse_cli.pull("stream", "served", trust="merge.pub")


def test_each_writer_needs_its_own_key():
    signed()
    start("plain")
    for call in (
        lambda key: train("run", "a")(sign_key=key),
        lambda key: pulse_cli.loco_merge("run", sign_key=key),
        lambda key: pulse_cli.loco_set("run", quorum=1, sign_key=key),
    ):
        for key in (None, "stranger", "b"):
            with pytest.raises(InputError, match=r"signed run|does not know this key"):
                call(key)
    for wrong in (
        lambda: pulse_cli.loco_merge("plain", sign_key="merge"),
        lambda: pulse_cli.loco_set("plain", trainer_keys={"a": "a.pub"}),
        lambda: pulse_cli.loco_set("run", open=True, sign_key="merge"),
        lambda: pulse_cli.loco_set("run", trainer_keys={"z": "a.pub"}, sign_key="merge"),
    ):
        with pytest.raises(InputError):
            wrong()


@pytest.mark.parametrize("key", [None, "stranger", "b", "a, in another run"])
def test_a_forged_delivery_is_refused_and_the_trainer_replaces_it(key):
    signed()
    signed("other")
    train("other", "a")(sign_key="a")
    shutil.rmtree("state")
    for folder in ("shards", "deliveries"):
        shutil.copytree(f"other/{folder}", f"run/{folder}")
    if key != "a, in another run":
        record = only(Path("run/deliveries").iterdir())
        with opened_run("run", None) as run, mock.patch("pulse_cli.loco.keys.RunKeys._accepted") as accepted:
            accepted.return_value = [Path(f"{key}.pub").read_text().strip()] if key else []
            record.write_bytes(seal(unseal(record.read_bytes(), Delivery, ""), run.keys.for_merge(key)))
    train("run", "b")(sign_key="b")
    with pytest.raises(DamagedError, match=r"a is refused.*not signed"):
        pulse_cli.loco_merge("run", sign_key="merge")
    train("run", "a")(sign_key="a")
    assert pulse_cli.loco_merge("run", sign_key="merge").contributors == ["a", "b"]


def test_forged_rounds_settings_and_starts_are_refused():
    signed()
    play_round()
    with opened_run("run", None) as run:
        forgeries: dict[str, Round | Settings] = {
            "rounds/0000000002.json": replace(run.head(), number=2),
            "settings/0000000001.json": replace(run.settings(), number=1, outer_lr=100.0),
        }
    for key, record in forgeries.items():
        shutil.copytree("run", copy := key.partition("/")[0])
        Path(copy, key).parent.mkdir(exist_ok=True)
        Path(copy, key).write_bytes(seal(record))
        with pytest.raises(DamagedError, match="not signed"):
            pulse_cli.loco_status(copy)
    start("unsigned")
    start("strange", sign_key="stranger")
    for url in ("unsigned", "strange"):
        for verb in (pulse_cli.log, pulse_cli.verify, pulse_cli.loco_status, pulse_cli.loco_merge, pulled):
            with pytest.raises(DamagedError, match="not signed"):
                verb(url, trust="merge.pub")


def test_a_page_that_fools_the_checksum_does_not_fool_the_signature():
    """The collision is simulated, by a checksum that is the same for all pages."""
    with (
        mock.patch("pulse_cli.formats.pages.page_digest", return_value=bytes(16)),
        mock.patch("pulse_cli.loco.page_files.page_digest", return_value=bytes(16)),
    ):
        signed()
        start("plain")
        for url in ("run", "plain"):
            flip(only(Path(url).rglob("*-weights-*")))
        assert bits(pulled("plain")) != bits(initial())
        with pytest.raises(DamagedError, match="not the signed one"):
            pulled("run", trust="merge.pub")
