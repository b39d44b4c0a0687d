"""examples/llama_cpp_hook.py against the real llama-server, with a tiny model of simulated weights."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
import urllib3

import pulse_cli
from tests.support.cli import eventually, pulse, running
from tests.support.files import ROOT
from tests.support.servers import free_port

SERVER = Path(os.environ.get("PULSE_LLAMA_CPP", ROOT / ".tools/llama/bin"), "llama-server")
WIDTH = 64
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
MATRICES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
PROMPT = {"model": "policy", "prompt": [1, 70, 80, 90], "temperature": 0, "cache_prompt": False}
PROMPT["grammar"] = "root ::= [a-z]+"  # the server holds back a byte that is only part of a character

both_ways = pytest.mark.parametrize(
    ("pull_flags", "server_flags"), [([], []), (["--in-place"], ["--no-mmap"])], ids=["switching", "in place"]
)


def push(step, layers=1):
    """Each step changes a few weights of each matrix. The file holds one layer, whatever it claims."""
    folder = Path(f"step-{step}").absolute()
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "policy.gguf", "llama")
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    for name, rows in {"token_embd": len(TOKENS), **{f"blk.0.{name}": WIDTH for name in MATRICES}}.items():
        weights = random.normal(0, 0.2, (rows, WIDTH)).astype(np.float32)
        weights.flat[step::101] += 0.1
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    pulse_cli.push(folder, "stream", step=step)
    return folder


@contextlib.contextmanager
def llama_server(*flags):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [SERVER, "--host", "127.0.0.1", "--port", str(port), "--offline", "--threads", "1", *flags]
    with (
        tempfile.TemporaryDirectory() as home,  # so that it lists no models of the user's
        subprocess.Popen(command, env={"HOME": home, "OMP_NUM_THREADS": "1"}, process_group=0) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or is_up(url))
            assert process.poll() is None
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # each model is a process too


def is_up(url):
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200


@contextlib.contextmanager
def first_version_served(pull_flags=(), server_flags=()):
    push(0)
    pulse("pull", "stream", "dest", *pull_flags)
    with llama_server("--models-dir", Path("dest").absolute(), *server_flags) as url:
        yield url


def state(url):
    (model,) = urllib3.request("GET", f"{url}/models").json()["data"]
    return model["status"]["value"]


def logprobs(url):
    request = PROMPT | {"n_predict": 1, "n_probs": 20}
    reply = urllib3.request("POST", f"{url}/completion", json=request, timeout=90, retries=False)
    assert reply.status == 200, reply.data
    (token,) = reply.json()["completion_probabilities"]
    return [(choice["id"], choice["logprob"]) for choice in token["top_logprobs"]]


def fresh_logprobs(folder):
    with llama_server("--model", folder / "policy.gguf") as url:
        return logprobs(url)


@contextlib.contextmanager
def generating(url, tokens):
    """The events of a request that has begun."""
    request = PROMPT | {"n_predict": tokens, "stream": True, "ignore_eos": True}
    reply = urllib3.request("POST", f"{url}/completion", json=request, timeout=90, preload_content=False)
    with contextlib.closing(reply):
        events = (json.loads(line.removeprefix(b"data:")) for line in reply if line.startswith(b"data:"))
        assert not next(events)["stop"]
        yield events


def pull(url, *flags, model="policy", timeout=60):
    hook = [sys.executable, str(ROOT / "examples/llama_cpp_hook.py"), url, model, f"--timeout={timeout}"]
    return "pull", "stream", "dest", *flags, "--on-update", shlex.join(hook)


def is_ready():
    return pulse_cli.status("stream", "dest").ready


@both_ways
def test_a_follower_serves_each_version_as_a_fresh_server_does(pull_flags, server_flags):
    with (
        first_version_served(pull_flags, server_flags) as url,
        running(*pull(url, *pull_flags, "--follow", "--interval", "0.1s")),
    ):
        eventually(lambda: any(Path("dest/.pulse/hooks").glob("*.json")) and is_ready())
        seen = [logprobs(url)]
        for step in (1, 2, 3):
            folder = push(step)
            eventually(is_ready)
            served = logprobs(url)
            assert served == fresh_logprobs(folder)
            assert served not in seen
            seen.append(served)


@both_ways
def test_a_request_in_flight_gets_its_whole_reply(pull_flags, server_flags):
    with first_version_served(pull_flags, server_flags) as url, ThreadPoolExecutor() as pool:
        folder = push(1)
        with generating(url, 3000) as events:
            reply = pool.submit(list, events)
            pulse(*pull(url, *pull_flags))
            last = reply.result()[-1]
        assert (last["stop"], last["tokens_predicted"]) == (True, 3000)
        assert logprobs(url) == fresh_logprobs(folder)


def test_a_server_that_stays_busy_is_not_ready():
    with first_version_served(server_flags=["--context-shift"]) as url:
        old = logprobs(url)
        push(1)
        with generating(url, -1):
            assert "gave up waiting for running requests" in pulse(*pull(url, timeout=0.2), code=1).stderr
        assert not is_ready()
        assert logprobs(url) == old


@both_ways
def test_a_failing_load_is_not_ready_and_the_next_version_mends_it(pull_flags, server_flags):
    with first_version_served(pull_flags, server_flags) as url:
        logprobs(url)
        push(1, layers=2)
        error = pulse(*pull(url, *pull_flags, timeout=3), code=1).stderr
        # On a busy machine the server can miss the death of the process, and go on saying "loading".
        assert "policy did not load" in error or "gave up waiting for the load" in error
        assert not is_ready()
        assert state(url) in ("unloaded", "loading")
        folder = push(2)
        pulse(*pull(url, *pull_flags))
        assert is_ready()
        assert logprobs(url) == fresh_logprobs(folder)


def test_a_load_that_never_ends_does_not_block_the_next_version():
    template = Path("template").absolute()
    template.write_text("chatml")
    with first_version_served(server_flags=["--chat-template-file", template]) as url:
        template.unlink()
        os.mkfifo(template)
        urllib3.request("POST", f"{url}/models/load", json={"model": "policy"})
        with template.open("w"):  # it opens once the new process reads, and keeps that waiting
            template.unlink()
            template.write_text("chatml")
            folder = push(1)
            assert state(url) == "loading"
            pulse(*pull(url, timeout=30))
        assert logprobs(url) == fresh_logprobs(folder)


@pytest.mark.parametrize(
    ("pull_flags", "server_flags", "is_safe"),
    [([], [], True), (["--in-place"], ["--no-mmap"], True), (["--in-place"], [], False)],
)
def test_only_a_pull_in_place_reaches_into_a_server_that_maps_the_file(pull_flags, server_flags, is_safe):
    with first_version_served(pull_flags, server_flags) as url:
        old = logprobs(url)
        push(1)
        pulse("pull", "stream", "dest", *pull_flags)
        assert (logprobs(url) == old) == is_safe


@pytest.mark.parametrize(
    ("flag", "path", "model", "cause"),
    [
        ("--models-dir", "step-0", "policy", "not of this version"),
        ("--models-dir", "dest", "other", "has no model other"),
        ("--model", "dest/policy.gguf", "policy", "start it with --models-dir"),
    ],
)
def test_a_server_that_would_not_load_the_version_is_not_ready(flag, path, model, cause):
    push(0)
    pulse("pull", "stream", "dest")
    with llama_server(flag, Path(path).absolute()) as url:
        assert cause in pulse(*pull(url, model=model), code=1).stderr
    assert not is_ready()


def test_updates_succeed_while_clients_make_the_server_load_the_model():
    def keep_asking():
        while not done.wait(0.01):
            with contextlib.suppress(urllib3.exceptions.HTTPError):  # one that meets the unload is lost
                urllib3.request("GET", f"{url}/props?model=policy", timeout=30, retries=False)

    done = threading.Event()
    with first_version_served() as url, ThreadPoolExecutor() as pool:
        pool.submit(keep_asking)
        try:
            for step in (1, 2, 3):
                folder = push(step)
                assert "llama.cpp:" not in pulse(*pull(url, timeout=10)).stderr
                assert logprobs(url) == fresh_logprobs(folder)
        finally:
            done.set()


def test_a_server_that_has_stopped_is_not_ready():
    with first_version_served() as url:
        pass
    assert "refused" in pulse(*pull(url), code=1).stderr
    assert not is_ready()


def test_the_key_comes_from_the_environment():
    with first_version_served(server_flags=["--api-key", "dummy-key"]) as url:
        refusal = pulse(*pull(url), code=1, env={"LLAMA_API_KEY": "dummy-wrong"}).stderr
        assert "401" in refusal
        assert "dummy" not in refusal
        for step in (1, 2):  # only the second has a model to drain
            push(step)
            pulse(*pull(url), env={"LLAMA_API_KEY": "dummy-key"})
        assert is_ready()
