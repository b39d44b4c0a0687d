import re
from pathlib import Path

import asyncssh
import numpy as np
import pytest

from pulse_cli import InputError, StoreError
from pulse_cli.stores.opening import open_store
from tests.support.link import link_to


@pytest.fixture
def config(ssh, ssh_home):
    return (ssh_home / ".ssh/config").read_text()


def connect(url, config):
    Path("config").write_text(config)
    with open_store(url, {"config": "config"}) as store:
        assert store.get("absent") is None


@pytest.mark.parametrize("host", ["hub", "behind"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("IdentityFile", "IdentityFile ~/.ssh/absent\nIdentityFile %d/.ssh/%h\nIdentityFile"),
        ("known_hosts", "known_hosts ~/.ssh/absent\nGlobalKnownHostsFile /absent"),
        ("\n", " # it's a comment\n"),
    ],
    ids=["missing key", "missing known hosts", "comments"],
)
def test_a_config_that_openssh_accepts(host, old, new, ssh, config, tmp_path):
    Path("included").write_text(config.replace(old, new))
    connect(ssh.replace("hub", host, 1), f"Include {tmp_path}/includ*\n")


@pytest.mark.parametrize("files", ["none", "/absent", "/dev/null"])
def test_no_config_turns_the_check_of_host_keys_off(files, ssh, config):
    with pytest.raises(StoreError, match="host key"):
        connect(ssh, f"UserKnownHostsFile {files}\n{config}")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [("Port x # no number", "config line 1"), ("Include {}/config", "includes itself"), ("ProxyJump hub", "circle")],
)
def test_a_bad_config_is_bad_input(lines, cause, ssh, config, tmp_path):
    with pytest.raises(InputError, match=cause):
        connect(ssh, f"{lines.format(tmp_path)}\n{config}")


def test_a_server_may_send_short_blocks(ssh, monkeypatch):
    data, read = np.random.default_rng(0).bytes(300_000), asyncssh.SFTPClientFile.read
    monkeypatch.setattr(asyncssh.SFTPClientFile, "read", lambda file, size, at: read(file, min(size, 70_000), at))
    with open_store(ssh) as store:
        store.put("key", data)
        assert b"".join(store.chunks("key")) == data


def test_a_failed_write_replaces_nothing(ssh, monkeypatch, tmp_path):
    async def full(*_):
        raise asyncssh.SFTPFailure("no space")

    with open_store(ssh) as store:
        store.put("key", b"old")
        monkeypatch.setattr(asyncssh.SFTPClientFile, "write", full)
        with pytest.raises(StoreError, match="no space"):
            store.put("key", b"new")
        assert (store.get("key"), store.objects("")) == (b"old", {"key": 3})


def test_round_trips_of_logging_in_and_of_each_request(ssh, config):
    with open_store(ssh) as store:
        store.put("folder/key", b"x" * 600_000)
    port = int(re.search(r"Port (\d+)", config)[1])
    with link_to(port, 0.1) as link, open_store(ssh, {"port": link.port}) as store:
        store.size("absent")
        logged_in = link.round_trips
        store.get("folder/key", 600_000)
        store.put("folder/key", b"y")
        # 9 + 1 and 2 + 3. A busy machine may split requests that were sent together.
        assert logged_in <= 11
        assert link.round_trips - logged_in <= 7
