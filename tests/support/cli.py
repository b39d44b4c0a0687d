"""The real command, as a process."""

import contextlib
import json
import os
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "pulse_cli"]


def pulse(*arguments, code=0, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=200,
        **{"text": True} | options,
    )
    assert done.returncode == code, (done.stdout, done.stderr)
    assert "Traceback" not in str(done.stderr)
    return done


def pulse_json(*arguments, **options):
    return json.loads(pulse(*arguments, "--json", **options).stdout)


@contextlib.contextmanager
def running(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=90, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result
