"""`pavio bench`, against Pavio and against a scripted server that records what it is asked."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def bench(pavio, tmp_path):
    def run(base_url, *flags, succeeds=True):
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("PAVIO_", "OPENAI_"))
        }
        command = [pavio, "bench", "--base-url", base_url, *map(str, flags)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=tmp_path, env=env)
        assert result.returncode == (0 if succeeds else 1), result.stderr
        return result

    return run


def results(run):
    return {result["workload"]: result for result in json.loads(run.stdout)["results"]}


def test_it_measures_prefill_decode_and_concurrent_decode(bench, server):
    before = server.health()["num_generated_tokens"]
    sizes = ("--input-tokens", 40, "--output-tokens", 8, "--streams", 3, "--runs", 1)
    measured = results(bench(server.base_url, *sizes, "--json"))
    shapes = {name: (it["streams"], it["input_tokens"], it["output_tokens"]) for name, it in measured.items()}
    assert shapes == {"prefill": (1, 40, 1), "decode": (1, 40, 8), "concurrent": (3, 40, 8)}
    assert server.health()["num_generated_tokens"] - before == 2 + 1 + 8 + 3 * (1 + 8)
    for result in measured.values():
        assert result["tokens_per_second"] > 0 and result["cached_tokens"] == 0
        assert 0 < result["first_token_ms"]["p50"] <= result["first_token_ms"]["p99"]
    prefill = measured["prefill"]
    assert prefill["tokens_per_second"] == pytest.approx(40 / prefill["first_token_ms"]["p50"] * 1000)


def test_agents_get_replies_in_their_schema_and_share_their_system_prompt(bench, server):
    run = bench(server.base_url, "--workload", "agents", "--streams", 2, "--turns", 2, "--runs", 1, "--json")
    agents = results(run)["agents"]
    assert agents["wrong_replies"] == 0
    # Of the four requests, only one reads the system prompt.
    assert agents["turns_per_second"] > 0 and agents["cached_tokens"] > 2 * agents["input_tokens"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "first"}, {"id": "second"}]}))

    def do_POST(self):
        peer, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != peer.authorization:
            return self.reply(401, '{"error": {"message": "a key is needed"}}')
        if peer.is_hosted and ("ignore_eos" in body or self.path != "/v1/chat/completions"):
            return self.reply(400, '{"error": {"message": "unknown argument"}}')
        peer.requests.append(body)
        pieces = ["reply ", "to ", str(len(body.get("messages", [])))]
        chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
        usage = {"prompt_tokens": 30, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 10}}
        chunks += peer.ending if peer.ending is not None else [{"choices": [], "usage": usage}]
        self.reply(200, "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Peer(ThreadingHTTPServer):
    authorization = None
    is_hosted = False
    ending = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}/v1/", []


@pytest.fixture
def peer():
    with Peer() as peer:
        threading.Thread(target=peer.serve_forever, args=[0.01], daemon=True).start()
        yield peer
        peer.shutdown()


def test_the_table_has_a_row_for_each_workload_and_no_prompt_repeats(bench, peer):
    run = bench(peer.url, "--workload", "prefill", "--workload", "decode")
    header, *rows = (line.split() for line in run.stdout.splitlines())
    assert header[:6] == ["workload", "streams", "input", "cached", "output", "tokens/s"]
    assert [row[:5] for row in rows] == [[name, "1", "20", "10", "3"] for name in ("prefill", "decode")]
    assert len({request["prompt"] for request in peer.requests}) == len(peer.requests) == 1 + 3 + 3
    assert {request["model"] for request in peer.requests} == {"first"}


def test_each_agent_continues_its_own_conversation_and_each_run_is_new(bench, peer):
    run = bench(peer.url, "--workload", "agents", "--streams", 3, "--runs", 2)
    assert "24 of 24 replies were cut short or ignored the schema" in run.stderr
    conversations = [request["messages"] for request in peer.requests[1:]]
    assert sorted(map(len, conversations)) == sorted([2, 4, 6, 8] * 3 * 2)
    for messages in conversations:
        if len(messages) > 2:
            assert messages[:-2] in conversations
            assert messages[-2] == {"role": "assistant", "content": f"reply to {len(messages) - 2}"}
    assert [len({messages[at]["content"] for messages in conversations}) for at in (0, 1)] == [2, 6]


def test_warm_agents_are_timed_after_the_server_has_seen_their_system_prompt(bench, peer):
    bench(peer.url, "--workload", "agents-warm", "--streams", 2, "--turns", 1, "--runs", 1)
    requests = peer.requests[1:]
    assert [request["max_tokens"] for request in requests] == [1, 1, 128, 128]
    assert [len({it["messages"][at]["content"] for it in requests}) for at in (0, 1)] == [1, 4]


def test_a_hosted_api_needs_its_key_and_takes_no_extensions(bench, peer):
    peer.is_hosted, peer.authorization = True, "Bearer secret"
    flags = ("--chat", "--model", "second", "--workload", "decode", "--runs", 1)
    assert "a key is needed" in bench(peer.url, *flags, succeeds=False).stderr
    assert "refuses ignore_eos" in bench(peer.url, *flags, "--api-key", "secret").stderr
    assert [request["model"] for request in peer.requests] == ["second"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [([], "include_usage"), ([{"error": {"message": "out of memory"}}], "out of memory")],
)
def test_a_stream_that_cannot_be_measured_gives_no_figure(bench, peer, ending, message):
    peer.ending = ending
    run = bench(peer.url, succeeds=False)
    assert message in run.stderr and run.stdout == ""
