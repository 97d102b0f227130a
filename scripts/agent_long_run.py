"""Measures what each cost option saves on a run that is longer than a small model makes.

    python scripts/agent_long_run.py

A stand-in server reads six files of 6,000 characters, one a turn, then answers. Its summaries and its
answer have 400 characters. It reports no usage, so the agent counts three bytes as a token. Whether a real
model would still answer right is not measured here.
"""

import json
import subprocess
import tempfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from bench_servers import PAVIO

FILES = 6
PRICES = ["--price", "large=0.10,0.40", "--price", "small=0.02,0.08"]
OPTIONS = [
    "--model large",
    "--model large --keep-last 1",
    "--model large --summarise-over 600",
    "--model large --summarise-over 600 --summary-model small",
    "--model small --writer-model large",
]
reads: Counter[str] = Counter()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        run = self.headers["x-pavio-run"]
        message: object = {"content": "word " * 80}
        if "tools" in request and reads[run] < FILES:
            call = {"name": "read_file", "arguments": {"path": f"{reads[run]}.txt"}}
            message = {"tool_calls": [{"function": call}]}
            reads[run] += 1
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for number in range(FILES):
            Path(folder, f"{number}.txt").write_text("word " * 1200)
        command = [
            str(PAVIO),
            "agent",
            "run",
            "Compare the files.",
            "--root",
            folder,
            "--no-journal",
            "--json",
        ]
        command += ["--base-url", f"http://127.0.0.1:{server.server_port}/v1", *PRICES]
        for options in OPTIONS:
            record = json.loads(subprocess.check_output(command + options.split(), stderr=subprocess.DEVNULL))
            print(f"{record['input_tokens']:>6} in, cost {record['cost']:<11} {options}")


if __name__ == "__main__":
    main()
