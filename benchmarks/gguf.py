"""The typical pair as GGUF files, quantised by llama.cpp: the size of each file, and of its patch."""

import filecmp
import json
import os
import subprocess
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import pulse_cli
from benchmarks import report
from benchmarks.timing import THREADS, scratch
from benchmarks.workloads import pair
from pulse_cli.commands.text import size

QUANTIZE = Path(os.environ.get("PULSE_LLAMA_CPP", ".tools/llama/bin"), "llama-quantize")
KINDS = ["BF16", "Q8_0", "Q4_K_M"]


def _convert(checkpoint: Path, file: Path) -> None:
    """A Llama in BF16, by the makers' writer. conda-forge's llama.cpp comes without their converter."""
    config = AutoConfig.from_pretrained(checkpoint)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    vocabulary = json.loads((checkpoint / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in load_file(checkpoint / "model.safetensors").items():
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
            halves = weights.unflatten(0, (-1, 2, config.head_dim // 2))
            weights = halves.transpose(1, 2).flatten(0, 2)
        if weights.ndim == 1:
            writer.add_tensor(gguf_name, weights.float().numpy())
        else:
            writer.add_tensor(gguf_name, weights.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _row(kind: str, folder: Path) -> list[str]:
    base, target, patch, out = (folder / f"{name}-{kind}.gguf" for name in ("base", "target", "patch", "out"))
    patch_bytes = pulse_cli.diff(base, target, patch).patch_bytes
    pulse_cli.apply(base, patch, out)
    assert filecmp.cmp(out, target, shallow=False)
    file_bytes = target.stat().st_size
    return [kind, size(file_bytes), size(patch_bytes), f"{file_bytes / patch_bytes:,.0f}x"]


def measure() -> str:
    checkpoints = dict(zip(("base", "target"), pair("typical"), strict=True))
    with scratch() as folder:
        for side, checkpoint in checkpoints.items():
            source = folder / f"{side}-BF16.gguf"
            _convert(checkpoint, source)
            for kind in KINDS[1:]:
                command = [QUANTIZE, source, folder / f"{side}-{kind}.gguf", kind, str(THREADS)]
                subprocess.run(command, check=True, capture_output=True)
        return report.table(["GGUF", "File", "Patch", "Smaller by"], [_row(kind, folder) for kind in KINDS])
