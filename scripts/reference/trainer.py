"""Writes the file that `pavio check --reference` compares with. Run a copy in the training environment.

usage: python trainer.py MODEL [--lora PATH] [--data FILE] [--dtype DTYPE] [--output FILE]

MODEL is a model or an adapter. FILE is JSON Lines with `messages`, and `tools` if any, or with `text`; its
first rows are used. Best of all, call `write_reference` at the end of training, on the model that is still in
memory: that also shows what was lost in saving it.
"""

import argparse
import copy
import itertools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NUM_CASES, NUM_NEW_TOKENS = 8, 24
QUESTIONS = [
    "What is the capital of France?",
    "Explique em uma frase o que é proteção de dados.",
    # Tokenizers differ most on white space and digits.
    "Go on:\n    1. a\n\n2. b",
]
CHATS: list[dict[str, Any]] = [
    *({"messages": [{"role": "user", "content": question}]} for question in QUESTIONS),
    {
        "messages": [
            {"role": "user", "content": "What is 12 + 30?"},
            {"role": "assistant", "content": "42."},
            {"role": "user", "content": "And half of that?"},
        ]
    },
]


def as_request(messages: list[Any], tools: Any) -> dict[str, Any]:
    """transformers takes a call's arguments as a mapping, and the API as text."""
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls") or []):
        if not isinstance(call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"model": "", "messages": messages, "tools": tools}


def case(model: Any, tokenizer: Any, row: dict[str, Any]) -> dict[str, Any]:
    if "messages" in row:
        messages, tools = list(row["messages"]), row.get("tools") or None
        while messages[-1]["role"] == "assistant":
            messages.pop()
        encoded = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, return_dict=True
        )
        given = {"chat": as_request(messages, tools)}
    else:
        encoded, given = tokenizer(row["text"]), {"text": row["text"]}
    prompt = torch.tensor([encoded["input_ids"]], device=model.device)
    tokens = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NUM_NEW_TOKENS,
        do_sample=False,
    )
    with torch.no_grad():
        logprobs = (
            model(input_ids=tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])
        )
    return {
        "input": given,
        "prompt": prompt[0].tolist(),
        "reply": tokens[0, prompt.shape[1] :].tolist(),
        "logprobs": [round(logprob, 6) for logprob in logprobs.flatten().tolist()],
    }


def write_reference(model: Any, tokenizer: Any, path: str | Path, rows: Any = None) -> None:
    """`rows` are like those of --data. It leaves the model in evaluation mode."""
    rows = rows or (CHATS if tokenizer.chat_template else [{"text": question} for question in QUESTIONS])
    reference = {
        "pavio_reference": 1,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantized": bool(getattr(model, "is_quantized", False)),
        "cases": [case(model.eval(), tokenizer, row) for row in itertools.islice(rows, NUM_CASES)],
    }
    Path(path).write_text(json.dumps(reference) + "\n", encoding="utf-8")


def load(name: str, adapter: str | None, dtype: str) -> tuple[Any, Any]:
    if adapter is None and Path(name, "adapter_config.json").exists():
        settings = json.loads(Path(name, "adapter_config.json").read_text(encoding="utf-8"))
        name, adapter = settings["base_model_name_or_path"], name
    has_tokenizer = adapter is not None and Path(adapter, "tokenizer_config.json").exists()
    tokenizer: Any = AutoTokenizer.from_pretrained(adapter if has_tokenizer else name)
    device = "auto" if torch.cuda.is_available() else None
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), device_map=device)
    if adapter is None:
        return model, tokenizer

    from peft import PeftModel, load_peft_weights

    # PEFT loads an adapter with added tokens only into a base that has been resized to it.
    saved = load_peft_weights(adapter, device="cpu").items()
    sizes = [len(table) for key, table in saved if "embed_tokens" in key and key.endswith("weight")]
    model.resize_token_embeddings(max(sizes or [len(tokenizer), len(model.get_input_embeddings().weight)]))
    return PeftModel.from_pretrained(model, adapter), tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--lora")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--output", default="reference.json")
    args = parser.parse_args()
    rows = None
    if args.data:
        with args.data.open(encoding="utf-8-sig") as lines:
            rows = [json.loads(line) for line in itertools.islice(filter(str.strip, lines), NUM_CASES)]
    write_reference(*load(args.model, args.lora, args.dtype), args.output, rows)


if __name__ == "__main__":
    main()
