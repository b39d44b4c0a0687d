"""TRL's trainers on a vLLM that follows their stream through MinIO. grpo_scenes.py has what the trainers do."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import pulse_cli
from tests.real_engines.real_vllm import ENVIRONMENT, FollowingVllm, RealVllm
from tests.real_trainers.tiny_policy import PROBE, save_policy
from tests.support.files import ROOT
from tests.support.launcher import ENVIRONMENT as VARIABLES, torchrun_variables

PROCESSED = ("--logprobs-mode", "processed_logprobs")
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "TORCH_COMPILE_DISABLE": "1"}


def run_python(*arguments, ranks=1):
    command = [ENVIRONMENT / "bin/python", *arguments]
    with Path("trainer.log").open("a") as log:
        variables = [
            os.environ | VARIABLES | OFFLINE | own for own in (torchrun_variables(ranks) if ranks > 1 else [{}])
        ]
        processes = [subprocess.Popen(command, env=own, stdout=log, stderr=log) for own in variables]
        try:
            codes = [process.wait(900) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert codes == [0] * ranks, Path("trainer.log").read_text()[-6000:]


def following(url, *flags):
    """With its tokenizer, and under the name that it has by default."""
    return FollowingVllm(
        url, Path("vllm.log").absolute(), "--no-skip-tokenizer-init", "--served-model-name", url, *flags
    )


def test_every_batch_comes_from_the_step_just_trained(s3):
    """A second server judges. It starts fresh on step 20, and takes the trainers' other saves by vLLM's own reload."""
    save_policy("model")
    with following(s3, *PROCESSED) as server:
        scenes = ("-m", "tests.real_trainers.grpo_scenes", s3, server.url)
        run_python(*scenes, "twenty_steps", "lora_resumed", "asynchronous")
        run_python(*scenes, "two_ranks", ranks=2)

    seen = {file.parent.name: json.loads(file.read_text()) for file in Path("saves").glob("*/seen.json")}
    steps = {"full": range(21), "lora": (0, 2), "resumed": (2, 4), "async": (4,), "ranks": (0, 1), "group": (0, 1)}
    expected = {f"{run}-{step}": (step, step) for run in steps for step in steps[run]}
    assert {name: (one["trained"], one["served"]) for name, one in seen.items()} == expected
    assert len({str(seen[f"full-{step}"]["logprobs"]) for step in steps["full"]}) == 21

    with RealVllm("saves/full-20", Path("judge.log").absolute(), *PROCESSED, worker="PlainWorker") as judge:

        def logprobs():
            return judge.ask("/v1/completions", PROBE)["choices"][0]["logprobs"]["top_logprobs"]

        judge.wait()
        assert logprobs() == seen.pop("full-20")["logprobs"]
        for name, one in seen.items():
            judge.reload(f"saves/{name}")
            assert logprobs() == one["logprobs"], name


@pytest.mark.plugin
def test_the_guide_runs_whole(s3):
    save_policy("Qwen/Qwen3-0.6B")
    guide = (ROOT / "docs/guides/trl.md").read_text().replace("s3://bucket", s3)
    serve, *commands = re.findall(r"```(?:ba)?sh\n(.*?)```", guide, re.DOTALL)
    vllm, verb, url, *flags, background = shlex.split(serve)
    assert (vllm, verb, background) == ("vllm", "serve", "&")
    with following(url, *flags) as server:  # it adds the flags that a CPU needs
        program = "".join(re.findall(r"```py(?:thon)?\n(.*?)```", guide, re.DOTALL))
        run_python("-c", program.replace("http://localhost:8000", server.url))
        path = f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}"
        script = 'pulse() { python -m pulse_cli "$@"; }\n' + "".join(commands)
        subprocess.run(["sh", "-ec", script], env=os.environ | VARIABLES | {"PATH": path}, check=True)
    assert [version.step for version in pulse_cli.log(url).versions] == [0, 1, 2] * 2
