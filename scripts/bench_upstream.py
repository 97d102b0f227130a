"""Measures what Pavio adds to a stream that it passes from an upstream.

usage: python3 scripts/bench_upstream.py   (needs a release build, or PAVIO_BIN)

An upstream on loopback sends 50 chunks, 2 ms apart, each with the time at which it left. One client reads
such streams directly and through Pavio in turns. Pavio has a key with a budget, and its trail on disk.
It exits with 1 if the median of the first chunk, of a later one or of the end is 5 ms later.
"""

import http.client
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BINARY = os.environ.get("PAVIO_BIN", str(Path(__file__).parent.parent / "target/release/pavio"))
NUM_STREAMS, NUM_CHUNKS, GAP_S, GOAL_MS = 200, 50, 0.002, 5.0
BODY = json.dumps({"model": "gpt", "stream": True, "messages": [{"role": "user", "content": "word " * 800}]})

Delays = dict[str, list[float]]


class Upstream(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        pass

    def send(self, data: str) -> None:
        frame = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        )
        for index in range(NUM_CHUNKS):
            reason = "stop" if index == NUM_CHUNKS - 1 else None
            choice = {"index": 0, "delta": {"content": "word "}, "finish_reason": reason}
            self.send(json.dumps({"choices": [choice], "sent": time.perf_counter()}))
            time.sleep(0 if reason else GAP_S)
        self.send(
            json.dumps({"choices": [], "usage": {"prompt_tokens": 800, "completion_tokens": NUM_CHUNKS}})
        )
        self.send("[DONE]")
        self.wfile.write(b"0\r\n\r\n")


def read_stream(connection: http.client.HTTPConnection, key: str, delays: Delays) -> None:
    started = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", BODY, {"authorization": f"Bearer {key}"})
    lines = ((time.perf_counter(), line) for line in connection.getresponse() if b'"sent"' in line)
    chunks = [(arrived, json.loads(line.removeprefix(b"data: "))["sent"]) for arrived, line in lines]
    assert len(chunks) == NUM_CHUNKS
    delays["first chunk, from the request"].append(chunks[0][0] - started)
    delays["a later chunk"] += [arrived - sent for arrived, sent in chunks[1:-1]]
    delays["last chunk, after the record"].append(chunks[-1][0] - chunks[-1][1])


def measure(ports: list[int], key: str) -> list[Delays]:
    names = ["first chunk, from the request", "a later chunk", "last chunk, after the record"]
    sides: list[Delays] = [{name: [] for name in names} for _ in ports]
    connections = [http.client.HTTPConnection("127.0.0.1", port) for port in ports]
    for connection in connections:
        connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(NUM_STREAMS):
        for connection, delays in zip(connections, sides, strict=True):
            read_stream(connection, key, delays)
    return sides


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as upstream:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()

        def command(*words: str) -> list[str]:
            return [BINARY, *words, "--data-dir", folder]

        key = subprocess.check_output(command("keys", "create", "bench", "--budget=1000"), text=True).strip()
        subprocess.check_output(command("routes", "set", "gpt", "--to=hosted/big", "--force"))
        flags = ("--port=0", f"--upstream=hosted=http://127.0.0.1:{upstream.server_port}/v1", "--price=1,4")
        log = Path(folder, "log")
        with log.open("w") as output, subprocess.Popen(command("serve", *flags), stderr=output) as server:
            try:
                while not (ready := re.search(r"base URL .*:(\d+)/v1", log.read_text())):
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.05)
                direct, passed = measure([upstream.server_port, int(ready[1])], key)
            finally:
                server.terminate()

    print("| ms added | median | p99 |\n|---|---|---|")
    medians = []
    for name in direct:
        before, after = (statistics.quantiles(side[name], n=100) for side in (direct, passed))
        medians.append(1000 * (after[49] - before[49]))
        print(f"| {name} | {medians[-1]:.2f} | {1000 * (after[98] - before[98]):.2f} |")
    sys.exit(max(medians) >= GOAL_MS)


if __name__ == "__main__":
    main()
