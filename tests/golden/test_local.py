"""What a release left on a worker's own disk opens, and what it left half done is finished."""

import json
import os
import shutil
from pathlib import Path

import pytest

import pulse_cli
from tests.golden.make_local import HOOK
from tests.support.files import contents, leftovers

RELEASES = sorted((Path(__file__).parent / "local").iterdir())


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    """With the files' times, which git does not keep."""
    shutil.copytree(request.param, ".", symlinks=True, dirs_exist_ok=True)
    for record in Path().glob("**/versions/*/.pulse-version.json"):
        for path, stamp in json.loads(record.read_bytes())["record"]["stamps"].items():
            time = int(stamp.partition("@")[2])
            os.utime(record.parent / path, ns=(time, time))


def test_a_pulled_folder_knows_its_version_and_that_its_hook_ran():
    status = pulse_cli.status("stream", "pulled", max_lag=1)
    assert (status.ready, status.version, [hook.version for hook in status.hooks]) == (True, 1, [1])
    assert not pulse_cli.pull("stream", "pulled", version=1, on_update=HOOK).updated
    result = pulse_cli.pull("stream", "pulled", on_update=HOOK)
    assert (result.anchor, result.patches) == (None, 1)
    assert contents("pulled") == contents("step-2")
    assert Path("hook-runs").read_text().split() == ["1", "2"]


def test_an_interrupted_apply_in_place_is_finished():
    with pytest.raises(pulse_cli.InputError, match="half updated"):
        pulse_cli.inspect("half-applied")
    pulse_cli.apply("half-applied", "2.pulse", in_place=True)
    assert contents("half-applied") == contents("step-2")
    assert not leftovers("half-applied")


def test_an_interrupted_pull_in_place_is_finished_from_its_journal():
    assert not pulse_cli.status("stream", "half-pulled").ready
    shutil.rmtree("stream/objects")
    assert pulse_cli.pull("stream", "half-pulled", in_place=True).version == 2
    assert contents("half-pulled") == contents("step-2")
    assert not leftovers("half-pulled")
