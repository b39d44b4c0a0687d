import pytest
import torch

from pulse_cli import WrongBaseError
from pulse_cli.checkpoints.names import saved_names
from pulse_cli.torch import Publisher, Subscriber
from tests.support.models import bits


def nested(at_the_top):
    """It has both `weight` and `module.weight`, at the top or under `a.`."""
    layer = torch.nn.Linear(4, 4)
    layer.module = torch.nn.Linear(4, 4)
    return layer if at_the_top else torch.nn.ModuleDict({"a": layer})


@pytest.mark.parametrize("at_the_top", [False, True])
def test_a_model_with_a_module_called_module_loads_its_own_stream(at_the_top):
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(torch.nn.DataParallel(trainer := nested(at_the_top)))
    for wrap in (lambda model: model, torch.nn.DataParallel):
        Subscriber("stream").sync(wrap(served := nested(at_the_top)))
        assert bits(served) == bits(trainer)


def test_a_part_gets_its_own_tensor_and_never_its_namesake():
    with Publisher("both") as both, Publisher("one") as one:
        both.publish(state := {"a.weight": torch.tensor([1]), "a.module.weight": torch.tensor([2])})
        one.publish({"a.module.weight": torch.tensor([3])})
    for name, value in state.items():
        Subscriber("both").sync({name: (part := torch.tensor([0]))})
        assert part == value
    with pytest.raises(WrongBaseError, match="missing"):
        Subscriber("one").sync(state)
    Subscriber("one").sync({"a.weight": (part := torch.tensor([0]))})  # the trainer had wrapped a submodule
    assert part == 3


def test_saved_names_lose_their_wrappers_and_keep_an_inner_module():
    names = ["module._orig_mod.a.module.b", "c._checkpoint_wrapped_module.d._fsdp_wrapped_module.e", "module"]
    assert list(saved_names(names).values()) == ["a.module.b", "c.d.e", "module"]
