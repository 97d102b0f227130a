"""Trains a LoRA adapter with TRL and PEFT on a file from `pavio dataset export`.

It needs the packages in train-requirements.txt, and uses a GPU if there is one. The loss covers only
the assistant's turns. The folder gets the adapter, its tokenizer, and pavio.json, by which
`pavio adapters add` knows the dataset.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

Row = dict[str, Any]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the file for training")
    parser.add_argument("out", type=Path, help="the adapter's folder")
    parser.add_argument("--base", required=True, help="a Hugging Face id or a folder")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=8192, help="longer turns are left out")
    return parser.parse_args()


def turns(conversation: Row) -> Iterator[Row]:
    """Each answer with all that came before it. A template rewrites earlier turns, so each is a row."""
    messages = conversation["messages"]
    for index, message in enumerate(messages):
        if index > 0 and message["role"] == "assistant":
            tools = json.dumps(conversation.get("tools"))
            yield {"prompt": messages[:index], "completion": [message], "tools": tools}


def num_tokens(tokenizer: Any, row: Row, with_tools: bool = True) -> int:
    tools = json.loads(row["tools"]) if with_tools else None
    rendered = tokenizer.apply_chat_template(row["prompt"] + row["completion"], tools=tools, return_dict=True)
    return len(rendered["input_ids"])


def read_rows(data: bytes, tokenizer: Any, max_tokens: int) -> list[Row]:
    rows = [row for line in data.splitlines() if line.strip() for row in turns(json.loads(line))]
    offering = next((row for row in rows if json.loads(row["tools"])), None)
    if offering and num_tokens(tokenizer, offering) == num_tokens(tokenizer, offering, with_tools=False):
        sys.exit("the conversations have tools, and this base's template drops them; choose another base")
    fitting = [row for row in rows if num_tokens(tokenizer, row) <= max_tokens]
    if not fitting:
        sys.exit("the file has no answer within --max-tokens")
    print(f"training on {len(fitting)} of {len(rows)} answers", file=sys.stderr)
    return fitting


def main() -> None:
    args = arguments()
    # A processor that has bfloat16 then multiplies in it, as a GPU does.
    torch.set_float32_matmul_precision("medium")
    data, has_gpu = args.data.read_bytes(), torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(args.base)
    # In memory, so that no cache on disk keeps what an erasure has removed.
    dataset = Dataset.from_list(read_rows(data, tokenizer, args.max_tokens), on_mixed_types="use_json")
    model = AutoModelForCausalLM.from_pretrained(
        args.base, dtype=torch.bfloat16 if has_gpu else torch.float32
    )
    with tempfile.TemporaryDirectory() as scratch:
        settings = SFTConfig(
            output_dir=scratch,
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate,
            per_device_train_batch_size=args.batch_size,
            max_length=args.max_tokens,
            bf16=has_gpu,
            use_cpu=not has_gpu,
            activation_checkpointing=has_gpu,
            save_strategy="no",
            report_to="none",
        )
        lora = LoraConfig(
            r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        trainer = SFTTrainer(
            model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=lora
        )
        trainer.train()
    trainer.model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    (args.out / "pavio.json").write_text(json.dumps({"dataset_sha256": hashlib.sha256(data).hexdigest()}))


if __name__ == "__main__":
    main()
