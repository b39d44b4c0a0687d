"""python tests/golden/make_published.py FOLDER writes the streams of the importable pulse's torch Publisher.

Run it for a new release, into a new folder under `published/`. The files of a released version never change.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlavaConfig, MixtralConfig

from pulse_cli.torch import Publisher

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}


def models():
    """One holds its experts fused, and the other holds its parts under other prefixes than it saves."""
    moe = MixtralConfig(vocab_size=40, num_key_value_heads=2, num_local_experts=3, **SIZES)
    text = {"model_type": "llama", "vocab_size": 40, **SIZES}
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2, **SIZES}
    llava = LlavaConfig(text_config=text, vision_config=vision, image_token_index=39)
    return {"moe": AutoModelForCausalLM.from_config(moe), "vision": AutoModelForImageTextToText.from_config(llava)}


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, model in models().items():
        folder = Path(sys.argv[1], name)
        with Publisher(folder / "stream") as publisher:
            for step in (1, 2):
                for weight in model.parameters():
                    weight.data.view(-1)[::17] += 0.25
                publisher.publish(model, step).result()
        save_file(model.bfloat16().state_dict(), folder / "held.safetensors")
