"""python -m tests.fuzz CASES [FIRST_SEED] runs each target so often, on C kernels built with ASan and UBSan."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def build_and_run():
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-shared",
            "-fPIC",
            "-O1",
            "-g",
            "-ffp-contract=off",
            "-fsanitize=address,undefined",
            "-fno-sanitize-recover=all",
        ]
        sources, library = sorted(ROOT.glob("kernels/c/*.c")), f"{folder}/_native.so"
        subprocess.run(["gcc", *flags, f"-I{sysconfig.get_path('include')}", *sources, "-o", library], check=True)
        asan = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        env = {"LD_PRELOAD": asan, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc", "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:]]
        return subprocess.run(command, cwd=folder, env=os.environ | env | {"PULSE_SANITISED": library}).returncode


def run(library):
    spec = importlib.util.spec_from_file_location("pulse_cli.kernels._native", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from pulse_cli.kernels import native, scratch
    from tests.fuzz.targets import fuzz

    assert native._native.__file__ == library
    scratch.Scratch.take = lambda _, size: np.empty(size, np.uint8)  # no slack in which an overrun could hide
    os.fsync = lambda _: None
    fuzz(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)


if __name__ == "__main__":
    sys.exit(run(os.environ["PULSE_SANITISED"]) if "PULSE_SANITISED" in os.environ else build_and_run())
