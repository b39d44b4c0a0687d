import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("where", ["cpu", "compile", pytest.param("cuda", marks=needs_gpu)])
def test_the_kernels_match_the_reference_and_compile(where, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": str(int(where == "cpu")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.triton_checks", where]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
