"""Runs the agent task suite, and prints how many tasks were answered right and what they cost.

    pavio serve smollm2-1.7b --quantize q8_0
    python scripts/agent_tasks.py test
    python scripts/agent_tasks.py cost --keep-last 1

Flags that this script does not know go to `pavio agent batch`. A task counts if its run ends as answered,
called a tool, and its answer matches every pattern of the task.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import tempfile
import threading
import tomllib
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from bench_servers import LOOPBACK, PAVIO, ROOT

Record = dict[str, Any]


class Task(NamedTuple):
    set: str
    kind: str
    language: str
    question: str
    patterns: list[str]

    def is_solved_by(self, record: Record) -> bool:
        if record["outcome"] != "answered" or not record["tools"]:
            return False
        # The guards keep 5 from matching in 5103, 0.5 or 5.25.
        whole = [rf"(?<!\w)(?<!\d[.,])(?:{pattern})(?:[.,]0+)?(?!\w)(?![.,]\d)" for pattern in self.patterns]
        return all(re.search(pattern, record["answer"], re.IGNORECASE) for pattern in whole)


@contextlib.contextmanager
def router(routes: dict[str, str]) -> Iterator[str]:
    """One base URL for models on several servers, as `pavio serve` holds one model."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            url = routes[json.loads(body)["model"]] + "/chat/completions"
            try:
                reply = LOOPBACK.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}))
            except urllib.error.HTTPError as refusal:
                reply = refusal
            self.send_response_only(reply.status)
            self.end_headers()
            self.wfile.write(reply.read())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def run(tasks: list[Task], files: dict[str, str], flags: list[str]) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        root, items = Path(folder, "files"), Path(folder, "tasks.jsonl")
        root.mkdir()
        for name, text in files.items():
            (root / name).write_text(text, encoding="utf-8")
        items.write_text("".join(json.dumps(task.question) + "\n" for task in tasks))
        # A short reply limit only bounds the time that a rambling model can take.
        defaults = {"PAVIO_DATA_DIR": str(Path(folder, "data")), "PAVIO_MAX_REPLY_TOKENS": "200"}
        command = [str(PAVIO), "agent", "batch", str(items), "--root", str(root), *flags]
        output = subprocess.run(command, env=defaults | dict(os.environ), stdout=subprocess.PIPE).stdout
        return [json.loads(line) for line in output.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=["dev", "dev2", "test", "cost"])
    parser.add_argument("--kind", choices=["one tool", "chained"])
    parser.add_argument("--language", choices=["en", "pt"])
    parser.add_argument("--route", action="append", default=[], metavar="MODEL=BASE_URL")
    args, flags = parser.parse_known_args()

    suite = tomllib.loads((ROOT / "scripts/agent_tasks.toml").read_text(encoding="utf-8"))
    tasks = [task for task in map(Task._make, suite["tasks"]) if task.set == args.set]
    tasks = [
        task for task in tasks if args.kind in (None, task.kind) and args.language in (None, task.language)
    ]
    with contextlib.ExitStack() as stack:
        if args.route:
            flags += ["--base-url", stack.enter_context(router(dict(r.split("=", 1) for r in args.route)))]
        records = run(tasks, suite["files"][args.set], flags)

    scores: dict[str, list[bool]] = defaultdict(list)
    for task, record in zip(tasks, records, strict=True):
        is_solved = task.is_solved_by(record)
        scores[f"{task.kind}, {task.language}"].append(is_solved)
        result = f"{record['tools']} {record['answer'] or record['error']!r}"
        print(f"{'right' if is_solved else 'WRONG'}  {task.question}\n       {result}")
    print()
    for group, solved in scores.items():
        print(f"{group}: {sum(solved)} of {len(solved)}")
    for field in ("turns", "input_tokens", "output_tokens", "cost"):
        print(f"{field}: {sum(Decimal(record[field]) for record in records)}")


if __name__ == "__main__":
    main()
