"""From the training loop into a running model, with no checkpoint on disk. docs/torch.md describes it."""

from typing import TYPE_CHECKING

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("pulse_cli.torch needs torch: pip install 'pulse-delta[torch]'") from error

from pulse_cli.torch.broadcast import Broadcaster
from pulse_cli.torch.loco import LoCo
from pulse_cli.torch.publisher import Publisher
from pulse_cli.torch.subscriber import Prepared, Subscriber, TensorUpdate

__all__ = ["Broadcaster", "LoCo", "Prepared", "Publisher", "Subscriber", "TensorUpdate"]

if TYPE_CHECKING:
    from pulse_cli.torch.callback import PublishCallback as PublishCallback
else:

    def __getattr__(name: str) -> object:
        if name != "PublishCallback":
            raise AttributeError(f"module 'pulse_cli.torch' has no attribute {name!r}")
        from pulse_cli.torch.callback import PublishCallback  # it needs transformers

        return PublishCallback
