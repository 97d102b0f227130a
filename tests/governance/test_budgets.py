from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from folder import MODEL, chat, complete, eventually, ok, refusal


def test_prices_are_published(governed):
    pricing = {model["id"]: model["pricing"] for model in ok(governed.http.get("/v1/models"))["data"]}
    assert (
        pricing[MODEL]
        == pricing["other-name"]
        == {"input": "1000000", "output": "2000000", "currency": "BRL"}
    )
    assert pricing["sentence-transformers/all-MiniLM-L6-v2"]["input"] == "3000000"


def test_fifty_requests_at_once_never_overspend(governed, shared):
    # Each costs 3 + 2 * 2, so five fit.
    key = shared.key("--budget", 40)
    with ThreadPoolExecutor(50) as pool:
        replies = list(pool.map(lambda _: complete(governed, key), range(50)))
    outcomes = [refusal(reply) for reply in replies]
    assert outcomes.count((200, None)) == 5
    assert set(outcomes) <= {(200, None), (429, "budget_reserved"), (429, "insufficient_quota")}
    assert shared.spent(key) == 35 and len(shared.records("--key", key.name)) == 50

    client = governed.client.with_options(api_key=key.secret, max_retries=2)
    with pytest.raises(openai.RateLimitError) as refused:
        client.completions.create(model=MODEL, prompt=[504, 3575, 282], max_tokens=2)
    assert refused.value.code == refused.value.type == "insufficient_quota"
    assert len(shared.records("--key", key.name)) == 51, "the client retried"


def test_an_open_length_is_cut_to_what_the_budget_pays_for(governed, shared):
    num_input = ok(chat(governed))["usage"]["prompt_tokens"]
    key = shared.key("--budget", num_input + 7)
    too_long = chat(governed, key, max_tokens=4)
    assert refusal(too_long) == (429, "insufficient_quota") and "3 tokens" in too_long.text
    reply = ok(chat(governed, key, max_tokens=None, ignore_eos=True))
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")
    assert shared.spent(key) == num_input + 6

    key = shared.key("--budget", 3 + 2 * 2 * 2)
    assert ok(complete(governed, key, max_tokens=None, n=2))["usage"]["completion_tokens"] == 4


def test_a_cancelled_stream_is_billed_for_what_it_made_and_frees_the_rest(governed, shared):
    key = shared.key("--budget", 1004)
    body = {"model": MODEL, "prompt": [504, 3575, 282], "max_tokens": 500, "ignore_eos": True, "stream": True}
    with governed.http.stream("POST", "/v1/completions", json=body, headers=key.headers) as stream:
        lines = stream.iter_lines()
        next(lines)
        waiting = complete(governed, key)
        assert refusal(waiting) == (429, "budget_reserved") and waiting.headers["retry-after"] == "1"
    [record] = eventually(
        lambda: [r for r in shared.records("--key", key.name) if r["outcome"] == "cancelled"]
    )
    assert record["id"] == stream.headers["x-request-id"] and 1 <= record["tokens"]["output"] < 500
    assert shared.spent(key) == int(record["cost"]) == 3 + 2 * record["tokens"]["output"]
    ok(complete(governed, key))


def test_a_request_that_the_engine_refuses_costs_nothing(governed, shared):
    key = shared.key("--budget", 7)
    assert complete(governed, key, logit_bias={"9999999": 1}).status_code == 400
    assert refusal(complete(governed, key, prompt=[504] * 600)) == (400, "context_length_exceeded")
    ok(complete(governed, key))
    assert shared.spent(key) == 7


def test_embeddings_are_billed(governed, shared):
    key = shared.key("--budget", 20)
    body = {"model": "sentence-transformers/all-MiniLM-L6-v2", "input": ["one", "two"]}
    reply = governed.http.post("/v1/embeddings", json=body, headers=key.headers)
    assert shared.spent(key) == 3 * ok(reply)["usage"]["prompt_tokens"] == 18
    assert len(shared.record(reply.headers["x-request-id"])["fingerprints"]["weights"]) == 64
    again = governed.http.post("/v1/embeddings", json=body, headers=key.headers)
    assert refusal(again) == (429, "insufficient_quota")


def test_usage_adds_up_and_finds_the_break_even(governed, shared):
    key = shared.key()
    for model in (MODEL, MODEL, "other-name"):
        ok(complete(governed, key, model=model))
    flags = ("--key", key.name, "--gpu-price", "2.38", "--api-price", "0,3.99")
    usage = shared.json("usage", *flags, "--json")
    rows = [
        (r["model"], r["requests"], r["input_tokens"], r["output_tokens"], r["cost"]) for r in usage["rows"]
    ]
    assert rows == [("other-name", 1, 3, 2, "7"), (MODEL, 2, 6, 4, "14")]
    assert usage["comparison"]["cheaper"] == "api"
    query = {"key": key.name, "gpu_price": "2.38", "api_price": "0,3.99"}
    assert ok(governed.http.get("/admin/usage", params=query)) == usage
    text = shared.run("usage", *flags).stdout
    assert "21 BRL" in text and "the hosted API is cheaper" in text and "at 166 output tokens/s" in text
