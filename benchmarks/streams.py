"""Push and pull against copying the checkpoint, over a real, rate-limited link."""

import itertools
import os
import subprocess
from functools import partial
from pathlib import Path

import pulse_cli
from benchmarks import network, report
from benchmarks.timing import PULSE, assert_same, peak_bytes, race, remove, run, scratch
from benchmarks.workloads import checkpoint, enlarged, pair
from pulse_cli.commands.text import size

Row = tuple[str, str]


def _on_one_machine(folder: Path) -> list[Row]:
    stream, dest = folder / "stream", folder / "dest"
    first, *_ = [pulse_cli.push(checkpoint("lr-6e-6", step), stream, step=step) for step in range(12, 33)]
    rivals = {str(step): partial(run, PULSE, "pull", stream, dest, "--step", step) for step in (13, 32)}
    seconds = race(rivals, 3, partial(pulse_cli.pull, stream, dest, step=12))
    assert_same(checkpoint("lr-6e-6", 32), dest)
    records = max(file.stat().st_size for file in (stream / "versions").iterdir())
    large = [[PULSE, "push", side, folder / "large"] for side in enlarged(10)] + [
        [PULSE, "pull", folder / "large", folder / "far"]
    ]
    return [
        ("An anchor against the raw checkpoint", f"{first.anchor_bytes / first.target_bytes:.3f}x"),
        ("A version's record, of which a follower reads two or three for each patch", f"at most {records} B"),
        ("Catching up 20 patches against one", f"{seconds['32'] / seconds['13']:.1f}x the time"),
        ("Peak memory of push and pull, 2.7 GB", size(max(peak_bytes(*command) for command in large))),
    ]


def _anchor_transfer(folder: Path, config: Path) -> list[Row]:
    """1 GB, so that the link matters more than starting a process."""
    model, out, rows = enlarged(4)[0], folder / "out", []
    network.limit("1gbit")
    scp, aws = ["scp", "-qr", "-F", config], ["aws", "s3", "cp", "--quiet", "--recursive"]
    for name, copy, root, raw in (
        ("aws s3 cp", aws, "s3://bucket", "s3://bucket/raw"),
        ("scp", scp, f"ssh://hub{folder}", f"hub:{folder}/raw"),
    ):
        up = race(
            {"pulse": partial(run, PULSE, "push", model, f"{root}/anchor"), "raw": partial(run, *copy, model, raw)},
            1,
            os.sync,
        )
        down = race(
            {"raw": partial(run, *copy, raw, out), "pulse": partial(run, PULSE, "pull", f"{root}/anchor", out)},
            3,
            partial(remove, out),
        )
        assert_same(model, out)
        for way, seconds in (("up", up), ("down", down)):
            verdict = f"{seconds['raw'] / seconds['pulse']:.2f}x as fast ({seconds['pulse']:.1f} s)"
            rows.append((f"An anchor of 1.1 GB {way} at 1 Gbit/s, against `{name}`", verdict))
    return rows


def _push_to_follower(folder: Path) -> list[Row]:
    url, dest, sides = "s3://bucket/policy", folder / "follower", itertools.cycle(pair("typical"))
    run(PULSE, "push", next(sides), url)
    with subprocess.Popen(
        [PULSE, "pull", url, dest, "--follow", "--interval", "100ms"], stdout=subprocess.PIPE
    ) as follower:
        follower.stdout.readline()
        network.limit("100mbit")
        pushes = []

        def step() -> None:
            pushes.append(subprocess.Popen([PULSE, "push", next(sides), url, "--quiet"]))
            follower.stdout.readline()

        own = race({"pulse": step}, 5, lambda: [push.wait() for push in pushes])["pulse"]
        assert not any(push.wait() for push in pushes)
        follower.terminate()
    assert_same(pair("typical")[1], dest)
    copy = race(
        {"copy": partial(run, "aws", "s3", "cp", "--quiet", "--recursive", pair("typical")[1], "s3://bucket/copy")}, 1
    )
    what = "From the start of a push to verified weights at a follower, 100 Mbit/s, against one `aws s3 cp`"
    return [(what, f"{copy['copy'] / own:.1f}x as fast ({own:.2f} s)")]


def measure() -> str:
    with scratch() as folder:
        rows = _on_one_machine(folder)
    with scratch() as folder, network.far_servers(folder) as config:
        rows += _anchor_transfer(folder, config) + _push_to_follower(folder)
    return report.table(["what", "measured"], rows)
