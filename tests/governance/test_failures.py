"""A crash, a locked ledger, a flood of strangers and a full disk."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
from folder import MODEL, PRICED, SCRIPTED, SMALL, complete, eventually, ok, refusal

LONG = {"model": MODEL, "prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "stream": True}


def test_every_request_that_a_crash_cuts_short_gets_a_record(serve, fresh):
    plain, budgeted, slow = fresh.key(), fresh.key("--budget", 1100), fresh.key()
    flags = (*SCRIPTED, *SMALL, *PRICED)

    def num_running():
        with closing(sqlite3.connect(fresh.path / "ledger/ledger.db")) as database:
            return database.execute("SELECT count(*) FROM reservations").fetchone()[0]

    with serve(*flags, data_dir=fresh.path, api_key=plain.secret) as server, ExitStack() as running:
        answered = ok(complete(server))["id"]
        uploading = running.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
        head = (
            f"POST /tokenize HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {slow.secret}\r\ncontent-length: 9"
        )
        uploading.sendall(f"{head}\r\n\r\n{{".encode())
        eventually(lambda: num_running() == 1)
        ids = []
        for key in (plain, budgeted):
            headers, body = key.headers | {"x-pavio-run": "run_1"}, LONG | {"user": f"of {key.name}"}
            stream = running.enter_context(
                server.http.stream("POST", "/v1/completions", json=body, headers=headers)
            )
            ids.append(stream.headers["x-request-id"])
        server.process.kill()
    for _ in range(2):
        with serve(*flags, data_dir=fresh.path, api_key=plain.secret) as server:
            ok(complete(server, budgeted, max_tokens=100, stop=[" "]))

    upload, *streams = [it for it in fresh.records() if it.get("outcome") == "interrupted"]
    assert (upload["key"], upload["route"]) == (slow.name, "POST /tokenize")
    assert [it["id"] for it in streams] == ids and fresh.record(answered)["outcome"] == "completed"
    for record, key in zip(streams, (plain, budgeted), strict=True):
        expected = {"key": key.name, "subject": f"of {key.name}", "run": "run_1", "model": MODEL, "cost": "0"}
        assert {name: record[name] for name in expected} == expected and record["fingerprints"]["weights"]
    fresh.run("audit", "verify")


def test_a_locked_ledger_refuses_new_requests_while_a_finished_one_waits(serve, fresh):
    key = fresh.key("--budget", 10_000)
    with serve(*SCRIPTED, *SMALL, *PRICED, data_dir=fresh.path, api_key=key.secret) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG | {"max_tokens": 30}) as stream:
            with closing(sqlite3.connect(fresh.path / "ledger/ledger.db")) as database:
                database.execute("BEGIN IMMEDIATE")
                refused = [complete(server), server.http.get("/v1/models"), server.http.get("/health")]
                # After the whole wait for the lock, the cause would be in SQLite's own words.
                for reply in refused:
                    assert refusal(reply) == (503, "ledger_unavailable") and "it is locked" in reply.text
            assert "error" not in stream.read().decode()
        eventually(lambda: server.http.get("/health").is_success)
    assert fresh.record(stream.headers["x-request-id"])["outcome"] == "completed"
    for reply in refused[:2]:
        record = fresh.record(reply.headers["x-request-id"])
        assert (record["status"], record["key"], record["tokens"]["output"]) == (503, key.name, 0)


def test_past_60_a_minute_strangers_are_counted_together(serve, fresh):
    key, revoked = fresh.key(), fresh.key()
    fresh.run("keys", "revoke", revoked.name)
    with serve(*SCRIPTED, *SMALL, "--log-format", "json", data_dir=fresh.path, api_key=key.secret) as server:
        with httpx.Client(base_url=server.root, trust_env=False) as stranger:
            for number in range(200):
                headers = {"authorization": f"Bearer pavio-{number}"} if number % 2 else {}
                assert refusal(stranger.get("/v1/models", headers=headers)) == (401, "invalid_api_key")
        for _ in range(10):
            assert refusal(complete(server, revoked)) == (401, "key_revoked")
        own = complete(server, temperature=9).headers["x-request-id"]
        assert 'pavio_refusals_total{code="invalid_api_key"} 200' in server.http.get("/metrics").text
        server.process.terminate()
        assert server.process.wait(30) == 0
        log = [json.loads(line) for line in server.stderr().splitlines()]
    records = fresh.records()
    for entries in (records, log):
        assert sum(it.get("status") == 401 for it in entries) == 60
        assert sum(it.get("count", 0) for it in entries) == 150 and own in {it.get("id") for it in entries}
    assert sum(it["keys"].get(revoked.name, 0) for it in records if it["kind"] == "refusals_counted") == 10
    fresh.run("audit", "verify")


def test_strangers_who_hang_up_at_once_are_counted_too(serve, fresh):
    key = fresh.key()
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path, api_key=key.secret) as server:
        # How many of those who leave are heard at all is a race, so the first 60 wait for their answer.
        for number in range(360):
            with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as stranger:
                stranger.sendall(
                    b"GET /v1/models HTTP/1.1\r\nhost: a\r\nauthorization: Bearer pavio-x\r\n\r\n"
                )
                if number < 60:
                    assert stranger.recv(12) == b"HTTP/1.1 401"
        ok(complete(server))
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert sum(it["kind"] == "request" and it["key"] is None for it in fresh.records()) == 60


def test_on_a_disk_that_is_really_full(tmp_path):
    """Runs full_disk.py beside a small file system that no other process sees."""
    apart = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*apart, "true"]).returncode != 0:
        pytest.skip("it mounts a file system in a namespace of its own, as Linux can")
    script = 'mount -t tmpfs -o size=24m small "$SMALL_DISK" && exec "$@"'
    inner = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("full_disk.py")]
    subprocess.run(
        [*apart, "sh", "-c", script, "sh", *inner], env=os.environ | {"SMALL_DISK": tmp_path}, check=True
    )
