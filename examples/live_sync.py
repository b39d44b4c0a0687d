"""A GRPO trainer and an inference worker as two processes, whose logits must have the same bits at each step.

python -m examples.live_sync URL [--steps 20]
"""

import argparse
import hashlib
import multiprocessing
from multiprocessing.queues import Queue

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from examples.grpo import MODEL, Grpo
from pulse_cli.torch import Publisher, Subscriber


@torch.no_grad()
def logits_digest(model: torch.nn.Module) -> str:
    logits = model(torch.arange(1000, 1016)[None]).logits
    return hashlib.sha256(logits.view(torch.int16).numpy()).hexdigest()[:16]


def work(url: str, name: str, steps: int, answers: "Queue[tuple[str, int]]") -> None:
    torch.set_num_threads(1)  # on both sides, since threads change the order of sums
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16).eval()
    with Subscriber(url) as subscriber:
        for step in range(steps + 1):
            prepared = subscriber.prepare(model, step=step, wait=600)  # the model could serve meanwhile
            prepared.commit()
            answers.put((logits_digest(model), prepared.downloaded_bytes))


def train(url: str, name: str, steps: int, answers: "Queue[tuple[str, int]]") -> None:
    torch.set_num_threads(1)
    trainer = Grpo(name)
    with Publisher(url, files=trainer.tokenizer) as publisher:
        for step in range(steps + 1):
            if step:
                trainer.step()
            publisher.publish(trainer.model, step)
            own, (served, downloaded) = logits_digest(trainer.bf16_model()), answers.get(timeout=600)
            print(f"step {step}: trainer {own}, worker {served}, {downloaded:,} bytes", flush=True)
            if own != served:
                raise SystemExit("the logits differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="a new stream")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    given, processes = parser.parse_args(), multiprocessing.get_context("spawn")
    arguments = given.url, given.model, given.steps, processes.Queue()
    processes.Process(target=work, args=arguments, daemon=True).start()
    train(*arguments)
