"""Connections that send nothing, half a request or slow ones, against the real limits."""

import contextlib
import json
import re
import resource
import selectors
import socket
import subprocess
import sys
import time

import httpx
import pytest

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
PARTS = {
    "nothing": b"",
    "half a head": HEAD,
    "half a body": HEAD + b'content-length: 99\r\n\r\n{"model": ',
    "nothing more": b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n",
}
USUAL_LIMIT = 1024


def connect(stack, url, data):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=120))
    client.sendall(data)
    return client


@pytest.fixture
def confined(pavio, tiny, tmp_path):
    """The URL of a server that cannot raise the usual limit on open files. The test itself may open more."""
    if sys.platform != "linux":
        pytest.skip("other systems allow a test fewer sockets")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    limit = f'ulimit -n {USUAL_LIMIT} && exec "$@"'
    flags = ["--name=m", "--port=0", "--threads=1", "--max-queue=99999", f"--data-dir={tmp_path / 'data'}"]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(["sh", "-c", limit, "sh", pavio, "serve", tiny, *flags], stderr=output) as process,
    ):
        try:
            while not (ready := re.search(r"base URL +(\S+)\s", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield ready[1]
        finally:
            process.kill()


@pytest.mark.parametrize("part", PARTS)
def test_more_connections_than_the_server_has_files_lock_nobody_out(confined, part):
    with contextlib.ExitStack() as stack:
        for _ in range(USUAL_LIMIT + 200):
            connect(stack, confined, PARTS[part])
        # Less than the time after which they would be closed anyway.
        body = {"model": "m", "prompt": "Hi", "max_tokens": 2}
        assert httpx.post(f"{confined}/completions", json=body, timeout=30).status_code == 200


def test_one_keys_slow_requests_leave_connections_for_another(confined, pavio, tmp_path):
    create = [pavio, "keys", "create", f"--data-dir={tmp_path / 'data'}"]
    greedy, other = (subprocess.check_output([*create, name], text=True).strip() for name in "ab")
    slow = json.dumps({"model": "m", "prompt": "Hi", "n": 32, "max_tokens": 250, "ignore_eos": True})
    request = HEAD + f"authorization: Bearer {greedy}\r\ncontent-length: {len(slow)}\r\n\r\n{slow}".encode()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as answered:
        for _ in range(USUAL_LIMIT + 200):
            answered.register(connect(stack, confined, request), selectors.EVENT_READ)
        body, headers = {"model": "m", "prompt": "Hi", "max_tokens": 2}, {"authorization": f"Bearer {other}"}
        assert (
            httpx.post(f"{confined}/completions", json=body, headers=headers, timeout=60).status_code == 200
        )
        replies = [client.fileobj.recv(4096) for client, _ in answered.select(60)]
        assert any(
            reply.startswith(b"HTTP/1.1 429") and b"too_many_open_requests" in reply for reply in replies
        )


def test_a_client_that_stops_short_is_hung_up_on_within_a_minute(serve, tiny):
    with serve(tiny, "--threads", 1) as server, contextlib.ExitStack() as stack:
        clients = [connect(stack, server.root, PARTS[it]) for it in PARTS if it != "half a body"]
        assert server.http.get("/health", headers={"cookie": "a" * 30_000}).status_code == 200
        assert server.http.get("/health", headers={"cookie": "a" * 33_000}).status_code == 431
        for client in clients:
            client.settimeout(60)
            while client.recv(4096):
                pass
