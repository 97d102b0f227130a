import csv
import http.client
import io
import json
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from folder import (
    CHAT,
    MODEL,
    PRICED,
    SCRIPTED,
    SMALL,
    Folder,
    chat,
    complete,
    eventually,
    ok,
    refusal,
    respond,
)


def test_a_record_says_who_asked_what_of_which_weights(governed, shared):
    key = shared.key()
    key.headers["x-pavio-run"] = "run_1"
    response = chat(governed, key, user="ana", safety_identifier="a-1", temperature=0.7, seed=-5)
    reply = ok(response)
    record, usage = shared.record(reply["id"]), reply["usage"]
    assert response.headers["x-request-id"] == reply["id"]
    expected = {
        "key": key.name,
        "subject": "ana",
        "other_subjects": ["a-1"],
        "run": "run_1",
        "route": f"POST {CHAT}",
        "outcome": "completed",
        "status": 200,
        "model": MODEL,
        "parameters": {"seed": -5, "max_tokens": 2, "n": 1, "temperature": 0.7, "top_p": 1.0},
        "tokens": {"input": usage["prompt_tokens"], "cached": 0, "output": usage["completion_tokens"]},
        "cost": str(usage["prompt_tokens"] + 2 * usage["completion_tokens"]),
        "currency": "BRL",
        "log_content": "none",
    }
    assert {name: record[name] for name in expected} == expected and "content" not in record
    assert [len(record["fingerprints"][name]) for name in ("weights", "template")] == [64, 64]
    assert 0 < record["timings"]["first_token_ms"] <= record["timings"]["total_ms"]
    assert reply["id"] in shared.run("audit", "list", "--run", "run_1").stdout


def test_every_request_has_one_record(governed, shared):
    key = shared.key()
    replies = [
        chat(governed, key, stream=True),
        respond(governed, key, stream=True),
        chat(governed, key, model="unknown"),
        chat(governed, key, user="a\nb"),
        governed.http.post(CHAT, content="{", headers=key.headers),
        governed.http.get(CHAT, headers=key.headers),
        governed.http.get("/v1/models", headers=key.headers | {"x-pavio-run": "a b"}),
        governed.http.get("/admin/keys", headers=key.headers),
        governed.http.get("/nothing", headers=key.headers),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 404, 400, 400, 405, 400, 403, 404]
    seen = [(reply.headers["x-request-id"], reply.status_code) for reply in replies]
    records = shared.records("--key", key.name)
    assert [(record["id"], record["status"]) for record in records] == seen
    assert [record["outcome"] for record in records] == ["completed"] * 2 + ["refused"] * 7

    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 500, "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        governed.http.post("/v1/completions", json=body, headers=key.headers, timeout=0.3)
    [left] = eventually(lambda: shared.records("--key", key.name)[len(replies) :])
    assert (left["outcome"], left["status"]) == ("cancelled", None)


def test_a_request_whose_client_left_before_it_was_read_has_a_record(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        body = json.dumps({"model": MODEL, "prompt": "Hi"})
        server.process.send_signal(signal.SIGSTOP)
        for sent in [body, body[:9]] * 5:
            client = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)
            client.request("POST", "/v1/completions", sent, {"content-length": len(body)})
            client.close()
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: sum(it.get("route") == "POST /v1/completions" for it in fresh.records()) == 10, 20)


def test_a_request_refused_at_the_gate_keeps_its_run(governed, shared):
    key = shared.key()
    key.headers["x-pavio-run"] = key.name
    shared.run("keys", "revoke", key.name)
    chat(governed, key)
    assert [record["error"] for record in shared.records("--run", key.name)] == ["key_revoked"]


def test_a_large_body_is_logged_only_if_it_used_tokens(governed, shared):
    poor, key = shared.key("--budget", 0, "--log-content", "full"), shared.key("--log-content", "full")
    padding = "x" * 20_000
    for reply, is_logged in [
        (chat(governed, poor), True),
        (chat(governed, poor, padding=padding), False),
        (chat(governed, poor, padding=padding, model="unknown"), False),
        (governed.http.post("/tokenize", json={"prompt": "a", "x": padding}, headers=poor.headers), False),
        (chat(governed, key, padding=padding), True),
    ]:
        record = shared.record(reply.headers["x-request-id"])
        assert ("content" in record, record.get("unlogged_bytes", 0) > 20_000) == (is_logged, not is_logged)


