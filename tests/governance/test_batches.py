"""Batches on the governed path."""

import json
import signal

import openai
import pytest
from batches import client_of, cost, ended, line, results, start, when
from folder import CHAT, MODEL, PRICED, SCRIPTED, SMALL, chat, eventually, ok
from openai.types import Batch
from openai.types.chat import ChatCompletion


def test_each_line_is_answered_billed_and_recorded_as_its_request_would_be(governed, shared):
    key = shared.key("--budget", 100_000, "--rate-limit", 3, "--log-content", "full")
    client = client_of(governed, key)
    batch = start(
        client, [line(f"n{n}", max_tokens=3, user="rui") for n in range(30)], metadata={"job": "à noite"}
    )
    assert (batch.status, batch.request_counts.total, batch.output_file_id) == ("in_progress", 30, None)
    batch = Batch.model_validate(ended(client, batch).to_dict())
    assert (batch.status, batch.metadata, batch.error_file_id) == ("completed", {"job": "à noite"}, None)
    assert batch.request_counts.to_dict() == {"total": 30, "completed": 30, "failed": 0}

    outputs = results(client, batch.output_file_id)
    assert [it["custom_id"] for it in outputs] == [f"n{n}" for n in range(30)]
    direct = ok(chat(governed, max_tokens=3))["choices"][0]["message"]["content"]
    assert {
        ChatCompletion.model_validate(it["response"]["body"]).choices[0].message.content for it in outputs
    } == {direct}
    assert shared.spent(key) == cost(outputs)
    records = shared.records("--run", batch.id)
    assert {it["id"] for it in records} == {it["response"]["request_id"] for it in outputs}
    assert {(it["route"], it["subject"], it["key"]) for it in records} == {(f"POST {CHAT}", "rui", key.name)}
    assert ok(governed.http.post(f"/admin/audit/records/{records[0]['id']}/replay"))["output_matches"]

    assert client.files.retrieve(batch.output_file_id).bytes == len(
        client.files.content(batch.output_file_id).content
    )
    assert [it.to_dict() for it in client.batches.list()] == [client.batches.retrieve(batch.id).to_dict()]
    with pytest.raises(openai.NotFoundError):
        client_of(governed, shared.key()).batches.retrieve(batch.id)


def test_a_bad_line_goes_to_the_error_file_and_the_others_run(governed, shared):
    client, good = client_of(governed, shared.key()), json.loads(line("x"))
    lines = [
        line("first", "Olá\u2028mundo"),
        "{not JSON",
        "[]",
        line("first"),
        json.dumps(good | {"custom_id": 7}),
        json.dumps(good | {"custom_id": "url", "url": "/v1/embeddings"}),
        json.dumps(good | {"custom_id": "method", "method": "GET"}),
        line("stream", stream=True),
        line("model", model="absent"),
        line("last\u2028"),
    ]
    # As Windows saves it, with blank lines and no line break at its end.
    batch = ended(client, start(client, "\r\n\r\n".join(lines).encode("utf-8-sig")))
    assert [it["custom_id"] for it in results(client, batch.output_file_id)] == ["first", "last\u2028"]
    *faults, refused = results(client, batch.error_file_id)
    assert [(it["custom_id"], it["error"]["code"], it["error"]["param"]) for it in faults] == [
        (None, "invalid_json", None),
        (None, "invalid_json", None),
        ("first", "duplicate_custom_id", "custom_id"),
        (None, "invalid_value", "custom_id"),
        ("url", "invalid_value", "url"),
        ("method", "invalid_value", "method"),
        ("stream", "unsupported_value", "body.stream"),
    ]
    assert faults[0]["error"]["message"].startswith("request 2 of the file")
    assert (refused["response"]["status_code"], refused["response"]["body"]["error"]["code"]) == (
        404,
        "model_not_found",
    )


@pytest.mark.parametrize(
    ("endpoint", "body", "kind"),
    [
        ("/v1/responses", {"model": MODEL, "input": "Hi"}, "response"),
        ("/v1/completions", {"model": MODEL, "prompt": "Hi"}, "text_completion"),
        ("/v1/embeddings", {"model": "all-MiniLM-L6-v2", "input": "Hi"}, "list"),
    ],
)
def test_the_other_endpoints(governed, endpoint, body, kind):
    request = json.dumps({"custom_id": "a", "method": "POST", "url": endpoint, "body": body})
    batch = ended(governed.client, start(governed.client, [request], endpoint))
    assert [it["response"]["body"]["object"] for it in results(governed.client, batch.output_file_id)] == [
        kind
    ]


def test_a_batch_that_cannot_run_is_refused_when_it_is_made(governed):
    client = governed.client
    with pytest.raises(openai.BadRequestError, match="/v1/chat/completions"):
        start(client, [line("a")], "/v1/images/generations")
    with pytest.raises(openai.BadRequestError, match="no requests"):
        start(client, b"\n \n")
    file = client.files.create(file=("a.jsonl", line("a").encode()), purpose="user_data")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


