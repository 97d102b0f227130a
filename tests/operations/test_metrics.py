"""/metrics as Prometheus's own parsers read it, and clients that stall."""

import json
import socket
import time

import httpx
from folder import CHAT, chat, complete, eventually, ok
from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics


def scrape(server):
    """Each sample by its name and its labels' values. It sends no key."""
    page = httpx.get(f"{server.root}/metrics", trust_env=False).raise_for_status().text
    # Routers read the page with a parser of the older format.
    assert list(parser.text_string_to_metric_families(page))
    families = openmetrics.text_string_to_metric_families(page)
    return {(it.name, *it.labels.values()): it for family in families for it in family.samples}


def stalled(server, body):
    """A request whose client reads nothing."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.connect(("127.0.0.1", int(server.root.rpartition(":")[2])))
    text = json.dumps({"model": server.model, "stream": True, "ignore_eos": True} | body)
    head = f"Host: localhost\r\nAuthorization: Bearer {server.api_key}\r\nContent-Length: {len(text)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
    return connection


def test_counts_agree_with_what_clients_were_told(operated, office):
    before = scrape(operated)
    text = "Repeat after me, word for word: " + "the quick brown fox jumps over the lazy dog. " * 3
    usages = [ok(chat(operated, text=text, temperature=0, max_tokens=24))["usage"] for _ in range(2)]
    assert chat(operated, model="a name of the client's own").status_code == 404
    num_records = len(office.records())
    after = scrape(operated)

    def growth(*name):
        return after[name].value - (before[name].value if name in before else 0)

    assert growth("pavio_prompt_tokens_total") == sum(it["prompt_tokens"] for it in usages)
    assert growth("pavio_generated_tokens_total") == sum(it["completion_tokens"] for it in usages)
    assert (
        growth("pavio_cached_tokens_total")
        == sum(it["prompt_tokens_details"]["cached_tokens"] for it in usages)
        > 0
    )
    assert growth("pavio_draft_tokens_total") >= growth("pavio_accepted_draft_tokens_total") > 0
    assert [growth("pavio_requests_total", f"POST {CHAT}", it) for it in ("completed", "refused")] == [2, 1]
    assert growth("pavio_refusals_total", "model_not_found") == 1
    times = ["time_per_output_token", "time_to_first_token", "request_duration"]
    assert [growth(f"pavio_{name}_seconds_count") for name in times] == [2, 2, 2]
    assert 0 < growth("pavio_time_to_first_token_seconds_sum") < growth("pavio_request_duration_seconds_sum")
    assert "client's" not in str(after) and len(office.records()) == num_records


def test_routers_see_the_load_and_the_adapters_in_use(serve, smollm2, adapter):
    with serve(smollm2, "--name", "base", "--lora", f"support={adapter}", "--kv-memory", "64MiB") as server:
        idle = scrape(server)
        [cache] = [it for it in idle.values() if it.name == "vllm:cache_config_info"]
        assert cache.labels == {"block_size": "16", "num_gpu_blocks": str(server.health()["num_blocks"])}
        assert ("vllm:lora_requests_info", "256", "", "") in idle

        # Two of these do not fit in the cache together.
        long = {"model": "support", "max_tokens": 1000}
        with (
            stalled(server, long | {"prompt": [500] * 1600}),
            stalled(server, long | {"prompt": [501] * 1600}),
        ):
            name = ("vllm:lora_requests_info", "256", "support", "support")
            busy = eventually(lambda: name in (found := scrape(server)) and found)
        assert abs(busy[name].value - time.time()) < 600
        assert [busy[f"vllm:num_requests_{it}",].value for it in ("running", "waiting")] == [1, 1]
        assert 0.5 < busy["vllm:kv_cache_usage_perc",].value <= 1
        # What only the prefix cache keeps is not in use.
        eventually(lambda: scrape(server)["vllm:kv_cache_usage_perc",].value == 0)


def test_a_reader_that_stalls_holds_up_no_one(operated, office):
    before = operated.health()["num_generated_tokens"]
    # Each choice echoes the prompt, of few and long tokens, so the reply overflows every buffer on its way.
    body = {"prompt": "-" * 48_000, "echo": True, "n": 128, "max_tokens": 1, "user": "stalled"}
    with stalled(operated, body):
        eventually(lambda: operated.health()["num_generated_tokens"] == before + 128, timeout_s=300)
        eventually(lambda: operated.health()["num_used_blocks"] == 0)
        assert ok(complete(operated))["usage"]["completion_tokens"] == 2
        assert office.records("--subject", "stalled") == [], "its reply is still on its way"
    [record] = eventually(lambda: office.records("--subject", "stalled"))
    assert (record["outcome"], record["tokens"]["output"]) == ("cancelled", 128)
