"""Saves a model of Qwen3.5 0.8B's shape with random weights, for benchmarks. Needs torch and transformers.

usage: python scripts/random_hybrid.py FOLDER

It has SmolLM2's tokenizer and template. The rest of its 248,320 tokens are computed and never drawn.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = AutoConfig.for_model("qwen3_5_text", eos_token_id=tokenizer.eos_token_id, **SHAPE)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    # Logits that spread widely, so that the padding's, which are 0, never win.
    model.model.norm.weight.fill_(7)
    model.model.embed_tokens.weight[len(tokenizer) :] = 0
    model.save_pretrained(sys.argv[1])
    tokenizer.save_pretrained(sys.argv[1])


if __name__ == "__main__":
    main()
