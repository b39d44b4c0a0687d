import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import ROOT


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel_installs_outside_the_checkout_and_says_which_kernel_it_has(has_compiler, steps):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("pulse_cli", "kernels", "formats"):
        shutil.copytree(ROOT / name, Path("source", name), symlinks=True, ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, "source")
    env = os.environ | ({"CFLAGS": "-O0"} if has_compiler else {"CC": "false"})
    subprocess.run([sys.executable, "-m", "build", "-o", "dist", "source"], env=env, check=True)  # by way of an sdist
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        "site",
        *Path("dist").glob("*.whl"),
    ]
    subprocess.run(install, env=env, check=True)
    assert sorted(path.name for path in Path("site").glob("[!b]*") if "dist-info" not in path.name) == ["pulse_cli"]

    # Without `site`, the editable installation stays out of sight.
    env |= {"PYTHONPATH": os.pathsep.join(["site", *(path for path in sys.path if path.endswith("site-packages"))])}
    command = [sys.executable, "-S", "-m", "pulse_cli", "diff", *steps[:2], "-o", "patch"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert ("slow path" in done.stderr) != has_compiler
