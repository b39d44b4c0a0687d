import shutil
import subprocess
import sys

import pytest

from tests.support.files import ROOT


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs GCC's sanitisers on Linux")
def test_a_short_seeded_run_under_the_sanitisers():
    done = subprocess.run([sys.executable, "-m", "tests.fuzz", "500"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
