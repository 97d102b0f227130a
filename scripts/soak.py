"""Keeps a server under mixed requests, clients that leave and bad input, then checks its books. Linux only.

usage: python3 scripts/soak.py [--minutes N] [--ledger URL]

It exits with 1 after any 5xx, if memory grows, if a KV block is not returned, or if the trail does not hold
exactly one record for each request that was sent, or a count for those with a bad key.
"""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from bench_servers import LOOPBACK, PAVIO, Server, serving

NUM_CLIENTS = 12
# A queue and a cache this small are often full, so requests are shed and sequences are paused.
FLAGS = "--name=m --quantize=q8_0 --max-queue=3 --max-context=512 --kv-memory=24MiB --price=1,2"
FLAGS += " --log-content=redacted --store-responses --embedding-model=sentence-transformers/all-MiniLM-L6-v2"
MAX_GROWTH = 1.03
WORDS = ["pedido", "order", "ação", "1042", "refund", "529.982.247-25", "🕯", "<|im_end|>", "late", "\n"]
CHAT = "/v1/chat/completions"


def good_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.choice([2, 2, 10, 60])))
    length = rng.choice([1, 8, 24, 100])
    schema = {"type": "object", "properties": {f"p{rng.randrange(20)}": {"enum": WORDS}}}
    messages = [{"role": "system", "content": "Answer about orders. " * 8}, {"role": "user", "content": text}]
    chat = {"messages": messages, "max_tokens": length}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    choices: list[tuple[str, dict[str, Any]]] = [
        (CHAT, chat | {"n": rng.choice([1, 3])}),
        (CHAT, chat | {"tools": tools, "tool_choice": "required"}),
        (
            CHAT,
            chat
            | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}},
        ),
        ("/v1/completions", {"prompt": text, "max_tokens": length, "logprobs": 3, "ignore_eos": True}),
        ("/v1/responses", {"input": text, "max_output_tokens": length}),
        ("/v1/embeddings", {"model": "all-MiniLM-L6-v2", "input": text}),
        ("/tokenize", {"prompt": text}),
    ]
    route, body = rng.choice(choices)
    return route, {"model": "m", "stream": rng.random() < 0.5, "user": f"u{rng.randrange(9)}"} | body


def spoil(rng: random.Random, body: dict[str, Any]) -> bytes:
    values: list[object] = [None, -1, 2**70, "", "x" * 9000, [], [[None]], {"a": {}}, True, "\0"]
    whole = json.dumps(body).encode()
    spoilt = json.dumps(
        body | {rng.choice([*body, "temperature", "stop", "seed"]): rng.choice(values)}
    ).encode()
    return rng.choice(
        [spoilt, spoilt, spoilt, whole[: rng.randrange(len(whole))], rng.randbytes(99), b"[" * 9999]
    )


def send_one(rng: random.Random, server: Server, key: str, admin: str) -> tuple[str, int | None]:
    """Gives the kind of request, and its status unless the client left before there was one."""
    kinds = {"good": 60, "bad input": 15, "bad key": 3, "left early": 8, "left midway": 8, "half sent": 4}
    [kind] = rng.choices([*kinds, "erasure"], [*kinds.values(), 1])
    route, body = good_request(rng)
    if kind == "erasure":
        route, body, key = "/admin/audit/erase", {"subject": body["user"]}, admin
    data = spoil(rng, body) if kind == "bad input" else json.dumps(body).encode()
    headers = {
        "authorization": f"Bearer {'x' if kind == 'bad key' else key}",
        "content-length": str(len(data)),
    }
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=600)) as connection:
        connection.request("POST", route, data[: len(data) // 2] if kind == "half sent" else data, headers)
        if kind in ("left early", "half sent"):
            time.sleep(rng.choice([0.02, 0.2, 1]))
            return kind, None
        reply = connection.getresponse()
        text = reply.read(rng.randrange(600)) if kind == "left midway" else reply.read()
        return kind, 500 if b'"server_error"' in text else reply.status


def keep_sending(
    seed: int, server: Server, key: str, admin: str, end: float
) -> Counter[tuple[str, int | None]]:
    rng, seen = random.Random(seed), Counter[tuple[str, int | None]]()
    while time.monotonic() < end:
        kind, status = send_one(rng, server, key, admin)
        seen[kind, status] += 1
        time.sleep(1 if status == 429 else 0)
    return seen


def watch(server: Server, end: float) -> tuple[list[float], list[float]]:
    """Scrapes as often as a router does. Gives each scrape's milliseconds and resident megabytes."""
    times, sizes = [], []
    while (start := time.monotonic()) < end:
        with LOOPBACK.open(f"{server.url}/metrics") as page:
            page.read()
        times.append((time.monotonic() - start) * 1e3)
        sizes.append(
            int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) * 1024 / 1e6
        )
        time.sleep(0.05)
    return times, sizes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--ledger", metavar="URL", help="an empty PostgreSQL database")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        place = ["--data-dir", folder, *(["--ledger", args.ledger] if args.ledger else [])]

        def pavio(*words: str) -> str:
            command = [os.fspath(PAVIO), *words, *place]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

        admin = pavio("keys", "create", "admin", "--admin")
        keys = [pavio("keys", "create", f"k{index}", "--budget", "1000") for index in range(3)]
        with serving(PAVIO, "serve", "smollm2-135m", *FLAGS.split(), *place) as server:
            end = time.monotonic() + 60 * args.minutes
            clients = [
                pool.submit(keep_sending, seed, server, keys[seed % 3], admin, end)
                for seed in range(NUM_CLIENTS)
            ]
            times, sizes = watch(server, end)
            seen = sum((client.result() for client in clients), Counter[tuple[str, int | None]]())
            # Refusals that were only counted reach the trail every 10 seconds.
            time.sleep(12)
            health = server.get("/health")
        records = [
            json.loads(line) for line in pavio("audit", "list", "--json", "--last", "100000000").splitlines()
        ]
        verdict = pavio("audit", "verify")

    for (kind, status), count in sorted(seen.items(), key=str):
        print(f"{kind:<12} {status or '-':<4} {count:>6}")
    outcomes = Counter(record["outcome"] for record in records if record["kind"] == "request")
    outcomes["counted"] = sum(record["count"] for record in records if record["kind"] == "refusals_counted")
    print(dict(Counter(record["error"] for record in records if "error" in record)))
    fifth = len(sizes) // 5
    memory = [statistics.median(sizes[start : start + fifth]) for start in range(0, 5 * fifth, fifth)]
    p50, p99 = (statistics.quantiles(times, n=100)[index] for index in (49, 98))
    print(f"{len(times)} scrapes, p50 {p50:.1f} ms, p99 {p99:.1f} ms; {health}\n{dict(outcomes)}; {verdict}")
    checks = {
        "no 5xx": not outcomes["failed"] and all((status or 0) < 500 for _, status in seen),
        f"flat memory, in MB by fifths: {[round(size) for size in memory]}": memory[-1]
        <= MAX_GROWTH * memory[2],
        "every block returned": health["num_used_blocks"]
        == health["num_running"]
        == health["num_waiting"]
        == 0,
        f"{outcomes.total()} records of {seen.total()} requests": outcomes.total() == seen.total(),
    }
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
