"""Starts the servers that the benchmarks compare, and measures them. Linux only.

PAVIO_BIN names another binary than the release build.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "release")
PAVIO = Path(os.environ.get("PAVIO_BIN", RELEASE / "pavio"))
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_json(*command: object) -> Any:
    return json.loads(subprocess.run([str(part) for part in command], check=True, capture_output=True).stdout)


def peak_resident_bytes(pid: int) -> int:
    """0 once the process has ended. Unlike a child's `rusage`, this leaves out its parent's memory."""
    peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text(encoding="ascii"))
    return int(peak[1]) * 1024 if peak else 0


def run_measured(command: list[str]) -> tuple[float, float]:
    """Runs a command that must succeed, and gives its seconds and its peak resident megabytes."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, peak_resident_bytes(process.pid))
            time.sleep(0.005)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e6


@dataclass
class Server:
    url: str
    pid: int

    def get(self, path: str) -> Any:
        with LOOPBACK.open(self.url + path) as reply:
            return json.load(reply)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"content-type": "application/json"}
        with LOOPBACK.open(
            urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        ) as reply:
            return json.load(reply)

    def bench(self, workload: str, **flags: object) -> dict[str, Any]:
        """One run of a workload."""
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [PAVIO, "bench", "--base-url", f"{self.url}/v1", "--runs=1", "--json", *options]
        result: dict[str, Any] = run_json(*command, "--workload", workload)["results"][0]
        return result

    def peak_resident_bytes(self) -> int:
        return peak_resident_bytes(self.pid)


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    """Runs a server that takes --port and answers /health."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [str(part) for part in (*command, "--port", port)]
    with tempfile.TemporaryDirectory() as data, (log := Path(data, "log")).open("w") as output:
        environment = os.environ | {"PAVIO_DATA_DIR": str(Path(data, "ledger"))}
        with subprocess.Popen(arguments, stdout=output, stderr=output, env=environment) as process:
            try:
                while not is_healthy(port):
                    if process.poll() is not None:
                        raise SystemExit(f"{arguments[0]} did not start:\n{log.read_text()}")
                    time.sleep(0.2)
                yield Server(f"http://127.0.0.1:{port}", process.pid)
            finally:
                process.kill()


def is_healthy(port: int) -> bool:
    try:
        LOOPBACK.open(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True
