"""The tensors that a config calls for, and how a save's tensors are held against them."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pulse_cli.checkpoints.pieces import Shape
from pulse_cli.formats.fields import MALFORMED, natural
from pulse_cli.saves.sharded import Wholes

# Computed, or not a part of the model that is served.
_NEVER_SAVED = re.compile(r"(inv_freq|position_ids|\.attn\.(masked_)?bias|_extra_state)$|^v_head\.")

_NORMS = "input_layernorm post_attention_layernorm"
_FEEDFORWARD_NORMS = "pre_feedforward_layernorm post_feedforward_layernorm"
_HEAD_NORMS = "self_attn.q_norm self_attn.k_norm"
_DECODERS = {
    "llama": ("LlamaForCausalLM", _NORMS),
    "mistral": ("MistralForCausalLM", _NORMS),
    "ministral": ("MinistralForCausalLM", _NORMS),
    "granite": ("GraniteForCausalLM", _NORMS),
    "smollm3": ("SmolLM3ForCausalLM", _NORMS),
    "qwen2": ("Qwen2ForCausalLM", _NORMS),
    "qwen3": ("Qwen3ForCausalLM", f"{_NORMS} {_HEAD_NORMS}"),
    "gemma": ("GemmaForCausalLM", _NORMS),
    "gemma2": ("Gemma2ForCausalLM", f"{_NORMS} {_FEEDFORWARD_NORMS}"),
    "gemma3_text": ("Gemma3ForCausalLM", f"{_NORMS} {_FEEDFORWARD_NORMS} {_HEAD_NORMS}"),
}
"""Dense models that save what they hold, so that they need no transformers: their class, and their layers' norms."""
_TIED_BY_DEFAULT = ("gemma", "gemma2", "gemma3_text", "smollm3")


class Outline(NamedTuple):
    """One way in which a model's tensors may be named. `ties` has the name that is saved for each that is not."""

    architecture: str
    shapes: dict[str, Shape]
    ties: dict[str, str]
    as_saved: Callable[[Wholes], Wholes] = dict
    unsaved: Collection[str] = ()

    @property
    def landmark(self) -> str:
        """A name that no whole save lacks, and that shows under which prefix the model lies."""
        optional = {*self.ties, *self.ties.values(), *self.unsaved}  # a save may keep either name of a tied pair
        names = (name for name in self.shapes if name not in optional)
        return next((name for name in names if not any(other.endswith(f".{name}") for other in self.shapes)), "")

    def wants(self, name: str) -> bool:
        return name not in self.unsaved and (name in self.shapes or not _NEVER_SAVED.search(name))

    def misfits(self, tensors: Wholes) -> list[str]:
        present = {self.ties.get(name, name) for name in tensors} | set(self.unsaved)
        problems = [f"{name} is missing" for name in self.shapes if self.ties.get(name, name) not in present]
        for name, (_, shape, _) in tensors.items():
            if name not in self.shapes:
                problems.append(f"the model has no {name}")
            elif shape != self.shapes[name]:
                problems.append(f"{name} is {list(shape)}, not {list(self.shapes[name])}")
        return problems


def decoder_outline(config: Mapping[str, Any], most_layers: int) -> Outline | None:
    """None unless the config is of one of `_DECODERS`."""
    try:
        architecture, norms = _DECODERS[kind := config["model_type"]]
        layers = natural(config["num_hidden_layers"])
        if config.get("architectures") not in (None, [architecture]) or layers > most_layers:
            return None
        layer = _decoder_layer(config, norms)
        vocabulary = natural(config["vocab_size"]), config["hidden_size"]
    except (*MALFORMED, ZeroDivisionError):
        return None
    shapes: dict[str, Shape] = {"model.embed_tokens.weight": vocabulary, "lm_head.weight": vocabulary}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    is_tied = config.get("tie_word_embeddings", kind in _TIED_BY_DEFAULT)
    ties = {"lm_head.weight": "model.embed_tokens.weight"} if is_tied else {}
    return Outline(architecture, {**shapes, "model.norm.weight": vocabulary[1:]}, ties)


def _decoder_layer(config: Mapping[str, Any], norms: str) -> dict[str, Shape]:
    width, inner, heads = (natural(config[key]) for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    head = natural(config.get("head_dim") or width // heads)
    queries, keys = heads * head, natural(config.get("num_key_value_heads") or heads) * head
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    feedforward = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    biased = "qkv" if config["model_type"] == "qwen2" else "qkvo" if config.get("attention_bias") else ""
    shapes: dict[str, Shape] = {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    shapes |= {f"self_attn.{name}_proj.bias": attention[name][:1] for name in biased}
    shapes |= {f"mlp.{name}_proj.weight": shape for name, shape in feedforward.items()}
    shapes |= {f"mlp.{name}_proj.bias": shape[:1] for name, shape in feedforward.items() if config.get("mlp_bias")}
    return shapes | {f"{name}.weight": (head if name in _HEAD_NORMS else width,) for name in norms.split()}
