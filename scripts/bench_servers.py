"""Starts the servers that the CPU benchmarks compare, and measures them with `pavio bench`. Linux only."""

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
PAVIO = RELEASE / "pavio"


def run_json(*command: object) -> Any:
    return json.loads(subprocess.run([str(part) for part in command], check=True, capture_output=True).stdout)


@dataclass
class Server:
    base_url: str
    pid: int

    def bench(self, workload: str, **flags: object) -> dict[str, Any]:
        """One run of a workload."""
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = [PAVIO, "bench", "--base-url", self.base_url, "--runs=1", "--json", *options]
        result: dict[str, Any] = run_json(*command, "--workload", workload)["results"][0]
        return result

    def peak_resident_bytes(self) -> int:
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text(encoding="ascii"))
        assert peak
        return int(peak[1]) * 1024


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
                yield Server(f"http://127.0.0.1:{port}/v1", process.pid)
            finally:
                process.kill()


def is_healthy(port: int) -> bool:
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True
