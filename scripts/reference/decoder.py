"""Writes the decoder's test fixtures from transformers, in f32.

usage: python scripts/reference/decoder.py   (needs torch and transformers)

Each fixture holds prompts, their greedy continuations and the logprob of every token but the first. The small
Llama and Qwen3 checkpoints are random, and are saved beside their fixtures as transformers saves any model.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3Config

FIXTURES = Path(__file__).resolve().parents[2] / "crates/engine/tests/fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Explique em uma frase o que é a proteção de dados pessoais.",
    "Write a Python function that adds two numbers.",
    "A shop sells candles in boxes of twelve. On Monday it sold three boxes, on Tuesday five, and on "
    "Wednesday it was closed for a holiday. Describe the shop's week in two short sentences.",
]


def case(model: Any, prompt: list[int], num_new: int) -> dict[str, Any]:
    model.requires_grad_(False)
    tokens = list(prompt)
    for _ in range(num_new):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    chosen = [round(float(row[token]), 6) for row, token in zip(logprobs, tokens[1:], strict=True)]
    return {
        "prompt": prompt,
        "tokens": tokens[len(prompt) :],
        "prompt_logprobs": chosen[: len(prompt) - 1],
        "logprobs": chosen[len(prompt) - 1 :],
    }


def write(name: str, source: str, prompts: list[list[int]], num_new: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    cases = ",\n".join(json.dumps(case(model, prompt, num_new)) for prompt in prompts)
    text = f'{{"transformers": "{transformers.__version__}", "cases": [\n{cases}\n]}}\n'
    (FIXTURES / f"{name}.json").write_text(text, encoding="utf-8")


def write_random(name: str, config: Any, **save_options: Any) -> None:
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        # Wide enough that attention, positions and each norm's weights show in the logits.
        is_norm = parameter.dim() == 1
        torch.nn.init.normal_(parameter, mean=float(is_norm), std=0.2 if is_norm else 0.12)
    model.to(torch.bfloat16).save_pretrained(FIXTURES / name, **save_options)
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in (1, 16, 37, 70)]
    write(name, str(FIXTURES / name), prompts, 20)


def main() -> None:
    FIXTURES.mkdir(exist_ok=True)
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    write("smollm2-135m", SMOLLM2, prompts, 24)

    small: dict[str, Any] = {
        "vocab_size": 200,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
    }
    llama3_rope = {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    llama = {
        "num_attention_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": False,
        "rope_parameters": llama3_rope,
    }
    write_random("tiny-llama", LlamaConfig(**small | llama), max_shard_size="100KB")
    qwen3 = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "tie_word_embeddings": True}
    write_random("tiny-qwen3", Qwen3Config(**small | qwen3))


if __name__ == "__main__":
    main()
