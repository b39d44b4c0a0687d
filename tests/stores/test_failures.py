import errno
import os
import random
import socket
import sys
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import InputError, StoreError, staging
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import redacted
from tests.support.cli import pulse
from tests.support.files import contents
from tests.support.proxy import proxy_to
from tests.support.servers import free_port, http_server, program, static_files


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("PULSE_STORE_RETRIES", "1")
    monkeypatch.setenv("PULSE_STORE_TIMEOUT", "0.5")


def test_push_and_pull_get_through_a_bad_network(s3, s3_port, steps, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_RETRIES", "12")
    draws = random.Random(0)
    with proxy_to(s3_port) as traffic:
        traffic.fault = lambda *_: draws.choice([500, 503, "drop", "cut", "lose"]) if draws.random() < 0.25 else None
        options = {"storage_options": {"endpoint_url": traffic.url}}
        for number, step in enumerate(steps):
            assert pulse_cli.push(step, s3, step=number, **options).version == number + 1
            pulse_cli.pull(s3, "dest", **options)
            assert contents("dest") == contents(step)
    assert pulse_cli.verify(s3, deep=True).head == 5


def test_a_broken_download_is_resumed_by_the_next_process(s3, s3_port, monkeypatch):
    model = Simulation(width=1500).save(Path("model"))
    anchor = pulse_cli.push(model, s3).anchor_bytes
    monkeypatch.setenv("PULSE_STORE_RETRIES", "0")
    with proxy_to(s3_port) as traffic:
        traffic.fault = lambda _, path: "cut" if "objects" in path else None
        with pytest.raises(StoreError):
            pulse_cli.pull(s3, "dest", storage_options={"endpoint_url": traffic.url})
    assert pulse_cli.pull(s3, "dest").downloaded_bytes < 0.9 * anchor
    assert contents("dest") == contents(model)


@pytest.mark.parametrize("url", ["s3://bucket/x", "http://127.0.0.1:{}/x", "ssh://127.0.0.1:{}/x", "gs://bucket/x"])
@pytest.mark.parametrize("is_silent", [False, True], ids=["refused", "silent"])
def test_an_outage_never_looks_like_an_empty_stream(url, is_silent, impatient, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if is_silent else free_port()
        options = {"endpoint_url": f"http://127.0.0.1:{port}"} if "bucket" in url else {}
        with pytest.raises(StoreError, match="cannot reach"):
            pulse_cli.pull(
                url.format(port), "dest", storage_options=options | ({"token": "anon"} if "gs:" in url else {})
            )
    assert not Path("dest").exists()


@pytest.mark.parametrize("status", [401, 403, 500])
def test_a_refusal_over_http_is_reported_without_the_credentials(status, tmp_path, impatient):
    with http_server(static_files(tmp_path)) as port, proxy_to(port) as traffic:
        traffic.fault = lambda *_: status
        url = traffic.url.replace("://", "://user:hunter22@") + "/s?signature=sesame99"
        done = pulse("pull", url, "dest", code=6, env={"PULSE_STORE_TIMEOUT": "30"})
    assert str(status) in done.stderr
    assert "hunter22" not in done.stderr
    assert "sesame99" not in done.stderr


def test_bad_s3_credentials_and_a_missing_bucket(s3, steps):
    with pytest.raises(StoreError, match="bucket"):
        pulse_cli.push(steps[0], "s3://absent/x")
    if program("minio", "moto"):  # the stand-in takes any key
        done = pulse("log", s3, "--storage-option", "key=someone", "--storage-option", "secret=hunter22", code=6)
        assert "access denied" in done.stderr
        assert "hunter22" not in done.stderr


def test_no_credential_is_stored(tmp_path, steps):
    pulse_cli.push(steps[0], "stream")
    with http_server(static_files(tmp_path)) as port:
        result = pulse_cli.pull(
            f"http://user:hunter22@127.0.0.1:{port}/stream", "dest", on_update="echo $PULSE_URL > url"
        )
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"hunter22" not in stored + repr(result).encode()


def test_ssh_checks_host_keys_and_logins_and_can_jump(ssh, steps):
    pulse_cli.push(steps[0], ssh.replace("ssh://hub", "sftp://behind"))
    Path("no_hosts").touch()
    with pytest.raises(StoreError, match="host key"):
        pulse_cli.log(ssh, storage_options={"known_hosts": "no_hosts"})
    with pytest.raises(StoreError, match="access denied"):
        pulse_cli.log(ssh, storage_options={"client_keys": [str(Path.home() / ".ssh/host")]})
    assert len(pulse_cli.log(ssh).versions) == 1


def test_a_store_that_cannot_create_exclusively_is_detected(steps, monkeypatch):
    monkeypatch.setattr(FolderBackend, "create", FolderBackend.put)
    with pytest.raises(StoreError, match="exclusively"):
        pulse_cli.push(steps[0], "stream")
    assert pulse_cli.push(steps[0], "stream", storage_options={"single_writer": True}).pushed


def test_any_fsspec_protocol_serves_and_an_unknown_one_is_bad_input(steps, tmp_path):
    pulse_cli.push(steps[0], url := f"memory://{tmp_path.name}")
    pulse_cli.pull(url, "dest")
    assert contents("dest") == contents(steps[0])
    with pytest.raises(InputError, match="nonsense"):
        pulse_cli.log("nonsense://x")
    with http_server(static_files(tmp_path)) as port, pytest.raises(InputError, match="reading only"):
        pulse_cli.push(steps[0], f"http://127.0.0.1:{port}/x")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pulse_cli.stores.s3", None)
    with pytest.raises(InputError) as raised:
        pulse_cli.log("s3://bucket/x")
    assert raised.value.hint == "pip install 'pulse-delta[s3]'"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://h/b/?sig=SECRET", "http://h/b/"),
        ("https://me@corp.example:SECRET@h/b?a=SECRET", "https://h/b"),
        ("sftp://me@corp.example:SECRET@h:22/b", "sftp://me@corp.example@h:22/b"),
        ("s3://key:SEC/RET@bucket/x", "s3://key@bucket/x"),
        ("https://SECRET@h/b and ssh://u:SEC RET@h/c", "https://h/b and ssh://u@h/c"),
        ("http://h:8000/policy@v2", "http://h:8000/policy@v2"),
    ],
)
def test_urls_are_shown_without_their_secrets(url, shown):
    assert redacted(url) == shown


def test_a_patch_at_a_url_replaces_nothing_else_without_force(s3, steps):
    with open_store(s3) as store:
        store.put("weights", b"precious")
    for url in (f"{s3}/weights", (steps[1] / "config.json").as_uri()):
        with pytest.raises(InputError):
            pulse_cli.diff(steps[0], steps[1], url)
    pulse_cli.diff(steps[0], steps[1], f"{s3}/weights", force=True)
    assert pulse_cli.diff(steps[0], steps[1], f"{s3}/weights") == pulse_cli.inspect(f"{s3}/weights")


def test_writers_to_a_folder_spare_each_others_work_without_a_shared_lock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    (foreign := Path("store/.pulse-tmp-elsewhere-1")).mkdir(parents=True)
    with open_store("store") as store, monkeypatch.context() as patch:
        store.put("a", b"")
        patch.setattr("fcntl.flock", unsupported)
        with staging.workspace(Path("store")) as ours:
            store.put("a", b"")
            assert (foreign.exists(), ours.exists()) == (True, True)
        os.utime(foreign, (0, 0))
        store.put("a", b"")
    assert not foreign.exists()
