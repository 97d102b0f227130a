"""Measures what one key's worst requests do to another key's replies, and to memory. Linux only.

usage: python3 scripts/soak_neighbours.py [--seconds N] [--threads N] [NEIGHBOUR ...]

Each neighbour gets a new server, beside a bystander that streams one short chat after another. The script
exits with 1 if, beside any of them:

- the bystander's median or longest gap between tokens is over 5 times what it is beside an ordinary busy key
  (the wait for a first token is a gap too);
- the server's memory grows by 500 MB;
- the bystander is refused or loses its stored response, or anybody gets a 5xx;
- the server is still at work 3 seconds after the neighbour has left.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench_servers import PAVIO, Server, serving

MAX_SLOWDOWN = 5
MAX_GROWTH_MB = 500
SECONDS_TO_STOP = 3
# The KV cache holds one whole context. Its pages count as growth when they are first used.
FLAGS = "smollm2-135m --name=m --quantize=q8_0 --kv-memory=180MiB"
USUAL_FILE_LIMIT = 1024
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
WORDS = ["order", "late", "refund", "candle", "box", "wax", "paid", "shop", "today", "sent", "small", "blue"]

Json = dict[str, Any]


@dataclass
class Client:
    address: str
    key: str
    # Replies by status, and at 0 the requests that were begun.
    counts: MutableSequence[int] = field(default_factory=lambda: [0] * 600)

    @contextlib.contextmanager
    def send(self, route: str, body: bytes | None) -> Iterator[http.client.HTTPConnection]:
        """Leaving the block hangs up."""
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            self.counts[0] += 1
            headers = {"authorization": f"Bearer {self.key}"}
            connection.request("POST" if body else "GET", route, body, headers)
            yield connection

    def ask(self, route: str, body: bytes | None = None) -> tuple[int, bytes]:
        with self.send(route, body) as connection:
            reply = connection.getresponse()
            text = reply.read()
        status = 500 if b'"server_error"' in text else reply.status
        self.counts[status] += 1
        return status, text

    def repeat(self, route: str, body: bytes) -> None:
        while True:
            self.ask(route, body)


def encode(body: Json) -> bytes:
    return json.dumps({"model": "m"} | body, separators=(",", ":")).encode()


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def chat(num_words: int, **fields: object) -> bytes:
    return encode({"messages": [{"role": "user", "content": words(num_words)}]} | fields)


def with_schema(schema: Json, **fields: object) -> bytes:
    return chat(
        5, response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}, **fields
    )


def ordinary(client: Client) -> None:
    while True:
        client.ask(CHAT, chat(200, max_tokens=48, ignore_eos=True, stream=True))


def namespace(client: Client) -> None:
    tools = [{"type": "function", "name": f"f{index}"} for index in range(12_000)]
    group = {"type": "namespace", "name": "n", "description": "x" * 400_000, "tools": tools}
    client.repeat(RESPONSES, encode({"input": "Hi", "tools": [group]}))


def objects(client: Client) -> None:
    client.repeat(CHAT, chat(5, max_tokens=1, ignored=[{"": 0}] * 1_000_000))


def multiples(client: Client) -> None:
    while True:
        # No two are alike, so that none is compiled from a cache.
        schema = {"type": "integer", "multipleOf": 999_983, "minimum": random.randint(1, 9999)}
        with client.send(CHAT, with_schema(schema)):
            time.sleep(0.5)


def items(client: Client) -> None:
    client.repeat(CHAT, with_schema({"type": "array", "items": {"const": 1}, "minItems": 100_000}, n=64))


def metadata(client: Client) -> None:
    client.repeat(
        RESPONSES, encode({"input": "Hi", "max_output_tokens": 1, "metadata": {"a": "x" * 7_000_000}})
    )


def echo(client: Client) -> None:
    body = {"prompt": words(1000), "echo": True, "logprobs": 5, "n": 128, "max_tokens": 1}
    client.repeat(COMPLETIONS, encode(body))


def sockets(client: Client) -> None:
    """Opens another whenever one is closed."""
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {client.key}\r\n".encode()
    part = random.choice([b"", head, head + b'content-length: 99\r\n\r\n{"model": '])
    host, port = client.address.split(":")
    while True:
        with contextlib.suppress(ConnectionError), socket.create_connection((host, int(port))) as connection:
            client.counts[0] += 1
            connection.sendall(part)
            connection.recv(4096)


def strangers(client: Client) -> None:
    Client(client.address, "wrong", client.counts).repeat(CHAT, chat(5))


def choices(client: Client) -> None:
    while True:
        if client.ask(CHAT, chat(200, n=128, ignore_eos=True))[0] == 429:
            time.sleep(1)


Neighbour = Callable[[Client], None]
# Each with the number of its clients.
NEIGHBOURS: dict[Neighbour, int] = {
    ordinary: 8,
    namespace: 4,
    objects: 4,
    multiples: 4,
    items: 1,
    metadata: 10,
    echo: 1,
    sockets: USUAL_FILE_LIMIT + 6,
    strangers: 4,
    choices: 300,
}


def run_clients(neighbour: Neighbour, client: Client) -> None:
    """In a process of its own, which yields to the server: a real neighbour has its own machine."""
    os.nice(10)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for _ in range(NEIGHBOURS[neighbour]):
        threading.Thread(target=neighbour, args=[client]).start()


class Bystander(threading.Thread):
    def __init__(self, client: Client) -> None:
        super().__init__(daemon=True)
        self.client, self.times, self.faults = client, [time.monotonic()], set[str]()
        self.should_stop = threading.Event()

    def run(self) -> None:
        try:
            while not self.should_stop.is_set():
                self.stream_one()
        except (OSError, http.client.HTTPException) as error:
            self.faults.add(f"the bystander met {error!r}")

    def stream_one(self) -> None:
        with self.client.send(CHAT, chat(5, max_tokens=32, ignore_eos=True, stream=True)) as connection:
            reply = connection.getresponse()
            if reply.status != 200:
                self.faults.add(f"the bystander got {reply.status}")
            for line in reply:
                if re.search(rb'"content":"[^"]', line):
                    self.times.append(time.monotonic())
                if self.should_stop.is_set():
                    return

    def stop(self) -> list[float]:
        """Gives the gaps in milliseconds, with the one that it is still in."""
        times = [*self.times, time.monotonic()]
        self.should_stop.set()
        return [(after - before) * 1e3 for before, after in itertools.pairwise(times)]


@dataclass
class Result:
    median_gap: float
    longest_gap: float
    growth_mb: float
    counts: dict[int, int]
    faults: set[str]


def resident_mb(server: Server) -> float:
    return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def comes_to_rest(server: Server) -> bool:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    deadline = time.monotonic() + SECONDS_TO_STOP
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(0.5)
        if cpu_seconds() - before < 0.05:
            return True
    return False


def measure(neighbour: Neighbour, server: Server, keys: list[str], seconds: float) -> Result:
    address, counts = server.url.removeprefix("http://"), multiprocessing.RawArray("i", 600)
    own = Client(address, keys[0])
    stored = json.loads(own.ask(RESPONSES, encode({"input": "Hi", "max_output_tokens": 8}))[1])["id"]
    before = resident_mb(server)
    # This resets the peak that the system has seen.
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")

    process = multiprocessing.Process(target=run_clients, args=[neighbour, Client(address, keys[1], counts)])
    process.start()
    try:
        (bystander := Bystander(own)).start()
        end = time.monotonic() + seconds
        # A server that is far past the goal is not left to take the machine down.
        while time.monotonic() < end and resident_mb(server) - before < 4 * MAX_GROWTH_MB:
            time.sleep(0.05)
        gaps, faults = bystander.stop(), set(bystander.faults)
    finally:
        process.kill()
        process.join()

    if not comes_to_rest(server):
        faults.add("the work outlasts its client")
    elif own.ask(f"{RESPONSES}/{stored}")[0] != 200:
        faults.add("the bystander's stored response is gone")
    if any(counts[500:]):
        faults.add("a 5xx")
    if not counts[0]:
        faults.add("the neighbour sent nothing")
    growth = server.peak_resident_bytes() / 1e6 - before
    if growth >= MAX_GROWTH_MB:
        faults.add("memory")
    seen = {status: count for status, count in enumerate(counts[:]) if count}
    return Result(statistics.median(gaps), max(gaps), growth, seen, faults)


def measure_on_new_server(neighbour: Neighbour, seconds: float, num_threads: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        place = f"--data-dir={folder}"
        create = [os.fspath(PAVIO), "keys", "create", place]
        made = [subprocess.run([*create, name], check=True, capture_output=True, text=True) for name in "ab"]
        confined = ["sh", "-c", f'ulimit -n {USUAL_FILE_LIMIT} && exec "$@"', "sh"]
        with serving(*confined, PAVIO, "serve", *FLAGS.split(), f"--threads={num_threads}", place) as server:
            return measure(neighbour, server, [it.stdout.strip() for it in made], seconds)


def main() -> None:
    by_name = {neighbour.__name__: neighbour for neighbour in NEIGHBOURS if neighbour is not ordinary}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NEIGHBOUR", help=f"{', '.join(by_name)}; all by default")
    parser.add_argument("--seconds", type=float, default=15, help="beside each neighbour")
    spare_cores = max(1, len(os.sched_getaffinity(0)) - 1)
    parser.add_argument(
        "--threads", type=int, default=spare_cores, help="the default leaves the clients a core"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - by_name.keys():
        parser.error(f"there is no neighbour named {min(unknown)}")

    print(f"{'neighbour':<11}{'median gap':>18}{'longest gap':>18}{'growth':>9}  requests: replies by status")
    results: list[Result] = []
    for neighbour in [ordinary, *(by_name[name] for name in args.names or by_name)]:
        results.append(result := measure_on_new_server(neighbour, args.seconds, args.threads))
        gaps = {
            "median": (result.median_gap, result.median_gap / results[0].median_gap),
            "longest": (result.longest_gap, result.longest_gap / results[0].longest_gap),
        }
        result.faults |= {f"the {name} gap" for name, (_, ratio) in gaps.items() if ratio > MAX_SLOWDOWN}
        columns = "".join(f"{gap:>8.0f} ms {ratio:>5.1f}x" for gap, ratio in gaps.values())
        replies = f"{result.counts.pop(0, 0)}: {result.counts}"
        verdict = f"  FAILED: {'; '.join(sorted(result.faults))}" if result.faults else ""
        print(f"{neighbour.__name__:<11}{columns}{result.growth_mb:>6.0f} MB  {replies}{verdict}", flush=True)
    sys.exit(any(result.faults for result in results))


if __name__ == "__main__":
    main()
