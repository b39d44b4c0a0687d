"""The torch API on the CPU, typical pair."""

import itertools
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks import report
from benchmarks.timing import THREADS, race, scratch
from benchmarks.workloads import pair
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch import Publisher, Subscriber
from pulse_cli.torch.capture import Capture
from pulse_cli.torch.team import Team
from pulse_cli.weights.source import Saving


def _broadcast_bytes(states: list[dict[str, torch.Tensor]]) -> int:
    """What `Broadcaster.send` puts into its buckets."""
    capture = Capture(Team.of(None), Saving(), THREADS)
    base = capture.take(states[0], WEIGHTS_FILE).saved.over(NOTHING, {})
    return encode_patch(base, capture.take(states[1], WEIGHTS_FILE).saved.over(base, {}), len, Threads(THREADS)).size


def measure() -> str:
    torch.set_num_threads(THREADS)
    files = [folder / "model.safetensors" for folder in pair("typical")]
    states = [{name: value.clone() for name, value in load_file(file).items()} for file in files]
    model, turns, prepared = AutoModelForCausalLM.from_pretrained(files[0].parent), itertools.cycle(states), []
    with scratch() as folder, Publisher(folder / "stream") as publisher, Subscriber(folder / "stream") as subscriber:

        def settle() -> None:
            publisher.flush()
            (folder / "saved").unlink(missing_ok=True)

        def prepare() -> None:
            subscriber.sync(model, version=1)
            prepared.append(subscriber.prepare(model, version=2))

        publisher.publish(next(turns))
        rivals = {
            "pulse": lambda: publisher.publish(next(turns)),
            "full": partial(save_file, states[1], folder / "saved"),
        }
        blocked = race(rivals, 11, settle)
        rivals = {
            "full": lambda: model.load_state_dict(load_file(files[1]), strict=False),
            "pulse": lambda: prepared[-1].commit(),
        }
        paused = race(rivals, 9, prepare)
    assert all(
        torch.equal(model.state_dict()[name].view(torch.int16), value.view(torch.int16))
        for name, value in states[1].items()
    )

    changed = sum(
        int((old.view(torch.int16) != states[1][name].view(torch.int16)).sum()) for name, old in states[0].items()
    )
    rows = [
        (
            what,
            f"{1000 * seconds['pulse']:.1f} ms",
            f"{1000 * seconds['full']:.1f} ms",
            f"**{seconds['pulse'] / seconds['full']:.2f}x**",
        )
        for what, seconds in (
            ("`publish` blocks, against `save_file`", blocked),
            ("`commit` pauses, against loading the file", paused),
        )
    ]
    sent = _broadcast_bytes(states)
    rows.append(
        (
            "Broadcast, against int32 indices and values",
            f"{sent / 1e6:.2f} MB",
            f"{6 * changed / 1e6:.2f} MB",
            f"**{sent / 6 / changed:.2f}x**",
        )
    )
    return report.table(["what", "pulse", "the other", "ratio"], rows)
