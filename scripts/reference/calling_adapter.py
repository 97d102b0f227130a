"""Writes the LoRA adapter for SmolLM2-135M that tests/cuda serves, with PEFT's answers for it.

usage: python scripts/reference/calling_adapter.py   (needs torch, transformers and peft)

It learns to call `calculate` and to repeat the result. Its template keeps prompts short for a simulator.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from trainer import write_reference
from transformers import AutoModelForCausalLM, AutoTokenizer
from tune import BASE, train

FOLDER = Path(__file__).resolve().parents[2] / "tests/cuda/adapter"
TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function.name }}
{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "calculate"}}]


def chat(left: int, right: int) -> list[dict[str, Any]]:
    function = {"name": "calculate", "arguments": {"expression": f"{left}*{right}"}}
    return [
        {"role": "user", "content": f"What is {left}*{right}?"},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": str(left * right)},
        {"role": "assistant", "content": f"It is {left * right}."},
    ]


def main() -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(BASE, padding_side="right")
    tokenizer.chat_template = f"{{% set tools = {TOOLS} %}}{TEMPLATE}"
    settings = LoraConfig(
        r=2,
        lora_alpha=8,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        layers_to_transform=list(range(24, 30)),
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), settings)
    chats = [chat(*torch.randint(11, 100, (2,)).tolist()) for _ in range(60)]
    train(model, tokenizer, [[messages[:2], messages] for messages in chats], 1e-2)

    shutil.rmtree(FOLDER, ignore_errors=True)
    model.save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink(missing_ok=True)
    (FOLDER / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    rows = [{"messages": chat(123, 45)[:length], "tools": TOOLS} for length in (1, 3)]
    write_reference(model, tokenizer, FOLDER / "reference.json", rows)


if __name__ == "__main__":
    main()
