"""Real servers on loopback. Where one is not installed a stand-in serves, unless PULSE_REAL_SERVERS is set."""

import contextlib
import functools
import getpass
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.cli import eventually
from tests.support.files import ROOT


class Place(NamedTuple):
    """Where a test writes, and where it reads the same objects."""

    url: str
    options: dict
    read_url: str


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(command, port, env=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **quiet) as process:
        try:
            eventually(lambda: _listens(port) or process.poll() is not None)
            assert process.poll() is None, f"{command[0]} did not start"
            yield port
        finally:
            process.kill()


@contextlib.contextmanager
def http_server(handler, port=0):
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    server_class = type(
        "Server", (http.server.ThreadingHTTPServer,), {"request_queue_size": 128, "handle_error": lambda *_: None}
    )
    with server_class(("127.0.0.1", port), quiet) as server:
        threading.Thread(target=functools.partial(server.serve_forever, 0.02), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def static_files(folder):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=str(folder))

    return Handler


def program(name, stand_in):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/bin"), "/usr/sbin"]))
    if not found:
        assert not os.environ.get("PULSE_REAL_SERVERS"), f"{name} is not installed"
        warnings.warn(f"{name} is not installed, so {stand_in} stands in for it", stacklevel=1)
    return found


@contextlib.contextmanager
def s3_server(folder):
    """Its port. It has a bucket named `bucket`, and takes the keys in the environment."""
    import s3fs

    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    if minio := program("minio", "moto"):
        command = [minio, "server", folder, "--address", f"127.0.0.1:{port}"]
    login = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    with serving(command, port, login | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}):

        def has_bucket():
            with contextlib.suppress(OSError):
                s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}").call_s3("create_bucket", Bucket="bucket")
                return True

        eventually(has_bucket)
        yield port


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3_port}")
    return f"s3://bucket/{uuid.uuid4().hex}"


def make_ssh_home(home, port, host="127.0.0.1"):
    """Keys, a client's config with the alias `hub`, and a server's config."""
    import asyncssh

    (folder := home / ".ssh").mkdir(mode=0o700)
    for name in ("host", "key"):
        key = asyncssh.generate_private_key("ssh-ed25519")
        key.write_private_key(folder / name)
        key.write_public_key(folder / f"{name}.pub")
        (folder / name).chmod(0o600)
    (folder / "known_hosts").write_text(f"{host} {(folder / 'host.pub').read_text()}")
    login = f"HostName {host}\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/key\n"
    login += f"UserKnownHostsFile {folder}/known_hosts\n"
    (folder / "config").write_text(f"Host hub\n{login}Host behind\n{login}ProxyJump hub\n")
    (folder / "sshd_config").write_text(
        f"ListenAddress {host}:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/key.pub\nPidFile none\n"
        "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    return folder


@contextlib.contextmanager
def ssh_server(home):
    port = free_port()
    folder = make_ssh_home(home, port)
    command = [sys.executable, Path(__file__).with_name("sftp_stand_in.py"), folder, port]
    if sshd := program("sshd", "asyncssh"):
        command = [sshd, "-D", "-f", folder / "sshd_config"]
    with serving(command, port):
        yield port


@pytest.fixture(scope="session")
def ssh_home(tmp_path_factory):
    with ssh_server(home := tmp_path_factory.mktemp("home")):
        yield home


@pytest.fixture
def ssh(ssh_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(ssh_home))
    return f"ssh://hub{tmp_path}/remote"


@pytest.fixture(scope="session")
def gcs_options():
    port = free_port()
    with serving([sys.executable, Path(__file__).with_name("gcs_emulator.py"), port], port):
        yield {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}


@pytest.fixture(params=["folder", "s3", "ssh", "gcs", "http"])
def place(request, tmp_path):
    if request.param in ("s3", "ssh"):
        yield Place(url := request.getfixturevalue(request.param), {}, url)
    elif request.param == "gcs":
        yield Place(url := f"gs://bucket/{uuid.uuid4().hex}", request.getfixturevalue("gcs_options"), url)
    elif request.param == "folder":
        yield Place(url := str(tmp_path / "store"), {}, url)
    else:
        with http_server(static_files(tmp_path)) as port:
            yield Place(str(tmp_path / "store"), {}, f"http://127.0.0.1:{port}/store")
