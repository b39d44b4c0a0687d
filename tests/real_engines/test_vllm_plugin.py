"""`vllm serve URL --load-format pulse`, judged by the logprobs of a vLLM that was started on the step itself."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import urllib3

import pulse_cli
from tests.real_engines.real_vllm import ENVIRONMENT, TREE, FollowingVllm, RealVllm
from tests.real_engines.tiny_models import run_of
from tests.support.cli import eventually


def served(url, step, **options):
    return pulse_cli.workers(url, step=step, wait=120, **options).workers[0]


@pytest.mark.plugin
def test_it_follows_a_bucket_and_says_which_step_answers(s3):
    steps, url = run_of("tied", Path("run"), 3), f"{s3}/policy"
    pulse_cli.push(steps[0], url, step=40)
    with (
        FollowingVllm(url, log := Path("log").absolute(), name="one") as server,
        RealVllm(steps[2], log.with_name("fresh"), worker="PlainWorker") as fresh,
    ):
        assert (server.wait().step, served(url, 40).name) == (40, "one")
        assert urllib3.request("POST", f"{server.url}/pause").status == 404
        seen = [server.logprobs()]  # which also fills the prefix cache
        streaming = server.request(300, stream=True)
        streaming.readline()
        for step in (1, 2):
            pulse_cli.push(steps[step], url, step=40 + step)
            served(url, 40 + step)
            assert server.step == 40 + step
            assert step > 1 or streaming.read().endswith(b": x-pulse-step 40,41\n\n")
            seen.append(server.logprobs())
        assert (streaming.headers["x-pulse-step"], len(set(map(str, seen)))) == ("40", 3)
        assert seen[-1] == fresh.wait().logprobs()
        assert log.read_text().count("vllm: sparse") == 2


@pytest.mark.parametrize(("family", "flags"), [("tied", ()), ("moe", ("--tensor-parallel-size", "2"))])
def test_what_the_cpu_back_end_repacks_only_at_its_start_is_renewed(family, flags):
    steps, log = run_of(family, Path("run"), 2), Path("log").absolute()
    pulse_cli.push(steps[0], "stream")
    with (
        FollowingVllm("stream", log, *flags, worker=None) as server,
        RealVllm(steps[1], log.with_name("fresh"), *flags, worker=None) as fresh,
    ):
        before = server.wait().logprobs()
        pulse_cli.push(steps[1], "stream", step=9)
        served("stream", 9)
        assert before != server.logprobs() == fresh.wait().logprobs()


def test_it_keeps_the_last_good_version_and_a_restart_downloads_nothing_twice():
    steps, keys = run_of("dense", Path("run"), 4), pulse_cli.keygen("key")
    signed = {"sign_key": keys.private_key_file}

    def publish(folder, step):
        version = pulse_cli.push(folder, "stream", step=step, **signed).version
        return lambda: pulse_cli.tag("stream", "stable", version=version, **signed)

    def problem():
        (worker,) = pulse_cli.workers("stream").workers
        return worker.problem or next((engine.error for engine in worker.engines), None) or ""

    publish(steps[0], 0)()
    with FollowingVllm("stream@stable", Path("log").absolute(), trust=keys.public_key) as server:
        first, tag = server.wait().logprobs(), publish(steps[1], 1)
        (patch,) = Path("stream/objects").glob("*2-patch*")
        patch.write_bytes((intact := patch.read_bytes())[::-1])
        assert server.step == 0  # the tag has not moved
        tag()
        eventually(lambda: "cannot be rebuilt" in problem())
        assert (server.step, server.logprobs()) == (0, first)
        patch.write_bytes(intact)
        served("stream", 1)

        second, misfit = server.logprobs(), shutil.copytree(steps[2], Path("misfit")) / "config.json"
        misfit.write_text(json.dumps(json.loads(misfit.read_text()) | {"rope_theta": 5.0}))
        publish(misfit.parent, 2)()
        eventually(lambda: "rope_theta" in problem())
        Path("stream").rename("away")
        assert (server.step, server.logprobs()) == (1, second)
        shutil.copytree("away", "stream", dirs_exist_ok=True)  # the server's report may be there already
        publish(steps[3], 3)()
        served("stream", 3)

        last = server.logprobs()
        for fetched in Path("stream/objects").iterdir():
            fetched.unlink()
        server.restart("stream@stable")
        assert (server.step, server.logprobs()) == (3, last)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (
            ["--model-loader-extra-config", '{"trusted": "key", "storage_options": {"secret": "hush"}}'],
            "unknown field `trusted`",
        ),
        (["--headless"], "--headless"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_and_no_secret_is_logged(flags, why):
    url, own = "https://hush@127.0.0.1/policy?signature=hush", ["--host", "127.0.0.1", "--port", "0"]
    command = [ENVIRONMENT / "bin/vllm", "serve", url, "--load-format", "pulse", *own, *flags]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TREE)}, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert (done.returncode, why in said, "Traceback" in said, "hush" in said) == (2, True, False, False), said
