"""Prints how far bf16, Q8_0 and an 8-bit cache take transformers from its logprobs in f32.

usage: python scripts/reference/rounding.py [MODEL REFERENCE]   (needs torch, transformers, peft and gguf)

REFERENCE is what trainer.py wrote for MODEL in float32. With those two, it measures only that model in bf16.

For Q8_0, llama.cpp's Python package rounds the weights and each product's inputs, as llama.cpp does.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from decoder import FIXTURES, SMOLLM2
from peft import PeftModel
from transformers import AutoModelForCausalLM, DynamicCache


def load(dtype: Any, name: str = SMOLLM2) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)


def in_8_bits(tensor: Any) -> Any:
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


def in_q8_0(model: Any) -> Any:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.in_features % 32 == 0:
            module.weight.data = in_8_bits(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: in_8_bits(inputs[0]))
    return model


class Int8Cache(DynamicCache):  # type: ignore[misc]
    """Rounds each token's keys and values to bytes, with a scale for each head."""

    def update(self, keys: Any, values: Any, *others: Any, **named: Any) -> Any:
        scales = [it.abs().amax(-1, keepdim=True) / 127 for it in (keys, values)]
        rounded = [(it / scale).round() * scale for it, scale in zip((keys, values), scales, strict=True)]
        return super().update(*rounded, *others, **named)


def read(name: str) -> Any:
    return json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))


def score(model: Any, case: Any, **options: Any) -> Any:
    tokens = torch.tensor([case["prompt"] + case["tokens"]])
    logits = model(tokens, **options).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]


def report(name: str, model: Any, cases: Any) -> None:
    for case in cases:
        errors = (score(model, case) - torch.tensor(case["prompt_logprobs"] + case["logprobs"])).abs()
        print(f"{name}: off by {errors.mean():.4f} on average and {errors.max():.4f} at most")


def report_trainer(name: str, reference: str) -> None:
    model = load(torch.bfloat16, name)
    cases = json.loads(Path(reference).read_text(encoding="utf-8"))["cases"]
    errors = torch.cat(
        [score(model, case | {"tokens": case["reply"]}) - torch.tensor(case["logprobs"]) for case in cases]
    ).abs()
    print(f"bf16: {len(errors)} are off by {errors.mean():.4f} on average and {errors.max():.4f} at most")


def report_fixtures() -> None:
    cases = read("smollm2-135m")["cases"]
    report("bf16", load(torch.bfloat16), cases)
    report("q8_0", in_q8_0(load(torch.float32)), cases)
    model = load(torch.float32)
    for name, cache in (("a cache in f32", DynamicCache), ("an 8-bit cache", Int8Cache)):
        logprobs = torch.cat([score(model, case, past_key_values=cache()) for case in cases])
        print(f"{name}: the perplexity of {len(logprobs)} tokens is {(-logprobs.mean()).exp():.3f}")
    # The adapters that each format moves most.
    for name, kind in (("fused", "bf16"), ("lora", "q8_0"), ("gemma4-small", "q8_0")):
        dtype = torch.bfloat16 if kind == "bf16" else torch.float32
        fixture = read(f"adapters/{name}")
        base = AutoModelForCausalLM.from_pretrained(FIXTURES / fixture["model"], dtype=dtype)
        adapted = PeftModel.from_pretrained(
            in_q8_0(base) if kind == "q8_0" else base, FIXTURES / "adapters" / name
        )
        report(f"{name} in {kind}", adapted.requires_grad_(False), fixture["cases"])


if __name__ == "__main__":
    if sys.argv[1:]:
        report_trainer(*sys.argv[1:])
    else:
        report_fixtures()
