import os

import pytest
from hypothesis import HealthCheck, settings

from examples.simulated import Simulation

pytest_plugins = ["tests.support.servers"]

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile pulse anew

# No test may find real credentials, or ask a cloud's metadata address for some.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "SSH_AUTH"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-access",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in a folder of its own, with a cache and a state folder of its own."""
    private = tmp_path_factory.mktemp("private")
    monkeypatch.setenv("PULSE_CACHE_DIR", str(private / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(private / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def steps(tmp_path):
    """Five simulated checkpoints in a row, each in two shards."""
    simulation = Simulation()
    return [simulation.step().save(tmp_path / "ckpt" / f"step-{step}", shards=2) for step in range(5)]
