"""Runs the agent task suite, and prints how many tasks were answered right and what they cost.

    pavio serve
    python scripts/agent_tasks.py test
    python scripts/agent_tasks.py cost --keep-last 1

Flags that this script does not know go to `pavio agent batch`. A task counts if its run ends as answered,
called a tool, and its answer matches every pattern of the task. Answers in the other language than the
question's are counted apart. With --results, each task is saved as it ends, and the same command again runs
only those that the file lacks.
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
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from bench_servers import LOOPBACK, PAVIO, ROOT

Record = dict[str, Any]

TOTALLED_FIELDS = ("turns", "input_tokens", "output_tokens", "cost")
SAVED_FIELDS = ("question", "model", "outcome", "answer", "error", "tools", *TOTALLED_FIELDS)

# Common words that only one of the two languages has.
COMMON_WORDS = {
    "en": "the is are of and in to has have there that it for with at on you was by file files lines",
    "pt": "o os é são de da dos das e em tem têm há que para com na um uma por foi arquivo arquivos linhas",
}


def language_of(text: str) -> str | None:
    """The language with more of its common words in the text. A bare name or number has none."""
    words = re.findall(r"\w+", text.lower())
    counts = {name: sum(word in common.split() for word in words) for name, common in COMMON_WORDS.items()}
    return None if len(set(counts.values())) == 1 else max(counts, key=counts.__getitem__)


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


def run(tasks: list[Task], files: dict[str, str], flags: list[str]) -> Iterator[Record]:
    with tempfile.TemporaryDirectory() as folder:
        root, items = Path(folder, "files"), Path(folder, "tasks.jsonl")
        root.mkdir()
        for name, text in files.items():
            (root / name).write_text(text, encoding="utf-8")
        items.write_text("".join(json.dumps(task.question) + "\n" for task in tasks))
        # A short reply limit only bounds the time that a rambling model can take.
        defaults = {"PAVIO_DATA_DIR": str(Path(folder, "data")), "PAVIO_MAX_REPLY_TOKENS": "200"}
        command = [str(PAVIO), "agent", "batch", str(items), "--root", str(root), *flags]
        with subprocess.Popen(command, env=defaults | dict(os.environ), stdout=subprocess.PIPE) as batch:
            for line in batch.stdout or []:
                record = json.loads(line)
                yield {field: record[field] for field in SAVED_FIELDS}


def report(results: list[tuple[Task, Record]]) -> None:
    scores: dict[str, Counter[str]] = defaultdict(Counter)
    for task, record in results:
        is_solved = task.is_solved_by(record)
        is_foreign = language_of(record["answer"] or "") not in (None, task.language)
        scores[f"{task.kind}, {task.language}"].update(
            tasks=1, right=int(is_solved), in_language=int(is_solved and not is_foreign)
        )
        verdict = "WRONG" if not is_solved else "OTHER LANGUAGE" if is_foreign else "right"
        print(f"{verdict}  {task.question}\n       {record['tools']} {record['answer'] or record['error']!r}")
    print()
    for group, score in scores.items():
        print(f"{group}: {score['right']} of {score['tasks']} right, {score['in_language']} in that language")
    for field in TOTALLED_FIELDS:
        print(f"{field}: {sum(Decimal(record[field]) for _, record in results)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=["dev", "dev2", "test", "cost"])
    parser.add_argument("--kind", choices=["one tool", "chained"])
    parser.add_argument("--language", choices=["en", "pt"])
    parser.add_argument("--route", action="append", default=[], metavar="MODEL=BASE_URL")
    parser.add_argument("--results", type=Path, metavar="FILE")
    args, flags = parser.parse_known_args()

    suite = tomllib.loads((ROOT / "scripts/agent_tasks.toml").read_text(encoding="utf-8"))
    every_task = [Task._make(task) for task in suite["tasks"]]
    held_out = {task.question for task in every_task if task.set == "test"}
    if leaked := held_out & {task.question for task in every_task if task.set != "test"}:
        raise SystemExit(f"held-out tasks stand in another set too: {leaked}")
    tasks = [task for task in every_task if task.set == args.set]
    tasks = [
        task for task in tasks if args.kind in (None, task.kind) and args.language in (None, task.language)
    ]
    saved = args.results.read_bytes().splitlines() if args.results and args.results.exists() else []
    records = {record["question"]: record for record in map(json.loads, saved)}
    missing = [task for task in tasks if task.question not in records]
    with contextlib.ExitStack() as stack:
        if args.route:
            flags += ["--base-url", stack.enter_context(router(dict(r.split("=", 1) for r in args.route)))]
        results = stack.enter_context(open(args.results or os.devnull, "a", encoding="utf-8"))
        for record in run(missing, suite["files"][args.set], flags) if missing else []:
            records[record["question"]] = record
            print(json.dumps(record, ensure_ascii=False), file=results, flush=True)
    if any(task.question not in records for task in tasks):
        raise SystemExit("the batch stopped before its last task")
    report([(task, records[task.question]) for task in tasks])


if __name__ == "__main__":
    main()
