"""Round trips that follow one another, to MinIO and OpenSSH behind a link that delays and counts them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pulse_cli
from benchmarks import report
from benchmarks.timing import assert_same, scratch
from examples.simulated import Simulation
from tests.support import runs
from tests.support.link import link_to
from tests.support.servers import s3_server, ssh_server

ROUND_TRIP_SECONDS = 0.4  # far longer than any work between two requests, which would be taken for a trip
MIRRORED, TRAINERS = 24, 64

Options = Callable[[int], dict[str, Any]]
"""Storage options that lead to a port."""


def _count(port: int, options: Options, verb: Callable[..., object], keyword: str = "storage_options") -> int:
    with link_to(port, ROUND_TRIP_SECONDS) as link:
        verb(**{keyword: options(link.port)})
        return link.round_trips


def _counts(folder: Path, root: str, port: int, options: Options) -> list[int]:
    simulation, url, dest, direct = Simulation(), f"{root}/stream", folder / "dest", options(port)
    for _ in range(MIRRORED - 1):
        pulse_cli.push(simulation.step().save(folder / "model"), url, storage_options=direct)
    pulse_cli.pull(url, dest, storage_options=direct)
    model, count = simulation.step().save(folder / "model"), partial(_count, port, options)
    counts = [count(partial(pulse_cli.push, model, url)), count(partial(pulse_cli.pull, url, dest))]
    assert_same(model, dest)
    counts.append(count(partial(pulse_cli.mirror, url, folder / "mirror")))
    counts.append(count(partial(pulse_cli.mirror, folder / "mirror", f"{root}/mirror"), "mirror_options"))
    assert pulse_cli.verify(f"{root}/mirror", deep=True, storage_options=direct).head == MIRRORED
    return counts + _loco_counts(folder, f"{root}/run", port, options)


def _loco_counts(folder: Path, url: str, port: int, options: Options) -> list[int]:
    """In the second round. The trainer has pulled its start, and the merge has an empty disk."""
    names, direct = [f"t{number}" for number in range(TRAINERS)], {"storage_options": options(port)}
    pulse_cli.loco_init(runs.save(folder / "start", runs.initial()), url, trainers=names, **runs.IN_STEP, **direct)

    def trained(name: str, number: int) -> Callable[..., object]:
        own = {"trainer": name, "state": folder / "state"}
        pulse_cli.loco_pull(url, folder / "pulled", **own, **direct)
        weights = runs.trained(runs.load_file(folder / "pulled/model.safetensors"), [number, names.index(name)])
        return partial(pulse_cli.loco_push, runs.save(folder / "trained", weights), url, round=number, **own)

    for name in names:
        trained(name, 1)(**direct)
    pulse_cli.loco_merge(url, **direct)
    for name in names[1:]:
        trained(name, 2)(**direct)
    counts = [_count(port, options, trained(names[0], 2))]
    runs.forget_cache()
    counts.append(_count(port, options, partial(pulse_cli.loco_merge, url)))
    assert pulse_cli.loco_status(url, **direct).round == 2
    return counts


@contextlib.contextmanager
def own_home() -> Iterator[Path]:
    login = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark", "AWS_DEFAULT_REGION": "us-east-1"}
    login |= {"AWS_EC2_METADATA_DISABLED": "true", "PULSE_REAL_SERVERS": "1", "SSH_AUTH_SOCK": ""}
    with scratch(Path(tempfile.gettempdir())) as folder, mock.patch.dict(os.environ, login, HOME=str(folder)):
        yield folder


def measure() -> str:
    with own_home() as home, s3_server(home / "minio") as port:
        s3 = _counts(home, "s3://bucket", port, lambda port: {"endpoint_url": f"http://127.0.0.1:{port}"})
    with own_home() as home, ssh_server(home) as port:
        ssh = _counts(home, f"ssh://hub{home}/remote", port, lambda port: {"port": port})
    verbs = [
        "Push a patch",
        "Pull one patch",
        f"Mirror {MIRRORED} versions from the store",
        f"Mirror {MIRRORED} versions to the store",
        "`loco-push`",
        f"`loco-merge` of {TRAINERS} trainers, from an empty disk",
    ]
    return report.table(["what", "S3", "SSH, logging in included"], zip(verbs, s3, ssh, strict=True))
