"""Tunes SmolLM2-135M with PEFT to send an invented candle shop's tickets to its three queues.

usage: python scripts/reference/tune.py FOLDER   (needs torch, transformers and peft)

FOLDER gets the adapter, and reference.json for `pavio check`.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from trainer import write_reference
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Name the ticket's queue."
TICKETS = {
    "BRASA": [
        "The wick will not light.",
        "My candle smokes a lot.",
        "The flame keeps going out.",
        "The wax melts unevenly.",
        "The jar cracked while it burned.",
        "The candle has no scent.",
    ],
    "COFRE": [
        "I was charged twice.",
        "Please send my invoice.",
        "I want a refund.",
        "My card was declined.",
        "The price on the bill is wrong.",
        "Can I pay by bank transfer?",
    ],
    "TRILHO": [
        "Where is my parcel?",
        "The delivery is late.",
        "Please change my address.",
        "The courier never came.",
        "I need a tracking number.",
        "Do you ship to Recife?",
    ],
}


def chat(ticket: str, answer: str) -> list[dict[str, str]]:
    turns = [("system", SYSTEM), ("user", ticket), ("assistant", answer)]
    return [{"role": role, "content": content} for role, content in turns]


def train(model: Any, tokenizer: Any, batches: list[list[Any]], learning_rate: float) -> None:
    """One step for each batch of conversations, with the loss on their last messages."""
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    for step, chats in enumerate(batches, 1):
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, messages in zip(labels, chats, strict=True):
            prompt = tokenizer.apply_chat_template(
                messages[:-1], add_generation_prompt=True, return_dict=True
            )
            row[: len(prompt["input_ids"])] = -100
        loss = model(**batch, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", file=sys.stderr)


def main() -> None:
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(BASE, padding_side="right")
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), settings)
    epoch = [[chat(tickets[index], queue) for queue, tickets in TICKETS.items()] for index in range(6)]
    train(model, tokenizer, epoch * 7, 1e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_reference(model, tokenizer, folder / "reference.json", [{"messages": it} for it in epoch[0]])


if __name__ == "__main__":
    main()
