"""What a released format stored must open for good. Each folder beside this file is one format version."""

import json
import shutil
from pathlib import Path

import pytest

import pulse_cli
from pulse_cli.kernels.choice import available
from pulse_cli.patches.locations import opened_patch
from tests.golden.second_decoder import decode
from tests.support import runs
from tests.support.files import contents

VERSIONS = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def golden(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def new_key():
    """No private key is kept with the golden streams."""
    pulse_cli.rekey("stream", key := pulse_cli.keygen("new").private_key_file, force=True)
    return key


@pytest.mark.parametrize("kernel", available())
@pytest.mark.parametrize("name", ["context", "plain", "anchor"])
def test_patches_apply(golden, name, kernel, monkeypatch):
    monkeypatch.setenv("PULSE_KERNEL", kernel)
    pulse_cli.apply("base", f"{name}.pulse", "out")
    assert contents("out") == contents("target")


def test_a_stream_is_read_and_continued(golden):
    assert pulse_cli.verify("stream", deep=True, trust="key.pub").first_kept == 3
    pulse_cli.pull("stream", "dest", trust="key.pub")
    assert contents("dest") == contents("target")
    assert pulse_cli.push("base", "stream", sign_key=new_key()).version == 5


def test_a_run_and_a_trainers_state_are_read_and_continued(golden):
    assert pulse_cli.verify("run", deep=True).head == 3
    pulse_cli.loco_push("next", "run", trainer="b", round=4, state="state")
    pulse_cli.loco_merge("run")
    assert runs.bits(runs.pulled("run")) == runs.bits(runs.load_file("round-4/model.safetensors"))


def test_the_sparse_coder_still_writes_the_newest_golden_bytes():
    def sparse_blocks(path):
        with opened_patch(path) as patch:
            return [patch.payload(number) for number, mode in enumerate(patch.modes) if mode == 1]

    pulse_cli.diff(VERSIONS[-1] / "base", VERSIONS[-1] / "target", "patch")
    assert sparse_blocks("patch") == sparse_blocks(VERSIONS[-1] / "context.pulse") != []


def test_the_specification_is_enough_for_a_second_decoder():
    file, modes = contents(VERSIONS[-1] / "base/model.safetensors"), set()
    start = 8 + int.from_bytes(file[:8], "little")
    spans = [entry["data_offsets"] for name, entry in json.loads(file[8:start]).items() if name != "__metadata__"]
    for patch in VERSIONS[-1].glob("*.pulse"):
        files, used = decode(patch.read_bytes(), [file[start + first : start + last] for first, last in spans])
        assert files == contents(VERSIONS[-1] / "target")
        modes |= used
    assert modes == {0, 1, 2, 3, 4}


def test_a_stream_in_lanes_is_read_and_continued():
    """Format 2, as a Publisher with a group wrote it."""
    shutil.copytree(Path(__file__).with_name("lanes"), ".", dirs_exist_ok=True)
    assert pulse_cli.verify("stream", deep=True, trust="key.pub").head == 3
    assert pulse_cli.pull("stream", "dest", version=2, trust="key.pub").patches == 1
    assert contents("dest") == contents("version-2")
    assert pulse_cli.push("version-2", "stream", sign_key=new_key()).density < 0.1


@pytest.mark.parametrize("kernel", available())
def test_a_run_of_format_2_is_read_and_continued(kernel, monkeypatch):
    """It has both gates, a rewind, late shards that are merged and pending, and a start that is handed out."""
    monkeypatch.setenv("PULSE_KERNEL", kernel)
    shutil.copytree(Path(__file__).with_name("loco-2"), ".", dirs_exist_ok=True)
    assert pulse_cli.verify("run", deep=True).head == 5
    pulse_cli.loco_push("a6", "run", trainer="a", round=6, state="state")
    assert pulse_cli.loco_merge("run").late == {"b": [5]}
    assert runs.bits(runs.pulled("run")) == runs.bits(runs.load_file("round-6/model.safetensors"))
    assert pulse_cli.verify("signed", deep=True, trust="merge.pub").head == 1
    assert pulse_cli.loco_status("signed", trust="merge.pub").ready


@pytest.mark.parametrize("kernel", available())
def test_a_run_of_format_3_is_read_and_continued(kernel, monkeypatch):
    """It has merged shards, statistics, shards that are delivered ahead, and a start that is guessed from them."""
    monkeypatch.setenv("PULSE_KERNEL", kernel)
    shutil.copytree(Path(__file__).with_name("loco-3"), ".", dirs_exist_ok=True)
    assert pulse_cli.verify("run", deep=True).head == 3
    pulse_cli.loco_push("a6", "run", trainer="a", state="state")
    assert pulse_cli.loco_merge("run").merged == [4, 5, 6]
    assert runs.bits(runs.pulled("run")) == runs.bits(runs.load_file("round-6/model.safetensors"))
    assert pulse_cli.verify("signed", deep=True, trust="merge.pub").head == 1


def test_a_resume_and_a_change_of_key_are_read():
    shutil.copytree(Path(__file__).with_name("fleet-3"), ".", dirs_exist_ok=True)
    assert pulse_cli.verify("resumed", deep=True, trust="key.pub").head == 4
    pulse_cli.pull("resumed", "dest", trust="key.pub")
    assert contents("dest") == contents("step-4")
    for record in Path("resumed").glob("*/0000000004.json"):
        record.unlink()
    pulse_cli.rekey("resumed", key := pulse_cli.keygen("new").private_key_file, force=True)
    assert pulse_cli.push("step-4", "resumed", step=4, sign_key=key).version == 4  # the hold is lifted


@pytest.mark.parametrize("folder", ["fleet-2", "fleet-3"])
def test_tags_rollbacks_reports_and_public_bases_are_read(folder):
    shutil.copytree(Path(__file__).with_name(folder), ".", dirs_exist_ok=True)
    pulse_cli.prune("stream", keep_last=1, grace=0, dry_run=True)
    assert pulse_cli.verify("stream", deep=True, trust="key.pub").first_kept == 4
    for tag, step in (("old", 2), ("stable", 4)):
        pulse_cli.pull("stream", "dest", tag=tag, trust="key.pub")
        assert contents("dest") == contents(f"step-{step}")
    assert [version.step for version in pulse_cli.log("stream").versions if version.abandoned] == [5]
    assert [(w.name, w.version, w.lag) for w in pulse_cli.workers("stream").workers] == [("worker", 2, 0)]
    assert pulse_cli.log("from-the-hub").versions[0].base.startswith("hf://sentence-transformers/")
