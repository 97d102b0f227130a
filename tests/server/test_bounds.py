"""What one request can cost the server and other keys. Memory is measured, and time only in tokens."""

import contextlib
import http.client
import json
import os
import random
import re
import select
import socket
import threading
import time
from pathlib import Path

import pytest
from wire import QUESTION, error, json_schema, tool

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MB = 1 << 20
MAX_GROWTH_MB = 500


@pytest.fixture(scope="module")
def keys(check, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    made = {name: check("create", name, command="keys", env={"PAVIO_DATA_DIR": str(folder)}) for name in "ab"}
    return folder, *(result.stdout.strip() for result in made.values())


@pytest.fixture(scope="module")
def server(serve, keys):
    """Its own client has the first key."""
    flags = ("--max-context", 2048, "--kv-memory", "64MiB", "--threads", 1)
    with serve("smollm2-135m", *flags, data_dir=keys[0], api_key=keys[1]) as server:
        post(
            server, CHAT, {"messages": QUESTION, "response_format": {"type": "json_object"}, "max_tokens": 2}
        )
        yield server


def post(server, route, body):
    return server.http.post(route, content=json.dumps({"model": server.model} | body, separators=",:"))


def memory_mb(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) >> 10


@contextlib.contextmanager
def bounded(server, limit_mb=MAX_GROWTH_MB):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = memory_mb(server, "VmRSS")
    yield
    assert memory_mb(server, "VmHWM") - before < limit_mb


@contextlib.contextmanager
def pending(server, key, route, body):
    """Sends a request and reads nothing. Leaving the block hangs up."""
    with contextlib.closing(http.client.HTTPConnection(server.root.removeprefix("http://"))) as connection:
        connection.request(
            "POST", route, json.dumps({"model": server.model} | body), {"authorization": f"Bearer {key}"}
        )
        yield connection.sock


@pytest.fixture(scope="module")
def half_bodies(server, keys):
    """Connections, each with the status that it is due. The first test opens them and the last reads them."""

    def begin(key, start):
        connection = socket.create_connection(server.root.removeprefix("http://").split(":"), timeout=70)
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
        head += f"content-length: {8 * MB}"
        connection.sendall(f"{head}\r\n\r\n{start}".encode())
        return stack.enter_context(connection)

    def trickle(connection):
        with contextlib.suppress(OSError, ValueError):
            while not select.select([connection], [], [], 1)[0]:
                connection.sendall(b" ")

    with contextlib.ExitStack() as stack:
        # These fill one key's share for bodies.
        stalled = [begin(keys[2], " " * 70_000) for _ in range(6)]
        trickling = begin(keys[2], "{")
        threading.Thread(target=trickle, args=[trickling], daemon=True).start()
        yield [*((each, 408) for each in [trickling, *stalled]), (begin("wrong", "{"), 401)]


def test_half_bodies_hold_up_no_other_key(server, half_bodies):
    assert post(server, CHAT, {"messages": QUESTION, "max_tokens": 1, "x": "a" * MB}).status_code == 200
    assert not select.select([each for each, status in half_bodies if status == 408], [], [], 0)[0]


def functions(count):
    return [{"type": "function", "name": f"f{index}"} for index in range(count)]


def namespace(count, **fields):
    return {"input": "Hi", "tools": [{"type": "namespace", "name": "n", "tools": functions(count)} | fields]}


@pytest.mark.parametrize(
    ("route", "body", "status", "code"),
    [
        (RESPONSES, lambda: namespace(12_000, description="a" * 400_000), 400, "array_above_max_length"),
        (RESPONSES, lambda: namespace(500, description="a" * MB), 400, "context_length_exceeded"),
        (RESPONSES, lambda: namespace(500, name="a" * MB), 400, "context_length_exceeded"),
        (RESPONSES, lambda: {"input": "Hi", "metadata": {"a": "a" * 7 * MB}}, 400, "invalid_value"),
        (CHAT, lambda: {"messages": QUESTION, "x": [{"": 0}] * 1_000_000}, 413, "request_too_large"),
        (CHAT, lambda: {"x": {"$serde_json::private::RawValue": "[0]"}}, 400, "invalid_json"),
        (TEXT, lambda: {"prompt": [1] * 2000, "echo": True, "logprobs": 20, "n": 128}, 400, "invalid_value"),
    ],
)
def test_what_would_multiply_is_refused_before_it_does(server, route, body, status, code):
    with bounded(server, 100):
        assert error(post(server, route, body()), status)["code"] == code


def test_choices_score_their_prompt_once(server):
    body = {"prompt": list(range(1000, 1200)), "echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}

    def count_steps():
        return int(re.search(r"^pavio_steps_total (\d+)", server.http.get("/metrics").text, re.MULTILINE)[1])

    def run(n):
        before = count_steps()
        choices = post(server, TEXT, body | {"n": n}).json()["choices"]
        return [choice["logprobs"] for choice in choices], count_steps() - before

    ([alone], num_steps), (together, num_steps_together) = run(1), run(32)
    assert together == [alone] * 32
    assert num_steps_together < num_steps + 10


def test_a_long_forced_answer_runs_to_its_limit(server):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 100_000}
    body = {"messages": QUESTION, "response_format": json_schema(schema), "n": 8, "max_tokens": 100}
    with bounded(server, 100):
        for choice in post(server, CHAT, body).raise_for_status().json()["choices"]:
            assert choice["finish_reason"] == "length" and choice["message"]["content"].startswith("[1, 1, 1")


def test_a_grammar_that_can_go_no_further_cuts_the_reply_off(server):
    # After the first item, the schema only refers to itself.
    endless = {"$ref": "#/$defs/a"}
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}], "items": endless, "minItems": 2}
    body = {"messages": QUESTION, "response_format": json_schema(schema | {"$defs": {"a": endless}})}
    [choice] = post(server, CHAT, body).raise_for_status().json()["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["content"].startswith(("[true", "[false"))


def test_slow_schemas_hold_up_no_other_key_and_end_with_their_client(server, keys):
    def slow(index):
        number = {"type": "integer", "multipleOf": 999_983, "minimum": index}
        schema = {"properties": {f"p{at}": number | {"maximum": 10**9 + at} for at in range(40)}}
        return {"messages": QUESTION, "response_format": json_schema(schema, strict=False), "max_tokens": 1}

    def is_compiling():
        names = []
        for path in Path(f"/proc/{server.process.pid}/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                names.append(path.read_text())
        return "grammar\n" in names

    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(pending(server, keys[2], CHAT, slow(index))) for index in range(40)]
        while not is_compiling():
            time.sleep(0.01)
        assert post(server, CHAT, {"messages": QUESTION, "max_tokens": 2}).status_code == 200
        assert len(select.select(sockets, [], [], 0)[0]) < len(sockets) / 2
    # Each of the forty would compile for ten seconds.
    deadline = time.monotonic() + 60
    while is_compiling():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def bulk(generator):
    """A value that is as large as a body allows, or as its limit on values does, in one of several ways."""

    def nest(wrap, depth):
        return 0 if depth == 0 else wrap(nest(wrap, depth - 1))

    count = generator.choice([1000, 40_000, 85_000])
    return generator.choice(
        [
            lambda: [{"": 0}] * count,
            lambda: [nest(lambda inner: {"": inner}, 40)] * (count // 27),
            lambda: [nest(lambda inner: [inner], 40)] * (count // 14),
            lambda: {str(index): "" for index in range(count)},
            lambda: [7] * (12 * count),
            lambda: generator.choice(["a", " ", "1,", "\ud83d", "<|im_end|>"]) * (4 * count),
            lambda: "-" * (45 * count),
        ]
    )()


def called(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}],
    }


PLACES = [
    lambda value: (CHAT, {"messages": QUESTION, "x": value}),
    lambda value: (CHAT, {"messages": QUESTION, "prompt": value}),
    lambda value: (CHAT, {"messages": [{"role": "user", "content": value}]}),
    lambda value: (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "", "x": value}]}]},
    ),
    lambda value: (CHAT, {"messages": [*QUESTION, called({"a": value})]}),
    lambda value: (CHAT, {"messages": [*QUESTION, called(json.dumps({"a": value}))]}),
    lambda value: (CHAT, {"messages": QUESTION, "chat_template_kwargs": {"a": value}}),
    lambda value: (
        CHAT,
        {"messages": QUESTION, "tools": [tool({"name": "f", "parameters": {"default": value}})]},
    ),
    lambda value: (TEXT, {"prompt": "Hi", "response_format": json_schema({"const": value}, strict=False)}),
    lambda value: (TEXT, {"prompt": value, "echo": True, "n": 128}),
    lambda value: (RESPONSES, {"input": [{"role": "user", "content": "Hi", "x": value}]}),
    lambda value: (RESPONSES, {"input": "Hi", "tools": [functions(1)[0] | {"x": value}], "stream": True}),
    lambda value: (
        RESPONSES,
        {"input": "Hi", "text": {"format": {"type": "text", "x": value}}, "stream": True},
    ),
    lambda value: (RESPONSES, {"input": "Hi", "tool_choice": {"type": "function", "name": "f", "x": value}}),
    lambda value: ("/tokenize", {"prompt": value}),
    lambda value: ("/detokenize", {"tokens": value}),
]


def test_no_shape_of_request_fails_or_takes_more_than_its_memory_or_keeps_it(server):
    start = memory_mb(server, "VmRSS")
    for seed in range(int(os.environ.get("PAVIO_FUZZ_SHAPES", 3 * len(PLACES)))):
        route, body = PLACES[seed % len(PLACES)](bulk(random.Random(seed)))
        with bounded(server):
            reply = post(
                server, route, body | {"max_output_tokens" if route == RESPONSES else "max_tokens": 1}
            )
        assert reply.status_code in (200, 400, 413), (seed, reply.text[:300])
    deadline = time.monotonic() + 30
    while memory_mb(server, "VmRSS") - start > 150:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_body_that_stalls_or_trickles_is_hung_up_on(half_bodies):
    for connection, status in half_bodies:
        with connection.makefile("rb") as reply:
            assert reply.readline().split()[1] == str(status).encode()
            with contextlib.suppress(ConnectionResetError):
                reply.read()
