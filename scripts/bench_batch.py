"""Measures what a batch costs other requests, and the server's memory, on an idle Linux machine.

usage: .venv/bin/python scripts/bench_batch.py {latency,memory} [--model NAME]

`latency` compares the time to a first token on an idle server and beside a batch, in turns. `memory` runs
5,000 lines and then 50,000 on a scripted model. Each exits with 1 if its goal is missed.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import openai
from bench_servers import PAVIO, Server, serving
from openai.types import Batch

PROMPT_TOKENS, ROUNDS, REQUESTS_PER_ROUND = (32, 128, 512), 6, 5
# The goal is for the last of those. A step cannot be cut short, so the wait is the same for any prompt.
GOAL_SLOWDOWN, GOAL_MEMORY_GROWTH_MB = 1.1, 20
ENDPOINT = "/v1/completions"


def client_of(server: Server) -> openai.OpenAI:
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http)


def prompt(num_tokens: int) -> list[int]:
    """One that no cache holds."""
    return [random.randrange(1000, 40000) for _ in range(num_tokens)]


def start_batch(client: openai.OpenAI, num_lines: int, prompt_tokens: int, reply_tokens: int) -> Batch:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as lines:
        for number in range(num_lines):
            body = {"model": "m", "prompt": prompt(prompt_tokens), "max_tokens": reply_tokens}
            request = {"method": "POST", "url": ENDPOINT, "body": body | {"ignore_eos": True}}
            print(json.dumps(request | {"custom_id": str(number)}), file=lines)
        lines.flush()
        file = client.files.create(file=Path(lines.name), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")


def wait_for_end(client: openai.OpenAI, batch: Batch) -> Batch:
    while batch.status in ("in_progress", "cancelling"):
        time.sleep(0.2)
        batch = client.batches.retrieve(batch.id)
    return batch


def first_token_ms(client: openai.OpenAI, num_tokens: int) -> float:
    # So that it arrives anywhere within a step.
    time.sleep(random.uniform(0.1, 0.3))
    tokens, start = prompt(num_tokens), time.perf_counter()
    client.completions.create(model="m", prompt=tokens, max_tokens=1)
    return 1000 * (time.perf_counter() - start)


def latency(model: str) -> bool:
    times: dict[tuple[int, bool], list[float]] = {}
    with serving(PAVIO, "serve", model, "--name", "m", "--max-context", 2048) as server:
        client = client_of(server)

        def measure(is_beside_batch: bool) -> None:
            for length in PROMPT_TOKENS * REQUESTS_PER_ROUND:
                times.setdefault((length, is_beside_batch), []).append(first_token_ms(client, length))

        for _ in range(ROUNDS):
            measure(False)
            batch = start_batch(client, 2000, 128, 32)
            time.sleep(3)
            measure(True)
            assert wait_for_end(client, client.batches.cancel(batch.id)).status == "cancelled"
    for length in PROMPT_TOKENS:
        idle, busy = (statistics.median(times[length, is_beside]) for is_beside in (False, True))
        print(f"{length} tokens: {idle:.0f} ms idle, {busy:.0f} ms beside a batch, {busy / idle - 1:+.0%}")
    return busy / idle < GOAL_SLOWDOWN


def memory(model: str) -> bool:
    peaks = []
    with tempfile.NamedTemporaryFile("w") as script:
        print(json.dumps([{"say": "Done."}]), file=script, flush=True)
        for num_lines in (5000, 50000):
            with serving(PAVIO, "serve", model, "--name", "m", "--script", script.name) as server:
                client, start = client_of(server), time.perf_counter()
                batch = wait_for_end(client, start_batch(client, num_lines, 32, 1))
                assert len(client.files.content(batch.output_file_id or "").text.splitlines()) == num_lines
                peaks.append(server.peak_resident_bytes() / 1e6)
                print(f"{num_lines} lines: {time.perf_counter() - start:.0f} s, at most {peaks[-1]:.0f} MB")
    return peaks[1] - peaks[0] < GOAL_MEMORY_GROWTH_MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["latency", "memory"])
    parser.add_argument("--model", default="smollm2-360m")
    args = parser.parse_args()
    sys.exit(0 if {"latency": latency, "memory": memory}[args.part](args.model) else 1)


if __name__ == "__main__":
    main()
