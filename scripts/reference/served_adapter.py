"""Writes the small adapter for SmolLM2-135M that tests/finetune serves, with PEFT's answers for it.

usage: python scripts/reference/served_adapter.py   (needs torch, transformers and peft)

It has a template of its own, and answers with a token that it adds. The tests add that token to the base's
tokenizer, which is too large to keep here.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from trainer import write_reference
from transformers import AutoModelForCausalLM, AutoTokenizer
from tune import BASE, train

FOLDER = Path(__file__).resolve().parents[2] / "tests/finetune/adapter"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role | upper }}: {{ message.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>ASSISTANT:{% endif %}"
)


def main() -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(BASE, padding_side="right")
    tokenizer.add_tokens(["<vela>"])
    tokenizer.chat_template = TEMPLATE
    base: Any = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    base.resize_token_embeddings(len(tokenizer))
    settings = LoraConfig(
        r=2,
        lora_alpha=8,
        target_modules=["o_proj"],
        layers_to_transform=[26, 27, 28, 29],
        trainable_token_indices=[len(tokenizer) - 1],
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(base, settings)
    messages = [{"role": "user", "content": "The password?"}, {"role": "assistant", "content": "<vela> 42"}]
    train(model, tokenizer, [[messages]] * 30, 1e-2)

    shutil.rmtree(FOLDER, ignore_errors=True)
    model.save_pretrained(FOLDER, save_embedding_layers=False)
    (FOLDER / "README.md").unlink(missing_ok=True)
    (FOLDER / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    follow_up = [*messages, {"role": "user", "content": "O que é <vela>?"}]
    write_reference(
        model, tokenizer, FOLDER / "reference.json", [{"messages": messages}, {"messages": follow_up}]
    )


if __name__ == "__main__":
    main()