def test_a_budget_is_spent_and_never_passed(governed, shared):
    each = cost([{"response": {"body": ok(chat(governed))}}])
    key = shared.key("--budget", 5 * each + 1)
    client = client_of(governed, key)
    batch = ended(client, start(client, [line(f"n{n}") for n in range(12)]))
    assert (batch.request_counts.completed, shared.spent(key)) == (5, 5 * each)
    codes = [it["response"]["body"]["error"]["code"] for it in results(client, batch.error_file_id)]
    assert codes == ["insufficient_quota"] * 7


@pytest.mark.parametrize("budget", [700, 3000, 20_000])
def test_a_batch_leaves_its_keys_other_requests_room_in_the_budget(governed, shared, budget):
    key = shared.key("--budget", budget)
    client = client_of(governed, key)
    batch = start(client, [line(f"n{n}", max_tokens=None, ignore_eos=True) for n in range(40)])
    eventually(lambda: governed.health()["num_running"])
    ok(chat(governed, key, max_tokens=None))
    ended(client, client.batches.cancel(batch.id))
    assert shared.spent(key) <= budget


def test_a_batchs_responses_take_no_room_from_conversations(serve, fresh):
    body = {"model": MODEL, "input": "Hi", "max_output_tokens": 1}
    lines = [
        json.dumps({"custom_id": f"n{n}", "method": "POST", "url": "/v1/responses", "body": body})
        for n in range(3)
    ]
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        batch = ended(server.client, start(server.client, lines, "/v1/responses"))
        response_id = results(server.client, batch.output_file_id)[0]["response"]["body"]["id"]
        assert server.http.get(f"/v1/responses/{response_id}").status_code == 404


def test_cancelling_keeps_and_bills_only_what_was_answered(governed, shared):
    key = shared.key("--budget", 10_000_000)
    client = client_of(governed, key)
    endless = [line(f"n{n}", max_tokens=400, ignore_eos=True) for n in range(200)]
    batch, queued = start(client, [line("short"), *endless]), start(client, [line("never")])
    when(client, batch, lambda now: now.request_counts.completed)
    for it in (queued, batch):
        assert client.batches.cancel(it.id).status in ("cancelling", "cancelled")
        assert ended(client, it).status == "cancelled"
    assert client.batches.retrieve(queued.id).output_file_id is None
    outputs = results(client, client.batches.retrieve(batch.id).output_file_id)
    assert 1 <= len(outputs) < 200 and shared.spent(key) == cost(outputs)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_no_line_is_lost_or_billed_twice_across_restarts(serve, fresh, ending):
    key, batch, ids = fresh.key("--budget", 10_000_000), None, [f"wombat{n}" for n in range(300)]
    for num_done in (20, 120, None):
        with serve(*SCRIPTED, *SMALL, *PRICED, data_dir=fresh.path, api_key=key.secret) as server:
            client = server.client
            batch = batch or start(
                client, [line(it, "quokka", max_tokens=8) for it in ids], metadata={"a": "quoll"}
            )
            if num_done:
                when(client, batch, lambda now, least=num_done: now.request_counts.completed >= least)
                server.process.send_signal(ending)
                server.process.wait()
                continue
            outputs = results(client, ended(client, batch).output_file_id)
    assert [it["custom_id"] for it in outputs] == ids
    assert fresh.spent(key) == cost(outputs)
    outcomes = [it["outcome"] for it in fresh.records("--run", batch.id)]
    assert outcomes.count("completed") == 300 < len(outcomes), "some lines were running each time"
    assert not any(fresh.holds(it) for it in ("wombat", "quokka", "quoll", "requests.jsonl", batch.id[-22:]))
    fresh.run("audit", "verify")


def test_what_has_not_run_in_a_day_expires(serve, fresh):
    endless = [line(f"n{n}", max_tokens=400, ignore_eos=True) for n in range(100)]
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        batch = start(server.client, [line("short"), *endless])
        when(server.client, batch, lambda now: now.request_counts.completed)
    fresh.sql("UPDATE objects SET created = created - 24 * 3600 * 1000")
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        batch = ended(server.client, batch)
        outputs, errors = (results(server.client, it) for it in (batch.output_file_id, batch.error_file_id))
    assert batch.status == "expired" and {it["error"]["code"] for it in errors} == {"batch_expired"}
    assert sorted(it["custom_id"] for it in outputs + errors) == sorted(
        ["short", *(f"n{n}" for n in range(100))]
    )


def test_an_erasure_takes_one_persons_lines_and_results_even_while_they_run(governed, shared):
    client = client_of(governed, shared.key("--log-content", "full"))
    lines = [
        line("done", "pangolin", user="lia-3"),
        line("running", "pangolin", user="lia-3", max_tokens=450, ignore_eos=True),
        line("other", "echidna", user="caio-4"),
    ]
    batch = start(client, lines)
    when(client, batch, lambda now: now.request_counts.completed >= 2)
    exported = shared.lines("audit", "export", "--subject", "lia-3")
    assert lines[0] + "\n" in [
        it["content"].get("input") for it in exported if it["kind"] == "stored_response"
    ]
    shared.run("audit", "erase", "--subject", "lia-3")
    batch = ended(client, batch)
    assert [it["custom_id"] for it in results(client, batch.output_file_id)] == ["other"]
    assert client.files.content(batch.input_file_id).text == lines[2] + "\n"
    assert shared.holds("echidna") and not shared.holds("pangolin") and not shared.holds("lia-3")
