"""Prints how far bf16 and Q8_0 take transformers from its logprobs in f32, on decoder.py's SmolLM2 cases.

usage: python scripts/reference/rounding.py   (needs torch, transformers and gguf)

For Q8_0, llama.cpp's Python package rounds the weights and each product's inputs, as llama.cpp does.
"""

import json
from typing import Any

import gguf
import torch
from decoder import FIXTURES, SMOLLM2
from transformers import AutoModelForCausalLM


def load(dtype: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).requires_grad_(False)


def in_q8_0(model: Any) -> Any:
    def rounded(tensor: Any) -> Any:
        kind = gguf.GGMLQuantizationType.Q8_0
        return torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def main() -> None:
    cases = json.loads((FIXTURES / "smollm2-135m.json").read_text(encoding="utf-8"))["cases"]
    for name, model in (("bf16", load(torch.bfloat16)), ("q8_0", in_q8_0(load(torch.float32)))):
        for case in cases:
            tokens = torch.tensor([case["prompt"] + case["tokens"]])
            logprobs = model(tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])
            errors = (logprobs[:, 0] - torch.tensor(case["prompt_logprobs"] + case["logprobs"])).abs()
            print(f"{name}: off by {errors.mean():.4f} on average and {errors.max():.4f} at most")


if __name__ == "__main__":
    main()