def test_a_filter_or_a_query_that_is_a_mistake_is_refused(governed, shared):
    for command in (["audit", "list"], ["audit", "export"], ["usage"]):
        assert "no key named" in shared.run(*command, "--key", "suport-bot", status=1).stderr
        assert (
            "after" in shared.run(*command, "--since", "2026-02-01", "--until", "2026-01-01", status=1).stderr
        )
        assert "no time" in shared.run(*command, "--since", "2026-01-01T10:00-03:00", status=2).stderr
    assert shared.records("--key", "(command line)")
    prices = ("--gpu-price", 1, "--api-price", "1,1")
    idle = shared.json("usage", "--key", shared.key().name, *prices, "--json")
    assert not any(idle.pop("traffic").values()) and idle == {"rows": []}
    for route in ("POST audit/verify?checkpoints=x", "GET keys?x=1", "GET usage?since=2026-01-01T10:00"):
        method, path = route.split()
        assert refusal(governed.http.request(method, f"/admin/{path}")) == (400, "invalid_value")


def test_by_default_no_content_reaches_the_disk_or_the_log(governed, shared):
    word = "xylophone"
    tools = [{"type": "function", "function": {"name": word, "description": word}}]
    ok(chat(governed, text=word, stop=[word], tools=tools, tool_choice="none", metadata={word: word}))
    stored = ok(respond(governed, input=word))
    ok(governed.http.get(f"/v1/responses/{stored['id']}"))
    ok(governed.http.post("/tokenize", json={"prompt": word}))
    ok(governed.http.post("/v1/embeddings", json={"model": "all-MiniLM-L6-v2", "input": word}))
    for refused in (
        chat(governed, model=word),
        chat(governed, temperature=word),
        governed.http.request(word, f"/{word}?{word}"),
        governed.http.get(f"/v1/responses/{word}"),
        governed.http.get("/v1/models", headers={"authorization": f"Bearer {word}"}),
    ):
        assert refused.is_client_error
    assert not shared.holds(word) and not shared.holds(word.upper()) and word not in governed.stderr().lower()
    record_id = shared.record(stored["id"])["id"]
    assert shared.holds(record_id) and record_id in governed.stderr()


