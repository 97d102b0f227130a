import hashlib
import json

from folder import MODEL, SMALL, chat, complete, eventually, ok, respond


def test_an_erasure_reaches_every_file_and_the_running_server(governed, shared, tmp_path):
    subject, word = "dora@example.com", "quokka"
    logged, unlogged = shared.key("--log-content", "full"), shared.key()

    def cached():
        reply = ok(chat(governed, unlogged, word, user=subject))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    kept = ok(respond(governed, logged, input="wombat", user="someone else"))["id"]
    on_disk = ok(respond(governed, logged, input=word, user=subject))["id"]
    # It names no one, but holds a copy of the turn before.
    next_turn = ok(respond(governed, logged, previous_response_id=on_disk))["id"]
    in_memory = ok(respond(governed, unlogged, input=word, safety_identifier=subject))["id"]
    agent = ("--base-url", governed.base_url, "--api-key", logged.secret, "--model", MODEL, "--no-tools")
    agent += ("--max-reply-tokens", 40, "--max-cost", 1000, "--session", "s", "--subject", subject, "--json")
    run = shared.json("agent", "run", f"Say only: {word}", *agent, status=None)["run_id"]
    assert {record["subject"] for record in shared.records("--run", run)} == {subject}
    shared.run("audit", "export", "--subject", subject)
    assert cached() > 0 and shared.holds(word) and shared.holds(subject)
    (checkpoints := tmp_path / "checkpoints").write_text(shared.run("audit", "checkpoint").stdout)

    printed = shared.run("audit", "erase", "--subject", subject).stdout
    receipt = json.loads(printed)
    counts = [receipt[name] for name in ("complete", "stored_responses", "agent_runs", "servers_cleared")]
    assert counts == [True, 2, 1, 1] and receipt["records"] >= 6 and subject not in printed
    assert not shared.holds(word) and not shared.holds(subject)
    assert not shared.holds(hashlib.sha256(subject.encode()).hexdigest()) and subject not in governed.stderr()
    for key, response, status in [(logged, kept, 200), (logged, on_disk, 404), (logged, next_turn, 404)]:
        assert governed.http.get(f"/v1/responses/{response}", headers=key.headers).status_code == status
    assert governed.http.get(f"/v1/responses/{in_memory}", headers=unlogged.headers).status_code == 404

    record = shared.record(on_disk)
    assert (record["erased"], record["subject"], record["key"]) == (True, None, logged.name)
    assert "content" not in record and record["tokens"]["input"] > 0
    assert "erased" in shared.run("audit", "replay", on_disk, status=1).stderr
    checkpoints.write_text(checkpoints.read_text() + json.dumps(receipt["checkpoint"]))
    shared.run("audit", "verify", "--checkpoint", checkpoints)
    assert cached() == 0


def test_a_request_that_is_running_does_not_bring_the_subject_back(governed, shared):
    key = shared.key("--log-content", "full")
    body = {"model": MODEL, "prompt": "axolotl", "max_tokens": 500, "ignore_eos": True, "stream": True}
    with governed.http.stream(
        "POST", "/v1/completions", json=body | {"user": "eva-1"}, headers=key.headers
    ) as stream:
        lines = stream.iter_lines()
        next(lines)
        receipt = ok(governed.http.post("/admin/audit/erase", json={"subject": "eva-1"}))
        assert (receipt["complete"], receipt["records"], receipt["servers_cleared"]) == (True, 0, 1)
    [record] = eventually(lambda: shared.records("--key", key.name))
    assert record["tokens"]["output"] > 0 and not shared.holds("axolotl") and not shared.holds("eva-1")
    assert governed.http.post("/admin/audit/erase", json={}).status_code == 400


def test_retention_erases_by_age(serve, fresh):
    flags = ("--retention", "3s", "--log-content", "redacted", "--store-responses")
    with serve(MODEL, *SMALL, *flags, data_dir=fresh.path) as server:
        stored = ok(respond(server, input="okapi", user="fabi-1"))
        assert fresh.holds("okapi")
        eventually(lambda: not fresh.holds("okapi") and not fresh.holds("fabi-1"))
        assert server.http.get(f"/v1/responses/{stored['id']}").status_code == 404
        assert ok(respond(server, input="okapi"))["usage"]["input_tokens_details"]["cached_tokens"] == 0
        assert not fresh.record(ok(complete(server))["id"])["erased"]
    erasure = next(record for record in fresh.records() if record["kind"] == "erasure")
    assert (erasure["key"], erasure["counts"]["stored_responses"]) == ("(retention)", 1)
    fresh.run("audit", "verify")
