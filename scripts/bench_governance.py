"""Measures what keys, budgets and the audit trail cost, on an idle Linux machine.

usage: python3 scripts/bench_governance.py {throughput,scale} [--model NAME]

Governance has no switch, and 2% is less than two runs differ by. So `throughput` magnifies it: beside each
real request it sends several that pay for all of governance and generate nothing, or as many to /health, and
divides the difference. `scale` compares ledgers of ten thousand and a million records. Each exits with 1 if
its goal is missed.
"""

import argparse
import hashlib
import hmac
import http.client
import json
import os
import sqlite3
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from bench_servers import PAVIO, run_measured, serving

STREAMS, OUTPUT_TOKENS, MAGNIFICATION = 8, 32, 10
GOAL_SHARE, GOAL_MEMORY_GROWTH_MB, GOAL_SLOWDOWN = 0.02, 20, 1.1


class Client:
    """A key with all that costs time: a budget, a rate limit and redacted logging."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.host, self.local = folder, "", threading.local()
        limits = ["--budget", "1000000", "--rate-limit", "1000000", "--log-content", "redacted"]
        made = subprocess.run(
            self.command("keys", "create", "bench", *limits), check=True, capture_output=True
        )
        self.headers = {"authorization": f"Bearer {made.stdout.decode().strip()}"}

    def command(self, *args: str) -> list[str]:
        return [str(PAVIO), *args, "--data-dir", str(self.folder)]

    @contextmanager
    def serving(self, model: str) -> Iterator[None]:
        flags = ["--name", "m", "--price", "0.10,0.40", "--kv-memory", "256MiB"]
        with serving(*self.command("serve", model, *flags)) as server:
            self.host, self.local = server.url.removeprefix("http://"), threading.local()
            yield

    def send(self, path: str, body: dict[str, Any] | None, status: int = 200) -> None:
        if not hasattr(self.local, "connection"):
            self.local.connection = http.client.HTTPConnection(self.host)
        data = body and json.dumps(body).encode()
        self.local.connection.request("POST" if body else "GET", path, data, self.headers)
        response = self.local.connection.getresponse()
        reply = response.read()
        assert response.status == status, reply

    def generate(self, status: int = 200, **fields: Any) -> None:
        prompt = f"Order {os.urandom(4).hex()} of ana@example.com has not arrived. Write her a short apology."
        body = {
            "model": "m",
            "prompt": prompt,
            "max_tokens": OUTPUT_TOKENS,
            "ignore_eos": True,
            "user": "ana",
        }
        self.send("/v1/completions", body | fields, status)

    def govern(self) -> None:
        """The engine refuses this token once the budget is reserved: both commits, and no work."""
        self.generate(400, logit_bias={"99999999": 1})

    def ping(self) -> None:
        self.send("/health", None)


def throughput(client: Client, rounds: int) -> bool:
    def stream(is_governed: bool) -> None:
        # Between its turns, so that both the waiting and the processor time count.
        for _ in range(2):
            for _ in range(MAGNIFICATION):
                client.govern() if is_governed else client.ping()
            client.generate()

    with ThreadPoolExecutor(STREAMS) as pool:

        def seconds(is_governed: bool) -> float:
            start = time.perf_counter()
            list(pool.map(stream, [is_governed] * STREAMS))
            return time.perf_counter() - start

        seconds(True)
        pairs = [(seconds(False), seconds(True)) for _ in range(rounds)]
    shares = [(governed / plain - 1) / MAGNIFICATION for plain, governed in pairs]
    rate = 2 * STREAMS * OUTPUT_TOKENS / statistics.median(plain for plain, _ in pairs)
    share = statistics.median(shares)
    print(f"{STREAMS} streams of {OUTPUT_TOKENS}-token replies, at {rate:.0f} tokens/s")
    print(f"governance costs {share:.2%} of that ({min(shares):.2%} to {max(shares):.2%} in {rounds} rounds)")
    return share < GOAL_SHARE


def framed(*fields: str | bytes | None) -> bytes:
    datas = (field.encode() if isinstance(field, str) else field for field in fields)
    return b"".join(struct.pack(">q", -1 if data is None else len(data)) + (data or b"") for data in datas)


def fill(folder: Path, count: int) -> None:
    """Chains copies of the newest record up to `count`, by the recipe in docs/audit-trail.md."""
    with closing(sqlite3.connect(folder / "ledger/ledger.db")) as database, database:
        columns = "seq, hash, time, key_name, details, subjects, content"
        select = f"SELECT {columns} FROM records JOIN personal USING (seq) ORDER BY seq DESC"
        last, link, moment, key, details, subjects, content = database.execute(select).fetchone()
        personal = framed(subjects, content)
        for seq in range(last + 1, count + 1):
            salt = os.urandom(32)
            fields = (
                "request",
                f"cmpl-{seq:032x}",
                key,
                None,
                details,
                hmac.digest(salt, personal, "sha256"),
            )
            link = hashlib.sha256(link + struct.pack(">qq", seq, moment) + framed(*fields)).digest()
            database.execute("INSERT INTO records VALUES (?,?,?,?,?,?,?,?,?)", (seq, moment, *fields, link))
            database.execute("INSERT INTO personal VALUES (?,?,?,?)", (seq, salt, subjects, content))
        database.execute("UPDATE head SET seq = ?, hash = ?", (count, link))


def scale(small: Client, large: Client, model: str, count: int) -> bool:
    sizes = {small: 10_000, large: count}
    with small.serving(model), large.serving(model):
        for client, size in sizes.items():
            client.generate()
            fill(client.folder, size)
        times: dict[Client, list[float]] = {small: [], large: []}
        for client in [small, large] * 500:
            start = time.perf_counter()
            client.govern()
            times[client].append(time.perf_counter() - start)

    print("| Records | Ledger | Governing a request | `verify` | `export` |\n|---|---|---|---|---|")
    peaks = {}
    for client, size in sizes.items():
        runs = [run_measured(client.command("audit", command)) for command in ("verify", "export")]
        peaks[client] = max(peak for _, peak in runs)
        megabytes = (client.folder / "ledger/ledger.db").stat().st_size / 1e6
        cells = [f"{size:,}", f"{megabytes:.0f} MB", f"{statistics.median(times[client]) * 1000:.2f} ms"]
        print("|", " | ".join(cells + [f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak in runs]), "|")
    slowdown = statistics.median(times[large]) / statistics.median(times[small])
    return peaks[large] - peaks[small] < GOAL_MEMORY_GROWTH_MB and slowdown < GOAL_SLOWDOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["throughput", "scale"])
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--records", type=int, default=1_000_000)
    args = parser.parse_args()
    # Beside the binary, as /tmp may be memory, where a sync is free.
    with tempfile.TemporaryDirectory(dir=PAVIO.parent) as folder:
        first, second = (Client(Path(folder, name)) for name in ("first", "second"))
        if args.benchmark == "scale":
            is_met = scale(first, second, args.model, args.records)
        else:
            with first.serving(args.model):
                is_met = throughput(first, args.rounds)
    sys.exit(0 if is_met else "the goal is missed")


if __name__ == "__main__":
    main()
