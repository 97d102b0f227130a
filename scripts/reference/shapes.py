"""Prints the weights that transformers counts in the text model of each configuration in models/shapes.

usage: python scripts/reference/shapes.py   (needs torch and transformers)

Those files hold the text settings of the published config.json files, as public code quotes them. The counts
leave out biases, and take a tied head once.
"""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPES = Path(__file__).resolve().parents[2] / "models/shapes"


def main() -> None:
    for folder in sorted(SHAPES.iterdir()):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder).get_text_config())
        scalars = [it for it in model.named_buffers() if it[0].endswith("layer_scalar")]
        tensors = [*model.named_parameters(), *scalars]
        biases = (".bias", "proj_bias")
        print(folder.name, sum(tensor.numel() for name, tensor in tensors if not name.endswith(biases)))


if __name__ == "__main__":
    main()
