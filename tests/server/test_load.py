"""Clients that leave, a full queue and a full context, seen through /health."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import QUESTION, error

ENDLESS = {"ignore_eos": True, "temperature": 0}
BODIES = {
    "/v1/chat/completions": {"messages": QUESTION, "n": 2},
    "/v1/completions": {"prompt": ["One", "Two"], "max_tokens": 4000},
    "/v1/responses": {"input": "Hi"},
}


@contextlib.contextmanager
def pending(server, route, body):
    """Sends a request and reads nothing. Leaving the block hangs up."""
    with contextlib.closing(http.client.HTTPConnection(server.root.removeprefix("http://"))) as connection:
        connection.request("POST", route, json.dumps({"model": server.model} | ENDLESS | body))
        yield


def wait_for(server, condition):
    deadline = time.monotonic() + 120
    while not condition(health := server.health()):
        assert time.monotonic() < deadline, health
        time.sleep(0.01)
    return health


def is_idle(health):
    return health["num_running"] == health["num_waiting"] == health["num_used_blocks"] == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_client_that_leaves_in_decode_stops_its_work(server, route, stream):
    start = wait_for(server, is_idle)["num_generated_tokens"]
    with pending(server, route, BODIES[route] | {"stream": stream}):
        wait_for(
            server, lambda health: health["num_generated_tokens"] > start + 2 and health["num_used_blocks"]
        )
    assert wait_for(server, is_idle)["num_generated_tokens"] < start + 1000


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_in_prefill_gets_no_token(server, stream):
    start = wait_for(server, is_idle)["num_generated_tokens"]
    with pending(server, "/v1/completions", {"prompt": [500 + stream] * 4000, "stream": stream}):
        wait_for(server, lambda health: not is_idle(health))
    assert wait_for(server, is_idle)["num_generated_tokens"] == start


def test_concurrent_requests_get_their_own_answers(server):
    def answer(number):
        prompt = f"{number}, {number + 1}, {number + 2},"
        reply = server.client.completions.create(
            model=server.model, prompt=prompt, temperature=0, max_tokens=4
        )
        return reply.choices[0].text

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, range(1, 9)))
    assert together == [answer(number) for number in range(1, 9)]
    assert len(set(together)) == 8


def test_max_tokens_is_clamped_to_the_context(server, serve):
    with serve(server.model, "--max-context", 64) as small:
        options = {"model": small.model, "messages": QUESTION, "extra_body": ENDLESS}
        for limit in (32000, 2**64 - 1, None):
            reply = small.client.chat.completions.create(max_tokens=limit, **options)
            assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (64, "length")
        full = small.http.post("/v1/completions", json={"model": small.model, "prompt": [500] * 64})
        assert error(full, 400)["code"] == "context_length_exceeded"
        missing = small.http.post("/v1/embeddings", json={"model": small.model, "input": "Hi"})
        assert "--embedding-model" in error(missing, 404)["message"]


def test_a_full_queue_refuses_and_a_client_that_leaves_it_makes_room(server, serve):
    route = "/v1/completions"
    with serve(server.model, "--max-queue", 1) as busy, pending(busy, route, {"prompt": [500] * 8000}):
        wait_for(busy, lambda health: health["num_running"] == 1)
        with pending(busy, route, {"prompt": [501] * 8000}):
            wait_for(busy, lambda health: health["num_waiting"] == 1)
            refused = busy.http.post(route, json={"model": busy.model, "prompt": "Hi"})
            assert (error(refused, 429)["code"], refused.headers["retry-after"]) == ("queue_full", "1")
        wait_for(busy, lambda health: health["num_waiting"] == 0)
        assert busy.health()["num_generated_tokens"] == 0
