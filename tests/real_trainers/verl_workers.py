"""verl's own workers, with the few calls that a test adds. Only the inference server is a stand-in."""

import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from verl.checkpoint_engine import CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker

on_every_rank = register(dispatch_mode=Dispatch.ONE_TO_ALL)


class Actor(ActorRolloutRefWorker):
    def set_dispatch_collect(self, **_):
        """It may be called only once, and no batch is dispatched here."""

    @on_every_rank
    def start(self, config):
        """Another run in the same process, which spares its imports."""
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.config = config
        self.init_model()

    @on_every_rank
    def train(self, seed):
        engine = self.actor.engine
        tokens = torch.randint(100, (2, 16), generator=torch.Generator().manual_seed(seed))
        engine.module(input_ids=tokens, labels=tokens).loss.backward()
        engine.optimizer.step()
        engine.optimizer.zero_grad()

    @on_every_rank
    def diverge(self):
        next(self.actor.engine.module.parameters()).data.fill_(torch.nan)

    @on_every_rank
    def state(self):
        """Under the model's own names, and not through verl's export."""
        state = self.actor.engine.module.state_dict()
        return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}

    @on_every_rank
    def start_megatron(self, config, **sizes):
        """verl's Megatron engine needs a GPU, so a stand-in hands the bridge's export to verl's `update_weights`."""
        from tests.real_trainers import megatron_cpu

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._bridge, self._model = megatron_cpu.load(config.model.path, **sizes)
        engine = SimpleNamespace(get_per_tensor_param=lambda: (self._export(), None))
        self.config, self.actor = (
            config,
            SimpleNamespace(model_config=omega_conf_to_dataclass(config.model), engine=engine),
        )
        options = config.rollout.checkpoint_engine.engine_kwargs.pulse
        self.checkpoint_engine = CheckpointEngineRegistry.new(
            "pulse", is_master=self.rank == 0, bucket_size=0, **options
        )

    def _export(self):
        return self._bridge.export_hf_weights(self._model, show_progress=False)

    @on_every_rank
    def nudge_megatron(self, seed):
        """A simulated step."""
        torch.manual_seed(seed)
        for weight in self._model[0].parameters():
            weight.data += 1e-5 * torch.randn_like(weight)

    @on_every_rank
    def exported(self):
        return {name: tensor.clone() for name, tensor in self._export()}

    @on_every_rank
    def own_elements(self):
        return sum(weight.numel() for weight in self._model[0].parameters())


class Server:
    def __init__(self):
        self.weights = {}

    async def update_weights(self, weights, **_):
        async for name, tensor in weights:
            self.weights[name] = copy.deepcopy(tensor)
            tensor.zero_()  # a loader may do as it likes with what it is given


class Rollout(CheckpointEngineWorker):
    def __init__(self, config):
        rollout = omega_conf_to_dataclass(config.rollout)
        super().__init__(rollout, None, server_adapter=Server())

    @on_every_rank
    def restart(self, config):
        Rollout.__init__(self, config)

    @on_every_rank
    def discard(self):
        self.server_adapter.weights.clear()

    @on_every_rank
    def weights(self):
        return self.server_adapter.weights


class Replica:
    """As verl's do, it loses its weights when its KV cache is released."""

    def __init__(self, group):
        self.group, self.workers = group, group.workers

    async def release_kv_cache(self):
        self.group.discard()

    async def _nothing(self, **_):
        pass

    abort_all_requests = resume_kv_cache = resume_generation = _nothing
