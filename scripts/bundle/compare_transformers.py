"""Compares a served model with transformers on the same weights, in logprobs and speed. Prints JSON Lines.

Each has the card to itself in turn. The model is one that `pavio gpu-check --model-dir` wrote.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

# The most that a logprob may differ. Both sides round to bf16, so this is twice the bound against f32.
TOLERANCE = 0.3
# The id of the model's end token.
END = 0


@dataclass(frozen=True)
class Workload:
    name: str
    num_streams: int
    prompt_len: int
    reply_len: int


FULL = [
    Workload("1 stream", 1, 128, 128),
    Workload("32 streams", 32, 128, 128),
    Workload("prefill, 512 tokens", 1, 512, 1),
]
SMALL = [Workload("1 stream", 1, 8, 4), Workload("4 streams", 4, 8, 4)]

Prompts = list[list[int]]
Complete = Callable[[dict[str, Any]], Any]


def random_prompts(vocabulary: int, count: int, length: int) -> Prompts:
    return [random.choices(range(END + 1, vocabulary), k=length) for _ in range(count)]


def median_seconds(generate: Callable[[Prompts, int], object], vocabulary: int, workload: Workload) -> float:
    """Of three runs after a first that does not count, each on prompts that no cache has seen."""
    times = []
    for _ in range(4):
        prompts = random_prompts(vocabulary, workload.num_streams, workload.prompt_len)
        start = time.perf_counter()
        generate(prompts, workload.reply_len)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@contextlib.contextmanager
def served(pavio: Path, model: Path) -> Iterator[Complete]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PAVIO_")}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory() as home:
        command = [str(pavio), "serve", str(model), "--name=random", "--device=cuda", "--no-speculation"]
        command += ["--port=0", "--data-dir=data", "--cache-dir=cache"]
        with subprocess.Popen(
            command, cwd=home, env=environment, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                url = base_url(server) + "/completions"

                def complete(fields: dict[str, Any]) -> Any:
                    body = json.dumps({"model": "random", "logit_bias": {END: -100}} | fields).encode()
                    request = urllib.request.Request(url, body, {"content-type": "application/json"})
                    return json.load(opener.open(request))

                yield complete
            finally:
                server.kill()


def base_url(server: subprocess.Popen[str]) -> str:
    for line in server.stderr or []:
        if line.startswith("base URL"):
            return line.removeprefix("base URL").strip()
        print(line, end="", file=sys.stderr)
    sys.exit("the server did not start")


def transformers_logprobs(model: Any, tokens: list[int]) -> list[float]:
    ids = torch.tensor(tokens, device=model.device)
    logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return list(logprobs.gather(1, ids[1:, None])[:, 0].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pavio", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--small", action="store_true", help="few and short streams")
    args = parser.parse_args()
    workloads = SMALL if args.small else FULL
    vocabulary = json.loads((args.model / "config.json").read_text())["vocab_size"]

    with served(args.pavio.resolve(), args.model.resolve()) as complete:
        [prompt] = random_prompts(vocabulary, 1, workloads[0].prompt_len)
        request = {"prompt": prompt, "max_tokens": workloads[0].reply_len, "echo": True, "logprobs": 0}
        scored = complete(request)["choices"][0]["logprobs"]

        def serve(prompts: Prompts, length: int) -> object:
            return complete({"prompt": prompts, "max_tokens": length, "temperature": 0})

        own_times = [median_seconds(serve, vocabulary, workload) for workload in workloads]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    peer = f"transformers {transformers.__version__} on {device}"
    # The text of a token is a space and its id.
    expected = transformers_logprobs(model, [int(text) for text in scored["tokens"]])
    errors = [abs(got - it) for got, it in zip(scored["token_logprobs"][1:], expected, strict=True)]
    is_right = all(error <= TOLERANCE for error in errors)
    result = {"name": f"logprobs against {peer}", "comparisons": len(errors), "largest_error": max(errors)}
    print(json.dumps({"kind": "right" if is_right else "wrong"} | result), flush=True)

    def generate(prompts: Prompts, length: int) -> object:
        ids = torch.tensor(prompts, device=device)
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        # Reading the tokens waits for the card.
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).tolist()

    for workload, own in zip(workloads, own_times, strict=True):
        other = median_seconds(generate, vocabulary, workload)
        speed = {"name": workload.name, "value": 1e3 * own, "unit": "ms", "ratio": own / other, "of": peer}
        print(json.dumps({"kind": "speed"} | speed), flush=True)
    if not is_right:
        sys.exit(f"a logprob differs from that of transformers by more than {TOLERANCE}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
