"""Saves that verl, Lightning and torchtitan write on the CPU."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.real_engines.real_vllm import ENVIRONMENT
from tests.support.launcher import ENVIRONMENT as VARIABLES, torchrun_variables


@pytest.mark.parametrize(("framework", "ranks", "saves"), [("verl", 2, 7), ("lightning", 1, 6), ("torchtitan", 2, 6)])
def test_a_save_gives_what_a_publisher_sends(framework, ranks, saves):
    command = [ENVIRONMENT / "bin/python", "-m", "tests.real_trainers.savers", framework]
    with Path("log").open("w") as log:
        variables = [os.environ | VARIABLES | own for own in torchrun_variables(ranks)]
        processes = [subprocess.Popen(command, env=own, stdout=log, stderr=log) for own in variables]
        codes = [process.wait(600) for process in processes]
    said = Path("log").read_text()
    assert (codes, said.count("checked ")) == ([0] * ranks, saves), said[-6000:]
