"""Real processes that wait, meet faults, and are told to end."""

import contextlib
import errno
import inspect
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

import pulse_cli
from pulse_cli import disk, waiting
from pulse_cli.commands.main import app
from pulse_cli.formats.errors import OutageError
from pulse_cli.sync.options import PullOptions, PushOptions
from tests.support import runs
from tests.support.cli import COMMAND, eventually, pulse, running
from tests.support.engines import serving
from tests.support.files import contents
from tests.support.proxy import proxy_to
from tests.support.servers import http_server, static_files
from tests.support.vllm_stand_in import VllmStandIn

LIMIT = 20  # seconds to end, on a busy machine; each stall here lasts longer


@pytest.fixture
def traffic(steps):
    pulse_cli.push(steps[0], "stream")
    with http_server(static_files(Path.cwd())) as port, proxy_to(port) as traffic:
        yield traffic


@pytest.fixture
def stall():
    """A call that hangs until the test is over. `stall.began` says that it was made."""
    began, is_over = threading.Event(), threading.Event()

    def hang():
        began.set()
        is_over.wait(200)

    hang.began = began
    yield hang
    is_over.set()


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_a_signal_ends_a_stalled_download(steps, traffic, stall, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_TIMEOUT", "200")
    traffic.fault = lambda _, path: stall() if "objects/" in path else None
    url = f"{traffic.url}/stream"
    with running("pull", url, "a", "--follow", "--json") as service, running("pull", url, "b", "--json") as command:
        eventually(lambda: sum("objects/" in path for _, path, _ in traffic.requests) >= 2)
        service.terminate()
        command.terminate()
        assert (service.wait(LIMIT), service.stdout.read(), service.stderr.read()) == (0, "", "")
        assert (command.wait(LIMIT), json.loads(command.stdout.read())["error"]["kind"]) == (130, "interrupted")
    traffic.fault = lambda *_: None
    pulse_cli.pull(url, "a")
    assert contents("a") == contents(steps[0])


def test_a_signal_stops_a_hook_and_its_stubborn_child(steps):
    pulse_cli.push(steps[0], "stream")
    hook = """sh -c 'trap "" TERM; echo $$ > pid.new; mv pid.new pid; exec sleep 200' & wait"""
    with running("pull", "stream", "dest", "--follow", "--on-update", hook) as process:
        eventually(Path("pid").exists)
        child = int(Path("pid").read_text())
        try:
            process.terminate()
            process.terminate()
            assert process.wait(LIMIT) == 0
            eventually(lambda: not is_alive(child), LIMIT)
        finally:
            if is_alive(child):
                os.kill(child, signal.SIGKILL)
    assert not pulse_cli.status("stream", "dest").ready


@pytest.mark.parametrize(("flags", "code", "kinds"), [(["--follow"], 0, []), ([], 130, ["interrupted"])])
def test_a_signal_does_not_wait_for_a_reload_and_the_next_pull_resumes_the_engine(steps, stall, flags, code, kinds):
    pulse_cli.push(steps[0], "stream")
    with serving(VllmStandIn(steps[0])) as engine:
        engine.before["/collective_rpc"] = lambda: engine.is_paused and stall()
        with running("pull", "stream", "dest", *flags, "--json", "--engine", f"vllm={engine.url}") as process:
            assert stall.began.wait(90)
            process.terminate()
            assert (process.wait(LIMIT), engine.is_paused) == (code, True)
            assert [json.loads(line)["error"]["kind"] for line in process.stdout] == kinds
        engine.before.clear()
        pulse_cli.pull("stream", "dest", engines=f"vllm={engine.url}")
        assert (engine.version, engine.is_paused) == ("1", False)


def test_a_signal_waits_for_an_uninterrupted_block():
    done = []

    def work():
        with waiting.uninterrupted():
            signal.raise_signal(signal.SIGINT)
            done.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.signal(signal.SIGINT, before)
    assert done


def test_an_outage_is_a_json_line_and_the_service_goes_on(steps, traffic, monkeypatch):
    monkeypatch.setenv("PULSE_STORE_RETRIES", "0")
    with running("pull", f"{traffic.url}/stream", "dest", "--follow", "--interval", "20ms", "--json") as process:
        lines = map(json.loads, process.stdout)
        assert next(lines)["version"] == 1
        traffic.fault = lambda *_: 503
        line = next(lines)
        assert (line["ok"], line["retrying"], line["error"]["kind"]) == (False, True, "store")
        pulse_cli.push(steps[1], "stream")
        traffic.fault = lambda *_: None
        assert next(line for line in lines if line["ok"])["version"] == 2
        process.terminate()
        assert process.wait(LIMIT) == 0
        assert "note: the fault has passed" in process.stderr.read()


def test_a_fault_that_lasts_is_told_once(caplog):
    faults = [OSError(errno.ENOSPC, "full", f"temporary-{number}") for number in range(3)]
    faults += [OutageError("cannot reach it", detail=f"request {number}") for number in range(3)]

    def attempt():
        if faults:
            raise faults.pop()
        return "done"

    assert next(waiting.poll(attempt, 0.001, None)) == "done"
    assert caplog.text.count("trying again") == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_service_outlives_a_full_disk_under_its_log(steps):
    command = [*COMMAND, "push", "ckpt", "stream", "--watch", "--interval", "20ms", "--settle", "0"]
    with Path("/dev/full").open("w") as full, subprocess.Popen(command, stdout=full) as process:
        try:
            eventually(lambda: Path("stream/versions/0000000005.json").exists() or process.poll() is not None)
            assert process.poll() is None
        finally:
            process.kill()


def test_a_lasting_fault_is_the_last_line(steps):
    pulse_cli.keygen("key")
    pulse_cli.push(steps[0], "stream", sign_key="key")
    arguments = ["--watch", "--interval", "20ms", "--settle", "0", "--step-pattern", "-([0-9]+)", "--json"]
    line = json.loads(pulse("push", "ckpt", "stream", *arguments, code=2).stdout)
    assert "is signed" in line["error"]["message"]
    assert "retrying" not in line


def test_every_wait_says_what_for_and_ends_in_time(steps):
    for dest in ("held", "locked", "hooked"):
        pulse_cli.pull(pulse_cli.push(steps[0], "stream").url, dest, in_place=True, on_update="true")
    pulse_cli.push(steps[1], "stream")
    waits = {
        ("held", "--in-place"): "warning: waiting for held",
        ("locked",): "warning: waiting for locked",
        ("hooked", "--on-update", "true"): "warning: waiting for hooked",
        ("early", "--step", "9"): "note: stream has no step 9",
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(pulse_cli.hold("held"))
        stack.enter_context(disk.locked(Path("locked/.pulse")))
        stack.enter_context(disk.locked(Path("hooked/.pulse/hooks")))
        processes = [stack.enter_context(running("pull", "stream", *flags, "--wait", "3s")) for flags in waits]
        for process, (flags, said) in zip(processes, waits.items(), strict=True):
            assert process.wait(60) == 7, flags
            assert said in process.stderr.read().replace(f"{Path.cwd()}/", "")
    assert contents("held") == contents(steps[0])


def test_the_library_gives_up_on_a_lock_too(steps):
    pulse_cli.pull(pulse_cli.push(steps[0], "stream").url, "dest")
    with disk.locked(Path("dest/.pulse/current")), pytest.raises(pulse_cli.TimedOutError):
        pulse_cli.hold("dest", wait=0.05).__enter__()
    pulse_cli.loco_init(runs.save("model", runs.initial()), "run", trainers=["a"])
    with disk.locked(Path("dest/.pulse")), pytest.raises(pulse_cli.TimedOutError):
        pulse_cli.loco_pull("run", "dest", wait=0.05, switch=True)


def test_a_failing_hook_is_not_tried_again_past_the_deadline(steps):
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(pulse_cli.PulseError, match="a hook failed"):
        pulse_cli.pull("stream", "dest", on_update="echo >> runs; false", wait=0)
    assert Path("runs").read_text().count("\n") < 3


@pytest.mark.parametrize(
    ("command", "verb", "kind"),
    [
        ("push a b", "push", PushOptions),
        ("push a b --watch", "watch", PushOptions),
        ("pull a b", "pull", PullOptions),
        ("pull a b --follow", "follow", PullOptions),
        ("mirror a b", "mirror", None),
        ("mirror a b --follow", "follow_mirror", None),
        ("loco-init a b --trainers c", "loco_init", None),
        ("loco-pull a b", "loco_pull", None),
        ("loco-push a b --trainer c --round 1", "loco_push", None),
        ("loco-merge a", "loco_merge", None),
        ("loco-set a", "loco_set", None),
    ],
)
def test_a_command_passes_every_keyword_to_the_library(command, verb, kind, monkeypatch):
    parameters = inspect.signature(getattr(pulse_cli, verb)).parameters.values()
    keywords = {one.name for one in parameters if one.kind is one.KEYWORD_ONLY}.union(
        kind.__annotations__ if kind else ()
    )
    passed = set()

    def record(*_, **given):
        passed.update(given)
        raise pulse_cli.ConflictError("that is all")

    monkeypatch.setattr(pulse_cli, verb, record)
    assert CliRunner().invoke(app, command.split()).exit_code == pulse_cli.ConflictError.exit_code
    assert passed == keywords - {"stop"}


@pytest.mark.parametrize("verb", ["push", "watch", "pull", "follow"])
def test_a_mistyped_keyword_is_refused(verb):
    with pytest.raises(TypeError, match="'trusted'"):
        next(getattr(pulse_cli, verb)("a", "b", trusted="key"))
