"""Measures the peak resident memory of `pavio agent batch` as the batch grows. Linux only.

    python scripts/agent_batch_memory.py [ITEMS...]

Each item is a 4 KB question that takes one tool call and two turns, journalled, against a stand-in server
that answers at once. Flat memory shows as the same peak at every size.
"""

import json
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from bench_servers import PAVIO, run_measured

CALL = {"id": "a", "function": {"name": "calculate", "arguments": '{"expression": "6 * 7"}'}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"tool_calls": [CALL]} if len(request["messages"]) == 1 else {"content": "42"}
        reply = {"choices": [{"message": message}], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def measure(base_url: str, count: int) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        items = Path(folder, "items.jsonl")
        items.write_text("".join(json.dumps(f"{n} " + "word " * 800) + "\n" for n in range(count)))
        command = [str(PAVIO), "agent", "batch", str(items), "--base-url", base_url, "--data-dir", folder]
        command += ["--model", "m", "--price", "0.10,0.40"]
        return run_measured(command)


def main() -> None:
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for count in [int(text) for text in sys.argv[1:]] or [50, 500, 5000]:
            seconds, megabytes = measure(f"http://127.0.0.1:{server.server_port}/v1", count)
            print(f"{count:>6} items: peak {megabytes:.1f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    main()
