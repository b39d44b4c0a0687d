"""MinIO and OpenSSH in a network namespace of their own, behind a link that the kernel limits. It needs root."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.timing import run
from tests.support.servers import make_ssh_home

NAMESPACE, NEAR, FAR = "pulse-benchmark", "10.213.7.1", "10.213.7.2"
_INSIDE = ["ip", "netns", "exec", NAMESPACE]


def limit(rate: str) -> None:
    for prefix, device in (([], "pulse-near"), (_INSIDE, "pulse-far")):
        run(
            *prefix,
            "tc",
            "qdisc",
            "replace",
            "dev",
            device,
            "root",
            "tbf",
            "rate",
            rate,
            "burst",
            "256kb",
            "latency",
            "50ms",
        )


@contextlib.contextmanager
def far_servers(folder: Path) -> Iterator[Path]:
    """s3://bucket and ssh://hub lead there. Gives the SSH config, which scp must be told."""
    login = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark", "AWS_DEFAULT_REGION": "us-east-1"}
    login |= {
        "AWS_ENDPOINT_URL": f"http://{FAR}:9000",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": FAR,
        "no_proxy": FAR,
    }
    login |= {
        "MINIO_ROOT_USER": "benchmark",
        "MINIO_ROOT_PASSWORD": "benchmark",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, login, HOME=str(folder)))
        run("ip", "netns", "add", NAMESPACE)
        stack.callback(run, "ip", "netns", "delete", NAMESPACE)
        run("ip", "link", "add", "pulse-near", "type", "veth", "peer", "name", "pulse-far", "netns", NAMESPACE)
        for prefix, device, address in (([], "pulse-near", NEAR), (_INSIDE, "pulse-far", FAR)):
            run(*prefix, "ip", "address", "add", f"{address}/30", "dev", device)
            run(*prefix, "ip", "link", "set", device, "up")
        run(*_INSIDE, "ip", "link", "set", "lo", "up")
        ssh = make_ssh_home(folder, 22022, FAR)
        for command in (
            [shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-f", ssh / "sshd_config"],
            ["minio", "server", "--quiet", folder / "minio", "--address", f"{FAR}:9000"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen([*_INSIDE, *command])).kill)
        time.sleep(3)
        run("aws", "s3", "mb", "s3://bucket")
        yield ssh / "config"
