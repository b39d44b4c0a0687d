import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

import pulse_cli
from examples.simulated import Simulation
from pulse_cli.commands.main import app
from tests.support import runs
from tests.support.files import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODEL = "Qwen/Qwen3-0.6B"
TRAIN = """train() {
    python -c 'import sys; from tests.support.runs import *
save(sys.argv[2], trained(load_file(sys.argv[1] + "/model.safetensors"), 0))' "$@"
}
"""


def run(*command):
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "(?:sh|python)")],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_the_commands_of_a_page_run(page, s3):
    """Blocks marked `sh` and `python` run in order. Those marked `bash` or `py` need more than a test has."""
    simulation = Simulation()
    for step in (40, 41, 42):
        simulation.step().save(Path(f"ckpt/step-{step}"))
    for name, weights in {"initial": runs.initial(), "trained": runs.trained(runs.initial(), 0)}.items():
        runs.save(name, weights)
    if MODEL in page.read_text():
        save_small_language_model(Path(MODEL))
    if "checkpoints/global_step" in page.read_text():
        saves = [word for step in (41, 42) for word in (MODEL, f"checkpoints/global_step_{step}")]
        run(sys.executable, "-m", "benchmarks.savers", "verl-3", *saves)
    programs = {"sh": ["sh", "-ec", TRAIN], "python": [sys.executable, "-c", ""]}
    for language in dict.fromkeys(re.findall(r"```(sh|python)\n", page.read_text())):
        *program, preamble = programs[language]
        run(*program, preamble + "".join(blocks(page, language)).replace("s3://bucket", s3))


def save_small_language_model(folder):
    """A folder of the model's name takes its place."""
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    Qwen3ForCausalLM(Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_the_deployments_pass_their_validators():
    deploy = ROOT / "examples/deploy"
    assert "passed for resource" in run("kubernetes-validate", "--strict", deploy / "sidecar.yaml")
    if sys.platform == "linux":
        assert not run("hadolint", deploy / "Dockerfile")
    if not shutil.which("systemd-analyze") and not os.environ.get("PULSE_REAL_SERVERS"):
        pytest.skip("systemd is not installed")
    assert not run("sh", "-c", 'systemd-analyze verify "$0" 2>&1', deploy / "pulse-follow.service")


def test_the_deployments_commands_are_valid():
    pod = yaml.safe_load((ROOT / "examples/deploy/sidecar.yaml").read_text())["spec"]["template"]["spec"]
    lines = [own["args"] for own in pod["initContainers"] + pod["containers"] if own["image"].startswith("pulse")]
    unit = (ROOT / "examples/deploy/pulse-follow.service").read_text().replace("\\\n", "")
    lines.append(shlex.split(re.search(r"ExecStart=\S+ pulse (.*)", unit)[1]))
    for name, *words in lines:
        assert typer.main.get_command(app).commands[name].make_context(name, words).params["tag"] == "stable"


def test_every_documented_command_has_only_real_flags_and_every_flag_is_documented():
    commands = typer.main.get_command(app).commands
    flags = {
        name: {flag for parameter in command.params for flag in parameter.opts} for name, command in commands.items()
    }
    text = "\n".join(file.read_text() for file in [*PAGES, ROOT / "examples/crontab", ROOT / "examples/loco-merge.yml"])
    for name, rest in re.findall(rf"pulse ({'|'.join(flags)}) ([^`|#\n]*)", text):
        assert {word for word in shlex.split(rest) if word.startswith("--")} <= flags[name] | {"--help"}, (name, rest)
    assert {flag for own in flags.values() for flag in own if flag.startswith("--") and flag not in text} == set()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_two_trainers_over_s3(s3):
    assert "round 3 from a, b" in run("sh", ROOT / "examples/two_trainers.sh", s3)
    assert [version.step for version in pulse_cli.log(f"{s3}/policy").versions] == [0, 1, 2, 3]


def test_a_worker_has_the_trainers_logits():
    output = run(
        sys.executable, "-m", "examples.live_sync", "stream", "--model", "distilbert/distilgpt2", "--steps", "1"
    )
    digests = re.findall(r"trainer (\w+), worker (\w+)", output)
    assert len(digests) == 2
    assert all(own == served for own, served in digests)


def test_the_workflows_merge_step_publishes_sums_up_and_fails_when_a_round_is_overdue():
    (job,) = yaml.safe_load((ROOT / "examples/loco-merge.yml").read_text())["jobs"].values()
    (script,) = (step["run"] for step in job["steps"] if step.get("name") == "Merge")
    variables = {"RUN_URL": "run", "STREAM_URL": "stream", "GITHUB_STEP_SUMMARY": "summary"}
    variables |= {
        "PULSE_CACHE_DIR": job["env"]["PULSE_CACHE_DIR"],
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    }
    runs.start(send=None, deadline=0)
    for name in "aba":
        runs.train("run", name)()
    assert subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=os.environ | variables).returncode == 7
    assert all(words in Path("summary").read_text() for words in ("waiting for b", "round 1 from a, b", "vs dense"))
    assert pulse_cli.log("stream").versions[-1].step == 1
