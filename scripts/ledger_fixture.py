"""Has a released binary write a small ledger in each database, which every later release must open.

usage: PAVIO_BIN=RELEASED scripts/with-postgres python3 scripts/ledger_fixture.py tests/operations/ledger-1

Beside each ledger goes what that binary said of it. The keys in them open nothing else.
"""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import closing
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from bench_servers import LOOPBACK, PAVIO, serving

MODEL = "smollm2-135m"
VIEWS = [["audit", "list", "--json"], ["keys", "list", "--json"], ["usage", "--json"]]


def write_ledger(folder: Path, *flags: str) -> dict[str, Any]:
    (signing_key := folder / "signing.key").write_bytes(bytes(range(32)))
    place = ["--data-dir", str(folder), "--signing-key", str(signing_key), *flags]

    def run(*args: str) -> str:
        return subprocess.check_output([str(PAVIO), *args, *place], text=True)

    key = run("keys", "create", "app", "--budget", "100000").strip()
    options = ["--price", "1000000,2000000", "--currency", "BRL", "--log-content", "full"]
    with serving(PAVIO, "serve", MODEL, "--threads", 1, "--max-context", 512, *options, *place) as server:

        def send(path: str, method: str = "POST", **fields: Any) -> HTTPResponse:
            body = json.dumps({"model": MODEL, "temperature": 0} | fields).encode()
            request = urllib.request.Request(server.url + path, body, {"authorization": f"Bearer {key}"})
            request.method = method
            reply: HTTPResponse = LOOPBACK.open(request)
            return reply

        def respond(text: str, **fields: Any) -> Any:
            return json.load(send("/v1/responses", input=text, max_output_tokens=4, **fields))

        first = respond("Olá, ação 🕯", user="bia")
        second = respond("E depois?", previous_response_id=first["id"])
        erased, deleted = respond("quokka", user="ana"), respond("wombat")
        send(f"/v1/responses/{deleted['id']}", "DELETE").close()
        checkpoints = run("audit", "erase", "--subject", "ana") + run("audit", "checkpoint")
        # A crash leaves this one's reservation behind.
        with send("/v1/completions", prompt="Hi", max_tokens=400, ignore_eos=True, stream=True) as running:
            os.kill(server.pid, signal.SIGKILL)
    return {
        "key": key,
        "responses": [first, second],
        "gone": [erased["id"], deleted["id"]],
        "running": running.headers["x-request-id"],
        "checkpoints": checkpoints,
        "views": [[view, run(*view)] for view in VIEWS],
    }


def main(out: Path) -> None:
    out.mkdir(exist_ok=True)
    server, facts = os.environ["PAVIO_TEST_POSTGRES"], {}
    with tempfile.TemporaryDirectory() as folder:
        facts["sqlite"] = write_ledger(Path(folder))
        # Closing folds the write-ahead log into the file.
        with closing(sqlite3.connect(database := Path(folder, "ledger/ledger.db"))) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (out / "ledger.db").write_bytes(database.read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["psql", f"{server}/postgres", "-qc", "CREATE DATABASE fixture"], check=True)
        facts["postgres"] = write_ledger(Path(folder), "--ledger", f"{server}/fixture")
        dump = subprocess.check_output(["pg_dump", "--no-owner", f"{server}/fixture"])
        # An older psql does not know these commands.
        (out / "ledger.sql").write_bytes(re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump))
    (out / "facts.json").write_text(json.dumps(facts, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
