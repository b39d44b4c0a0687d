"""Runs modules as processes of their own, forked from one that has done their slow imports."""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.files import ROOT

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
_PATIENCE = 600  # seconds, after which a process ends by SIGALRM


class Launcher:
    """`preload` names a module whose `preload()` does the imports. It must start no thread."""

    def __init__(self, preload, **variables):
        self._variables = ENVIRONMENT | variables
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        command = [sys.executable, "-m", __name__, preload]
        self._server = subprocess.Popen(command, cwd=ROOT, env=os.environ | self._variables, **pipes)

    def close(self):
        with self._server, contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)

    def run(self, commands, codes=None, variables=None):
        """All at once, in the current folder. Each is a module and its arguments, and may have variables of its own."""
        environments = [os.environ | self._variables | own for own in variables or [{}] * len(commands)]
        jobs = [(command.split(), str(Path.cwd()), env) for command, env in zip(commands, environments, strict=True)]
        try:
            print(json.dumps(jobs), file=self._server.stdin, flush=True)
            ended = json.loads(self._server.stdout.readline())
        except BaseException:  # the next test must not get this answer
            self.close()
            shared_launcher.cache_clear()
            raise
        assert ended == (codes or [0] * len(commands)), Path("log").read_text()[-20_000:]


@functools.cache
def shared_launcher():
    launcher = Launcher("tests.torch.groups")
    atexit.register(launcher.close)
    return launcher


def torchrun_variables(ranks):
    """What torchrun gives each rank on one host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [meeting | sizes | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _serve():
    """Returns only in a child, with its job."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # imports may print
    importlib.import_module(sys.argv[1]).preload()
    gc.freeze()  # or each child would copy every page in its first collection
    for line in sys.stdin:
        sys.stdout.flush()
        children = []
        for job in json.loads(line):
            if not (child := os.fork()):
                return job
            children.append(child)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(codes), file=answers, flush=True)
    sys.exit(0)


def _become(command, folder, environment):
    """It ends as Python does, with the hooks of threads, but without the second that tearing torch down takes."""
    signal.alarm(_PATIENCE)
    os.chdir(folder)
    os.environ.update(environment)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.argv, code = command, 1
    atexit.register(lambda: (sys.stdout.flush(), os._exit(code)))
    sys.modules.pop(command[0], None)  # or runpy would warn of a module that was preloaded
    try:
        runpy.run_module(command[0], run_name="__main__")
        code = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            code = ending.code or 0
        raise


if __name__ == "__main__":
    _become(*_serve())