def test_redaction_reaches_tool_calls_results_and_token_ids(governed, shared):
    key = shared.key("--log-content", "redacted")
    cpf, cnpj, email = "529.982.247-25", "12.ABC.345/01DE-35", "bia@example.com"
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": json.dumps({"doc": cpf})}}
    messages = [
        {"role": "user", "content": f"{email}, MAT-12345"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": cnpj},
    ]
    # The schema makes the model say it too.
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": email}}}
    reply = ok(chat(governed, key, messages=messages, response_format=schema, max_tokens=20))
    assert email in reply["choices"][0]["message"]["content"]
    content = shared.record(reply["id"])["content"]
    user, assistant, tool = content["request"]["messages"]
    assert (user["content"], tool["content"]) == ("[EMAIL], [REDACTED]", "[CNPJ]")
    assert json.loads(assistant["tool_calls"][0]["function"]["arguments"]) == {"doc": "[CPF]"}
    assert json.loads(content["output"][0]["text"]) == "[EMAIL]"
    ok(respond(governed, key, input=cpf))
    assert not any(shared.holds(text) for text in (cpf, cnpj, email))
    assert shared.record(ok(complete(governed, key))["id"])["content"]["request"]["prompt"] == "[TOKENS]"
    assert "not logged in full" in shared.run("audit", "replay", reply["id"], status=1).stderr


def test_exports_and_reads_of_content_go_on_record(governed, shared):
    key = shared.key("--log-content", "full")
    reply = ok(chat(governed, key, "Olá", user="=carla"))
    ok(complete(governed, key))
    [record] = shared.lines("audit", "export", "--subject", "=carla")
    assert record["content"]["request"]["messages"][0]["content"] == "Olá"
    assert record["content"]["output"][0]["text"] == reply["choices"][0]["message"]["content"]
    text = shared.run("audit", "export", "--key", key.name, "--format", "csv").stdout
    assert [row["subject"] for row in csv.DictReader(io.StringIO(text))] == ["'=carla", ""]
    assert shared.lines("audit", "export", "--until", "2020-01-01") == []

    admin = governed.http
    assert admin.get("/admin/audit/export", params={"key": key.name, "format": "csv"}).text == text
    shown = ok(admin.get(f"/admin/audit/records/{reply['id']}"))
    assert shown.pop("dialogue")["asked"] == [{"role": "user", "text": "Olá"}] and shown == record
    events = [r for r in ok(admin.get("/admin/audit/records?limit=7"))["data"] if r["kind"] != "request"]
    assert [event["kind"] for event in events] == ["content_read"] + ["export"] * 4
    older = ok(admin.get("/admin/audit/records", params={"key": key.name, "before": record["seq"] + 1}))
    assert [(r["id"], "content" in r) for r in older["data"]] == [(reply["id"], False)]
    for query in ("subjcet=x", "since=yesterday", "limit=0"):
        assert admin.get(f"/admin/audit/records?{query}").status_code == 400
    checkpoint = ok(admin.get("/admin/audit/checkpoint"))
    assert ok(admin.post("/admin/audit/verify", json={"checkpoints": [checkpoint]}))["ok"]
    assert not ok(admin.post("/admin/audit/verify", json={"checkpoints": [checkpoint | {"seq": 1}]}))["ok"]


def test_a_replay_repeats_unseeded_shortened_chained_and_cancelled_requests(serve, fresh):
    """On real weights, since a script gives the same reply whatever the seed."""
    key, poor = fresh.key("--log-content", "full"), fresh.key("--log-content", "full", "--budget", 9)
    with serve(MODEL, "--dtype", "f32", *SMALL, *PRICED, data_dir=fresh.path, api_key=key.secret) as server:
        first = ok(respond(server, key))["id"]
        ids = [
            ok(chat(server, key, temperature=2, n=2, max_tokens=4))["id"],
            ok(complete(server, key, temperature=2, prompt=["One", "One"]))["id"],
            ok(complete(server, poor, max_tokens=None))["id"],
            ok(respond(server, key, previous_response_id=first))["id"],
        ]
        body = {"model": MODEL, "prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body, headers=key.headers) as stream:
            next(stream.iter_lines())
        eventually(lambda: fresh.records("--key", key.name)[-1]["outcome"] == "cancelled")
        for record_id in [*ids, stream.headers["x-request-id"]]:
            assert (
                fresh.run("audit", "replay", record_id).stdout == "fingerprints: match\noutput: identical\n"
            )
        assert fresh.spent(poor) == 9


def test_a_restart_keeps_full_logs_and_a_replay_shows_what_changed(serve, fresh, tmp_path):
    with serve(MODEL, *SMALL, "--log-content", "full", data_dir=fresh.path) as server:
        reply = ok(chat(server, text="Name a colour.", temperature=0, max_tokens=6))
        stored = ok(respond(server))
    assert "no server is running" in fresh.run("audit", "replay", reply["id"], status=1).stderr
    (template := tmp_path / "counting.jinja").write_text("{{ messages[-1].content }} 1, 2, 3, 4,")
    with serve(MODEL, *SMALL, "--chat-template", template, data_dir=fresh.path) as server:
        assert ok(server.http.get(f"/v1/responses/{stored['id']}")) == stored
        report = fresh.json("audit", "replay", reply["id"], "--json", status=3)
        assert "template: logged" in fresh.run("audit", "replay", reply["id"], status=3).stdout
    logged, replayed = report["fingerprints"]["logged"], report["fingerprints"]["replayed"]
    assert [name for name in logged if logged[name] != replayed[name]] == ["template"]
    difference = report["first_difference"]
    assert (report["fingerprints_match"], difference["field"], difference["offset"]) == (False, "text", 0)
    assert reply["choices"][0]["message"]["content"].startswith(difference["logged"])


def test_a_kill_under_load_loses_no_answered_request(serve, fresh):
    key, answered, lock = fresh.key("--budget", 10**6), [], threading.Lock()

    def ask_until_it_dies(is_streamed):
        with pytest.raises(httpx.TransportError):
            while True:
                reply = complete(server, stream=is_streamed, max_tokens=1).raise_for_status()
                with lock:
                    answered.append(reply.headers["x-request-id"])
                    if len(answered) == 60:
                        server.process.kill()

    with (
        serve(*SCRIPTED, *SMALL, *PRICED, data_dir=fresh.path, api_key=key.secret) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(ask_until_it_dies, [True, False] * 4))
    records = fresh.records("--key", key.name)
    assert len(answered) >= 60 and set(answered) <= {r["id"] for r in records if r["outcome"] == "completed"}
    assert fresh.spent(key) == sum(int(record["cost"]) for record in records)
    fresh.run("audit", "verify")


@pytest.mark.skipif(
    not hasattr(resource, "prlimit"), reason="it limits another process's files, as Linux can"
)
def test_a_full_disk_fails_requests_clearly_and_the_server_recovers(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        stream = server.client.completions.create(
            model=MODEL, prompt="Hi", max_tokens=40, stream=True, extra_body={"ignore_eos": True}
        )
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, unlimited[1]))
        with pytest.raises(openai.APIError, match="audit record"):
            for chunk in stream:
                assert chunk.choices[0].finish_reason is None
        refused = complete(server)
        assert refusal(refused) == refusal(server.http.get("/health")) == (503, "ledger_unavailable")

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        eventually(lambda: server.http.get("/health").is_success)
        ok(complete(server))
    *_, cut_off, never_run, answered = fresh.records()
    assert (cut_off["outcome"], cut_off["tokens"]["output"]) == ("failed", 40)
    assert (never_run["id"], never_run["tokens"]["output"]) == (refused.headers["x-request-id"], 0)
    assert answered["outcome"] == "completed"
    fresh.run("audit", "verify")


@pytest.fixture(scope="module")
def trail(pavio, tmp_path_factory):
    """Six records, the fourth with a subject; a copy from after the third; and a checkpoint of the last."""
    root = tmp_path_factory.mktemp("trail")
    folder = Folder(pavio, root / "data")
    for _ in range(3):
        folder.key()
    shutil.copytree(folder.path, root / "older")
    folder.run("audit", "export", "--subject", "ana")
    for _ in range(2):
        folder.key()
    (root / "checkpoint.json").write_text(folder.run("audit", "checkpoint").stdout)
    return root


def test_an_auditor_needs_only_the_database_and_no_file_is_made(trail, fresh):
    (database := fresh.path / "ledger/ledger.db").parent.mkdir(parents=True)
    database.touch()
    assert "no ledger" in fresh.run("audit", "verify", status=1).stderr and database.stat().st_size == 0
    shutil.copy(trail / "data/ledger/ledger.db", database)
    verify = ("audit", "verify", "--checkpoint", trail / "checkpoint.json")
    public_key = json.loads((trail / "checkpoint.json").read_text())["public_key"]
    assert public_key in fresh.run(*verify).stderr
    assert fresh.run(*verify, "--public-key", public_key).stdout.startswith("ok: 6 records")
    assert "another key" in fresh.run(*verify, "--public-key", "0" * 64, status=1).stdout
    assert "signing.key is missing" in fresh.run("audit", "checkpoint", status=1).stderr
    assert not {"signing.key", "lock"} & {file.name for file in database.parent.iterdir()}
    assert "signing.key is missing" in fresh.run("keys", "create", "a", status=1).stderr


def test_a_receipt_serves_as_a_checkpoint(fresh, tmp_path):
    fresh.key()
    (receipt := tmp_path / "receipt.json").write_text(
        fresh.run("audit", "erase", "--subject", "ana", status=3).stdout
    )
    fresh.run("audit", "verify", "--checkpoint", receipt)
    fresh.sql("DELETE FROM records WHERE seq = 2")
    fresh.rehash()
    assert "record 2 was removed" in fresh.run("audit", "verify", "--checkpoint", receipt, status=1).stdout


SWAP = "UPDATE records SET seq = -seq WHERE seq IN (2, 3); UPDATE records SET seq = 5 + seq WHERE seq < 0"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ("UPDATE records SET key_name = 'other' WHERE seq IN (2, 5)", "record 2 was changed"),
        ("UPDATE records SET time = time + 1 WHERE seq = 6", "record 6 was changed"),
        ("DELETE FROM records WHERE seq = 1", "record 1 was removed"),
        ("DELETE FROM records WHERE seq = 3", "record 3 was removed"),
        ("DELETE FROM records WHERE seq > 4", "record 5 was removed"),
        (SWAP, "record 2 was changed"),
        ("UPDATE personal SET subjects = 'bia'", "record 4 had its subject or content changed"),
        ("DELETE FROM personal", "record 4 lost its subject or content"),
    ],
)
def test_verify_names_the_first_record_at_fault(trail, fresh, change, verdict):
    shutil.copytree(trail / "data", fresh.path)
    fresh.sql(change)
    assert verdict in fresh.run("audit", "verify", status=1).stdout


@pytest.mark.parametrize(
    ("copy", "change", "verdict"),
    [
        ("data", "", "ok: 6 records"),
        ("data", "DELETE FROM records WHERE seq > 4", "record 5 was removed"),
        ("data", "UPDATE records SET key_name = 'other' WHERE seq = 2", "the trail was rewritten"),
        ("older", "", "record 4 was removed, or the ledger was rolled back"),
    ],
)
def test_only_a_checkpoint_shows_a_chain_that_was_made_whole_again(trail, fresh, copy, change, verdict):
    shutil.copytree(trail / copy, fresh.path)
    fresh.sql(change)
    fresh.rehash()
    fresh.run("audit", "verify")
    status = 0 if verdict.startswith("ok") else 1
    assert (
        verdict
        in fresh.run("audit", "verify", "--checkpoint", trail / "checkpoint.json", status=status).stdout
    )
