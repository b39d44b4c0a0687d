"""SGLang's server needs CUDA. Here its own source loads the weights, on two CPU ranks behind the stand-in's routes."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import pulse_cli
from tests.support.engines import serving, weights_in
from tests.support.sglang_stand_in import ADMIN_KEY, OPEN_ROUTES, READING_ROUTES, SglangStandIn, refusal

VERSION, RANKS = "1.0.1", 2
ROOT = Path(__file__).parents[2]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "dense": ("llama", {}),
    "tied, with biases and one KV head": ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "MoE": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
}
WEIGHT_ROUTES = (
    "/update_weights_from_disk",
    "/update_weights_from_tensor",
    "/begin_weight_update",
    "/end_weight_update",
)
PAUSE_ROUTES = ("/pause_generation", "/continue_generation", "/update_weight_version")


@pytest.fixture(scope="module")
def source():
    folder = ROOT / "build" / f"sglang-{VERSION}"
    if not folder.exists():
        staged = folder.with_name(f"{folder.name}.part")
        download = ["download", "-q", "--no-deps", "--only-binary", ":all:", "--dest", staged, f"sglang=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(staged.glob("*.whl"))) as wheel:
            wheel.extractall(staged)
        staged.rename(folder)
    return folder


@pytest.fixture(scope="module")
def ask_ranks(source, tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (source, ROOT))),
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "false",
        "OMP_NUM_THREADS": "1",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for number in range(RANKS):
            command = [
                sys.executable,
                "-m",
                "tests.real_engines.sglang_rank",
                str(number),
                str(RANKS),
                home / "meeting",
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes)))
            stack.callback(ranks[-1].kill)

        def ask_ranks(route, body=None):
            for rank in ranks:
                print(json.dumps([route, body]), file=rank.stdin, flush=True)
            return [json.loads(rank.stdout.readline()) for rank in ranks]

        yield ask_ranks


class OverTheSource(SglangStandIn):
    """As in the server, only the first rank's reply comes back."""

    def __init__(self, folder, ask_ranks):
        super().__init__(folder)
        self.ask_ranks, self.settings["tp_size"] = ask_ranks, RANKS
        assert all(reply["success"] for reply in ask_ranks("start", {"model_path": self.folder}))

    def answer(self, route, body, key):
        if route in OPEN_ROUTES + READING_ROUTES:
            return super().answer(route, body, key)
        if self.is_blind and route == "/update_weights_from_disk":
            body["model_path"] += "-unmounted"
        reply = self.ask_ranks(route, body)[0]
        if route in PAUSE_ROUTES:
            return super().answer(route, body, key)
        if route == "/get_weights_by_name":
            return (200, reply["parameter"]) if reply["parameter"] else (400, {})
        if route == "/update_weights_from_disk" and reply["success"]:
            self.path = body["model_path"]
        answer = {"success": reply["success"], "message": reply["message"], "ranks": reply.get("payload")}
        return 200 if reply["success"] else 400, answer


def simulated_steps(model, count):
    """Each step changes the last bit of 2% of the weights."""
    family, settings = MODELS[model]
    config = transformers.AutoConfig.for_model(family, **SIZES | HEADS | settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("start")
    weights, steps = {name: torch.randn_like(w) for name, w in weights_in("start").items()}, []
    for number in range(count):
        for weight in weights.values():
            weight.view(torch.int16).bitwise_xor_((torch.rand(weight.shape) < 0.02).short())
        steps.append(shutil.copytree("start", Path(f"step-{number}").absolute()))
        save_file(weights, steps[-1] / "model.safetensors")
    return steps


@pytest.fixture
def start(ask_ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PULSE_ENGINE_ADMIN_KEY", ADMIN_KEY)
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(serving(OverTheSource("start", ask_ranks)))


def update(engine, kind, step, **options):
    pulse_cli.push(step, "stream")
    (report,) = pulse_cli.pull("stream", "dest", engines=f"{kind}={engine.url}", **options).engines
    return report


def bits_of_a_fresh_model(ask_ranks, step):
    assert all(reply["success"] for reply in ask_ranks("start", {"model_path": str(step)}))
    return ask_ranks("bits")


@pytest.mark.parametrize("kind", ["sglang", "sglang-sparse"])
@pytest.mark.parametrize("model", MODELS)
def test_each_update_leaves_the_bits_of_a_fresh_model_on_every_rank(start, ask_ranks, model, kind):
    steps = simulated_steps(model, 6)
    wanted = [bits_of_a_fresh_model(ask_ranks, step) for step in steps]
    assert wanted[0][0] != wanted[0][1]  # each rank has its own slices
    assert wanted[0] != wanted[1]
    engine = start()
    for number, step in enumerate(steps):
        report = update(engine, kind, step, audit_every=4)
        is_sparse = kind == "sglang-sparse" and number > 0
        assert (report.how, report.audited) == ("sparse" if is_sparse else "full", is_sparse and number == 4), report
        assert ask_ranks("bits") == wanted[number]


@pytest.mark.parametrize("route", ["/update_weights_from_disk", "session"])
def test_someone_elses_update_is_seen(start, ask_ranks, route):
    steps = simulated_steps("dense", 3)
    wanted, engine = bits_of_a_fresh_model(ask_ranks, steps[1]), start()
    update(engine, "sglang-sparse", steps[0])
    if route == "session":  # as when weights arrive by RDMA
        ask_ranks("/begin_weight_update", {})
        ask_ranks("/end_weight_update", {})
    else:
        ask_ranks(route, {"model_path": str(steps[2])})
    assert not pulse_cli.status("stream", "dest").ready
    assert (update(engine, "sglang-sparse", steps[1]).how, ask_ranks("bits") == wanted) == ("full", True)


def test_wrong_weights_on_a_rank_that_never_replies_lead_to_a_reload(start, ask_ranks):
    steps = simulated_steps("dense", 2)
    wanted, engine = bits_of_a_fresh_model(ask_ranks, steps[1]), start()
    update(engine, "sglang-sparse", steps[0])
    ask_ranks("spoil", {"rank": 1})
    assert (update(engine, "sglang-sparse", steps[1]).how, ask_ranks("bits") == wanted) == ("full", True)


def test_a_session_that_was_left_open_holds_nothing_back(start, ask_ranks):
    steps = simulated_steps("dense", 1)
    wanted, engine = bits_of_a_fresh_model(ask_ranks, steps[0]), start()
    ask_ranks("/begin_weight_update", {})
    update(engine, "sglang-sparse", steps[0])
    assert ask_ranks("bits") == wanted


def test_a_folder_that_the_server_cannot_see_is_refused_and_nothing_is_loaded(start, ask_ranks):
    steps, engine = simulated_steps("dense", 1), start()
    before, engine.is_blind = ask_ranks("bits"), True
    with pytest.raises(pulse_cli.PulseError, match="cannot see"):
        update(engine, "sglang", steps[0])
    assert ("/pause_generation" in engine.calls, ask_ranks("bits") == before) == (False, True)


def test_the_stand_in_has_the_key_rules_of_the_source(ask_ranks):
    routes = (*OPEN_ROUTES, *READING_ROUTES, *WEIGHT_ROUTES, *PAUSE_ROUTES, "/get_weights_by_name", "/weights_checker")
    for case in itertools.product(routes, ("", "api", "admin"), (None, "api"), (None, "admin")):
        arguments = dict(zip(("route", "key", "api_key", "admin_key"), case, strict=True))
        assert ask_ranks("auth", arguments)[0] == refusal(*case), case
