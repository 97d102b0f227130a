"""Measures what adapters cost: 8 streams on the base model, against 8 streams on 4 adapters of rank 16.

usage: python3 scripts/bench_adapters.py [--model NAME] [--quantize FORMAT] [--rounds N]

The adapters are random, since speed does not depend on their values, and update every linear module. The
model must be a Llama. It prints generated tokens a second, prompts included, and exits with 1 below 80% of
the base's.
"""

import argparse
import json
import os
import random
import statistics
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench_servers import PAVIO, Server, serving

STREAMS, ADAPTERS, RANK, INPUT_TOKENS, OUTPUT_TOKENS = 8, 4, 16, 32, 64
GOAL = 0.8


def read_config(model: str) -> Any:
    """From a folder, or from the Hugging Face cache once Pavio has served the model."""
    cache = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")) / "hub"
    cached = cache.glob(f"models--{model.replace('/', '--')}/snapshots/*")
    return json.loads((next(cached, Path(model)) / "config.json").read_text(encoding="utf-8"))


def write_adapter(folder: Path, config: Any) -> None:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q_proj": hidden, "k_proj": kv, "v_proj": kv, "o_proj": hidden}
    shapes = {f"self_attn.{name}": (outputs, hidden) for name, outputs in attention.items()}
    shapes |= {
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    header, end = {}, 0
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            for factor, shape in (("A", [RANK, inputs]), ("B", [outputs, RANK])):
                start, end = end, end + 4 * shape[0] * shape[1]
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
                header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    noise = struct.pack("<10007f", *(random.gauss(0, 0.01) for _ in range(10007)))
    text = json.dumps(header).encode()
    folder.mkdir()
    weights = (noise * (end // len(noise) + 1))[:end]
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + weights)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK})
    )


def seconds_for(server: Server, models: list[str], num_tokens: int) -> float:
    def complete(model: str) -> None:
        prompt = random.choices(range(100, 10_000), k=INPUT_TOKENS)
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": num_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        assert server.post("/v1/completions", body)["usage"]["completion_tokens"] == num_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(complete, models))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    random.seed(0)
    loads = {"base": ["base"] * STREAMS, "adapters": [f"a{index % ADAPTERS}" for index in range(STREAMS)]}
    rates: dict[str, list[float]] = {name: [] for name in loads}

    with tempfile.TemporaryDirectory() as folder:
        # Guessed tokens would favour whichever side repeats itself more.
        command = [PAVIO, "serve", args.model, "--name=base", "--no-speculation"]
        command += ["--quantize", args.quantize]
        for index in range(ADAPTERS):
            write_adapter(Path(folder, f"a{index}"), read_config(args.model))
            command += ["--lora", f"a{index}={folder}/a{index}"]
        with serving(*command) as server:
            seconds_for(server, loads["adapters"], 2)
            for _ in range(args.rounds):
                for name, models in loads.items():
                    rates[name].append(STREAMS * OUTPUT_TOKENS / seconds_for(server, models, OUTPUT_TOKENS))

    base, adapters = (statistics.median(rates[name]) for name in loads)
    print(f"base {base:.0f} tokens/s, adapters {adapters:.0f} tokens/s: {adapters / base:.0%}")
    sys.exit(adapters < GOAL * base)


if __name__ == "__main__":
    main()
