"""A model that TRL can train and vLLM can serve on the CPU. Its words are numbers."""

from tests.real_engines.real_vllm import PROMPT

VOCABULARY = 512
PROBE = {
    "prompt": PROMPT,
    "max_tokens": 4,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 5,
    "return_tokens_as_token_ids": True,
}


def save_policy(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, "1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} 2 {% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = Qwen3Config(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=2, **sizes, **heads)
    Qwen3ForCausalLM(config).save_pretrained(folder)
