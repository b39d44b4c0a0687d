"""One tensor-parallel rank, on the CPU, made of SGLang's own model, loaders, weight updater and checker.

It reads a route and a body from each line of its input, and writes the reply of SGLang's handler. It runs no
forward pass, so the packages for kernels and serving are empty shells.
"""

import base64
import hashlib
import importlib.abc
import importlib.machinery
import json
import os
import sys
import types
from functools import partial
from unittest.mock import MagicMock

import msgspec
import pydantic
import torch
import transformers

ABSENT = {
    *("compressed_tensors", "cuda", "fastapi", "flashinfer", "gguf", "IPython", "meteorjson", "openai", "pynvml"),
    *("sentencepiece", "setproctitle", "sgl_kernel", "starlette", "torchvision", "tvm_ffi", "xgrammar", "zmq"),
    *("partial_json_parser", "openai_harmony", "uvloop", "uvicorn", "prometheus_client", "vllm"),
}


class ShellClass(type):
    def __getattr__(cls, name):
        if name.isupper():  # a member of an enum
            return name
        raise AttributeError(name)

    def __getitem__(cls, _):
        return cls


class ShellModule(types.ModuleType):
    __version__ = "0.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        members = dict.fromkeys(("__init__", "__init_subclass__"), lambda *_, **__: None)
        members["__get_pydantic_core_schema__"] = lambda *_: {"type": "any"}
        setattr(self, name, ShellClass(name, (), members) if name[0].isupper() and not name.isupper() else MagicMock())
        return getattr(self, name)


class Shells(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        caller = sys._getframe(1)
        while caller.f_code.co_filename.startswith("<frozen"):
            caller = caller.f_back
        is_for_sglang = caller.f_globals["__name__"].startswith("sglang")  # others must not take a shell for real
        if name.partition(".")[0] in ABSENT and is_for_sglang:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return ShellModule(spec.name)

    def exec_module(self, module):
        pass


def join_the_group(rank, size, meeting_file):
    from sglang.srt.distributed import parallel_state
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=size)
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank))
    parallel_state.init_distributed_environment(size, rank, f"file://{meeting_file}", rank, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


def handlers_for(folder):
    """SGLang's handler of each route, around a new model of the checkpoint's architecture."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.managers import io_struct as requests
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.model_executor.weight_checker import WeightChecker
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.utils import MultiprocessingSerializer

    from pulse_cli.engines.sglang import LOADER

    config, rank, size = transformers.AutoConfig.from_pretrained(folder), get_parallel().tp_rank, get_parallel().tp_size
    with set_default_torch_dtype(torch.bfloat16):
        model = importlib.import_module(f"sglang.srt.models.{config.model_type}").EntryClass
        model = (model[0] if isinstance(model, list) else model)(config)
    settings = types.SimpleNamespace(
        model_path=folder, revision=None, dtype=torch.bfloat16, hf_config=config, quantization=None, modelopt_quant=None
    )
    runner = types.SimpleNamespace(device="cpu", load_config=LoadConfig())
    checker = WeightChecker(get_model=lambda: model)
    runner.check_weights = checker.handle
    runner.weight_updater = WeightUpdater(
        tp_rank=rank,
        device="cpu",
        gpu_id=0,
        model_config=settings,
        custom_weight_loaders=[LOADER],
        get_model=lambda: model,
        update_model_fields=lambda *_, **__: None,
        recapture_cuda_graph=None,
        get_model_runner=lambda: runner,
    )
    exporter = WeightExporter(tp_rank=rank, tp_size=size, gpu_id=0, get_model_path=None, get_model=lambda: model)
    worker = types.SimpleNamespace(
        model_runner=runner,
        weight_update_runners=lambda: [("target", runner)],
        deserialize_own_rank=lambda payloads: MultiprocessingSerializer.deserialize(payloads[rank]),
        get_weights_by_name=lambda request: exporter.get_weights_by_name(request.name, request.truncate_size),
    )
    manager = SchedulerWeightUpdaterManager(
        tp_worker=worker,
        draft_worker=None,
        memory_saver_adapter=None,
        flush_cache=lambda **_: True,
        is_fully_idle=None,
        scheduler=MagicMock(),
    )
    routes = {
        "/update_weights_from_disk": (manager.update_weights_from_disk, requests.UpdateWeightFromDiskReqInput),
        "/update_weights_from_tensor": (manager.update_weights_from_tensor, requests.UpdateWeightsFromTensorReqInput),
        "/begin_weight_update": (manager.begin_weight_update, requests.BeginWeightUpdateReqInput),
        "/end_weight_update": (manager.end_weight_update, requests.EndWeightUpdateReqInput),
        "/get_weights_by_name": (manager.get_weights_by_name, requests.GetWeightsByNameReqInput),
        "/weights_checker": (manager.check_weights, requests.CheckWeightsReqInput),
        "/pause_generation": (None, requests.PauseGenerationReqInput),
        "/continue_generation": (None, requests.ContinueGenerationReqInput),
        "/update_weight_version": (None, requests.UpdateWeightVersionReqInput),
    }
    probes = {"bits": partial(bits_of, model), "spoil": partial(spoil, model, rank)}
    return {route: partial(handle, *pair) for route, pair in routes.items()} | probes


def handle(handler, request_type, body):
    assert body.keys() <= set(request_type.__struct_fields__), body
    if request_type.__name__ == "UpdateWeightFromDiskReqInput":
        body = {"load_format": "auto"} | body  # as the tokenizer manager fills it in
    request = pydantic.TypeAdapter(request_type).validate_python(body)  # as FastAPI does
    if not handler:
        return {}
    reply = handler(request)
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(reply), type=type(reply))  # as between its processes
    return msgspec.to_builtins(msgspec.structs.asdict(received))


def bits_of(model, _):
    return {name: p.data.contiguous().view(torch.uint8).numpy().tobytes().hex() for name, p in model.named_parameters()}


def spoil(model, rank, body):
    if rank == body["rank"]:
        model.lm_head.weight.data.zero_()


def auth_status(route, key, api_key, admin_key):
    from sglang.srt.utils.auth import AUTH_LEVELS, decide_request_auth

    decision = decide_request_auth(
        method="POST",
        path=route,
        authorization_header=f"Bearer {key}" if key else None,
        api_key=api_key,
        admin_api_key=admin_key,
        auth_level=AUTH_LEVELS[route],
    )
    return None if decision.allowed else decision.error_status_code


def main(rank, size, meeting_file):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print there
    sys.meta_path.append(Shells())
    sys.modules["pybase64"] = base64
    sys.modules["blake3"] = types.SimpleNamespace(blake3=lambda data=b"", **_: hashlib.sha256(data))
    torch.set_grad_enabled(False)
    join_the_group(int(rank), int(size), meeting_file)
    handlers = {}
    for line in sys.stdin:
        route, body = json.loads(line)
        if route == "start":
            handlers, route = handlers_for(body["model_path"]), "/update_weights_from_disk"
        reply = auth_status(**body) if route == "auth" else handlers[route](body)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
