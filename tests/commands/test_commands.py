import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation, save
from pulse_cli.commands import options
from pulse_cli.commands.main import app
from tests.support import runs
from tests.support.cli import COMMAND, pulse, pulse_json
from tests.support.dead_end import DEAD_END
from tests.support.files import contents, flip

NAMES = [command.callback.__name__.replace("_", "-") for command in app.registered_commands]


@pytest.mark.parametrize("name", NAMES)
def test_every_command_has_an_example_and_json_errors(name):
    text = pulse(name, "--help").stdout
    assert all(part in text for part in (f"  pulse {name} ", "--json", "--quiet"))
    assert pulse_json(name, "--no-such-flag", code=2)["error"]["exit_code"] == 2


def test_file_commands_import_nothing_slow(steps):
    for arguments in (
        ["--help"],
        ["diff", *steps[:2], "-o", "p"],
        ["apply", steps[0], "p", "-o", "out"],
        ["verify", "p"],
    ):
        imports = pulse(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        slow = {"torch", "fsspec", "urllib3", "cryptography", "rich", *(["numpy"] if arguments == ["--help"] else [])}
        assert not slow & {line.rpartition("|")[2].strip() for line in imports.splitlines()}


def test_diff_of_two_files_imports_only_what_it_uses(steps):
    files = [min(Path(step).glob("*.safetensors")) for step in steps[:2]]
    lister = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import numpy, typer; "

    def modules(code):
        command = [sys.executable, "-c", lister + code, "diff", *files, "-o", "p", "-q", "--threads", "2"]
        return set(subprocess.check_output(command, text=True).split())

    added = modules("from pulse_cli.commands.main import run; run()") - modules("")
    outside = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
    assert outside <= {"pulse_cli", "numpy", "typer", "click", "xxhash", "zstandard"}
    assert not added & {"zipfile", "pickletools", "hashlib", "socket", "asyncio", "importlib.metadata", "random"}
    unused = ("commands.loco", "commands.sync", "checkpoints.casting", "formats.records", "stores.store")
    assert "pulse_cli.files.diff" in added
    assert not added & {f"pulse_cli.{name}" for name in unused}


def test_version_names_the_kernel():
    assert "portable" in pulse("--version", env={"PULSE_KERNEL": "portable"}).stdout
    assert "slow path" in pulse("--version", env={"PULSE_KERNEL": "numpy"}).stdout
    assert "PULSE_KERNEL" in pulse("--version", env={"PULSE_KERNEL": "quantum"}, code=2).stderr


def test_a_patch_goes_down_a_pipe(steps):
    patch = pulse("diff", *steps[:2], "-o", "-", text=False).stdout
    assert pulse("apply", steps[0], "-", "-o", "out", "--quiet", input=patch, text=False).stdout == b""
    assert contents("out") == contents(steps[1])


def test_exit_codes(steps):
    made = pulse_json("diff", *steps[:2], "-o", "patch")
    assert made == pulse_json("inspect", "patch")
    assert made["target_digest"] == pulse_json("inspect", steps[1])["digest"]
    assert "already the target" in pulse("verify", "patch", "--base", steps[1]).stdout
    assert "does not exist" in pulse("apply", "absent", "patch", "-o", "out", code=2).stderr
    assert "layers.0.weight" in pulse("apply", steps[3], "patch", "-o", "out", code=3).stderr
    flip("patch")
    assert pulse_json("verify", "patch", code=4)["error"]["kind"] == "damaged"
    pulse("push", steps[0], "stream", "--step", 3)
    pulse("push", steps[1], "stream", "--step", 2, code=5)
    pulse("status", "stream", "dest", code=1)
    pulse("log", f"http://{DEAD_END}/stream", code=6, env={"PULSE_STORE_RETRIES": "0"})
    pulse("pull", "stream", "dest", "--step", 4, "--wait", "10ms", code=7)


def test_a_loco_round_from_cron():
    pulse("loco-init", runs.save("model", runs.initial()), "run", "--trainers", "a,b")
    quiet = pulse("loco-merge", "run", "--quiet")
    assert quiet.stdout + quiet.stderr == ""
    pulse("loco-merge", "run", "--wait", "10ms", code=7)
    pulse("loco-push", runs.save("a", runs.trained(runs.initial(), 0)), "run", "--trainer", "a", "--round", 1)
    assert "waiting for b" in pulse("loco-merge", "run").stdout
    assert "ready to merge" in pulse("loco-set", "run", "--quorum", 1, "--deadline", "0").stdout
    assert pulse_json("loco-merge", "run")["left_out"] == {"b": "late"}
    assert "loco-pull" in pulse("loco-push", "a", "run", "--trainer", "b", "--round", 1, code=5).stderr
    assert pulse_json("loco-pull", "run", "dest")["round"] == pulse_json("loco-status", "run")["round"] == 1


def test_names_stay_text():
    name = "\x1b[2J[bold red]x[/]\n$(touch sprung)\u202e"
    for folder, seed in (("a", 0), ("b\x1b[2J", 1)):
        save(Path(folder, "model.safetensors"), {name: Simulation(seed=seed).tensors()["layers.0.weight"]})
    pulse("diff", "a", "b\x1b[2J", "-o", "patch")
    pulse("push", "a", "$(touch sprung)")
    pulse("pull", "$(touch sprung)", "`touch sprung`", "--on-update", 'test -d "$PULSE_PATH"')
    flip("a/model.safetensors")
    shown = pulse("inspect", "patch").stdout + pulse("stats", "a", "b\x1b[2J").stdout
    shown += pulse("apply", "a", "patch", "-o", "out", code=3).stderr
    assert shown.count("[bold red]x[/]") >= 3
    assert not set("\x1b\u202e") & set(shown)
    assert not Path("sprung").exists()


def test_a_progress_bar_shows_on_a_terminal_only():
    simulation, env = Simulation(layers=24, width=1024, lr=1e-4), {"PULSE_KERNEL": "numpy", "TERM": "xterm"}
    arguments = ["diff", simulation.save(Path("a")), simulation.step().save(Path("b")), "-o", "patch", "--threads", "1"]
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, *arguments], stderr=terminal, stdout=subprocess.PIPE, env=os.environ | env
    ) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal ends
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert (process.returncode, b"encode" in shown, b"MB" in shown) == (0, True, True)
    assert "encode" not in pulse(*arguments, env=env).stderr


def test_shell_completion():
    env = os.environ | {"_PULSE_COMPLETE": "complete_bash", "COMP_WORDS": "pulse loco-m", "COMP_CWORD": "1"}
    assert subprocess.run([Path(sys.executable).with_name("pulse")], env=env, capture_output=True).stdout.split() == [
        b"loco-merge"
    ]


def test_values_that_people_type():
    assert [options.seconds(text) for text in ("90", "1h30m", "500ms", ".5d")] == [90, 5400, 0.5, 43200]
    assert [options.bits_per_second(text) for text in ("200Mbit", "1Gbps", "50MB/s")] == [2e8, 1e9, 4e8]
    assert options.storage(["a.b=1", "anon=True", "secret=123"]) == {"a": {"b": 1}, "anon": True, "secret": "123"}
    for parse, text in ((options.seconds, "soon"), (options.seconds, "-1"), (options.bits_per_second, "0Mbit")):
        with pytest.raises(pulse_cli.InputError):
            parse(text)
    assert "hunter22" not in json.dumps(pulse_json("log", "url", "secret=hunter22", code=2))
