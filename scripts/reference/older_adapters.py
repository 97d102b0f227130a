"""Writes the adapters on experts that earlier libraries saved, for the checkpoints of families.py.

usage: python scripts/reference/older_adapters.py   (after adapters.py; needs torch and peft 0.18.1)

Run it once with transformers 4.57, where each of Qwen's experts is three linear modules, and once with
transformers 5, whose fused tensors that PEFT takes for their transposes.
"""

import peft
import transformers
from adapters import adapter


def main() -> None:
    assert peft.__version__ == "0.18.1"
    if transformers.__version__.startswith("4."):
        targets = ["gate", "gate_proj", "up_proj", "down_proj"]
        adapter("separate-experts", "qwen3-moe", target_modules=targets, use_dora=True)
    else:
        fused = ["experts.gate_up_proj", "experts.down_proj"]
        adapter("transposed-experts", "granitemoe", target_parameters=fused)
        adapter("older-gpt-oss", "gpt-oss", target_parameters=fused)


if __name__ == "__main__":
    main()
