import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from examples.simulated import Simulation
from tests.support.dead_end import DEAD_END

pytest_plugins = ["tests.support.servers"]

RAM_DISK = Path("/dev/shm")

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile pulse anew

# No test may find real credentials, or ask a cloud's metadata address for some.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "SSH_AUTH"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-access",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL=f"http://{DEAD_END}",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip a test when it starts a process or uses a socket")


def pytest_collection_finish(session):
    def skip_if_slow(event, _):
        if event in ("subprocess.Popen", "os.fork", "socket.bind", "socket.getaddrinfo", "socket.connect"):
            pytest.skip("it needs a server, a download or a second process")

    if session.config.getoption("quick"):
        sys.addaudithook(skip_if_slow)


@pytest.fixture
def tmp_path(request, tmp_path):
    """A disk takes milliseconds to remove a folder, and the tests that are marked remove thousands."""
    if request.node.get_closest_marker("in_a_ram_disk") and RAM_DISK.is_dir():
        with tempfile.TemporaryDirectory(dir=RAM_DISK) as top:
            yield Path(tempfile.mkdtemp(dir=top))
    else:
        yield tmp_path


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with a cache and a state folder of its own."""
    private = Path(tempfile.mkdtemp(prefix="private-", dir=tmp_path.parent))
    monkeypatch.setenv("PULSE_CACHE_DIR", str(private / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(private / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def steps(tmp_path):
    """Five simulated checkpoints in a row, each in two shards."""
    simulation = Simulation()
    return [simulation.step().save(tmp_path / "ckpt" / f"step-{step}", shards=2) for step in range(5)]
