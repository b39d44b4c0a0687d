import sys

import pytest

from tests.faults.soak import soak


@pytest.mark.in_a_ram_disk
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_nothing_piles_up(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    result = soak(50)
    early, late = result["early"], result["late"]
    assert result["faults"] > 5
    assert late["open_files"] <= early["open_files"]
    assert late["threads"] <= early["threads"]
    assert late["objects"] < 30
