"""The C coder, compiled for 64-bit ARM and run under qemu."""

import io
import itertools
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pulse_cli.kernels import sparse_reference
from pulse_cli.kernels.words import BF16, word_format

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SOURCES = Path(__file__).parents[2] / "kernels/c"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR))) and not os.environ.get("PULSE_REAL_SERVERS"),
    reason=f"{COMPILER} or {EMULATOR} is not installed",
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "driver"
    scan, build = program.with_name("scan.o"), [COMPILER, "-std=gnu11", "-I", SOURCES]
    subprocess.run([*build, "-O3", "-c", SOURCES / "scan.c", "-o", scan], check=True)
    rest = [Path(__file__).with_name("coder_driver.c"), SOURCES / "locate.c", SOURCES / "sparse.c"]  # slow to optimise
    subprocess.run([*build, "-static", scan, *rest, "-o", program], check=True)
    return program


def cases():
    draws = np.random.default_rng(0)
    dtypes, sizes = ["BF16", "F16", "I16", "F32", "F8_E4M3"], [1, 64, 1000, 16384, 40_001]
    for words, size, share in itertools.product(map(word_format, dtypes), sizes, [0, 0.02, 0.9]):
        base = draws.integers(0, 256, size * words.width, np.uint8).view(words.unsigned)
        if words == BF16 and share < 0.5:  # like weights, which fill every class
            base = (draws.normal(0, 0.02, size).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        steps = draws.choice([-256, -2, -1, 1, 3, 128], size) * (draws.random(size) < share)
        yield words, base, (base + steps).astype(words.unsigned)


@pytest.mark.parametrize("level", ["0", "1"], ids=["portable", "neon"])
def test_arm_gives_the_bytes_of_the_reference(driver, level):
    given = b"".join(
        struct.pack("<4I", *words, len(base)) + base.tobytes() + new.tobytes() for words, base, new in cases()
    )
    answers = io.BytesIO(subprocess.check_output([EMULATOR, driver, level], input=given))

    def answer():
        return answers.read(*struct.unpack("<I", answers.read(4)))

    for words, base, target in cases():
        payload, _ = sparse_reference.encode(base.view(np.uint8), target.view(np.uint8), words, True)
        assert answer() == payload, (words, len(base))
        assert answer() == target.tobytes(), (words, len(base))
        assert answer() == np.flatnonzero(base != target).astype("<u4").tobytes(), (words, len(base))
