"""Stored responses under the default settings: on disk, and readable only with the client's id."""

import pytest
from folder import SCRIPTED, SMALL, eventually, ok, refusal, respond


def parts(response):
    """The id of its record, and its secret."""
    public, secret = response["id"].split("sk", 1)
    return public, secret


def test_a_conversation_outlives_a_crash_and_the_disk_holds_nothing_of_it(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        reply = respond(server, input="okapi", instructions="narwhal", metadata={"a": "axolotl"}, user="ana")
        first = ok(reply)
        usage = ok(respond(server, previous_response_id=first["id"]))["usage"]
    public, secret = parts(first)
    assert public == reply.headers["x-request-id"] == fresh.record(first["id"])["id"]
    assert len(first["output"][0]["id"]) <= 64
    assert not any(fresh.holds(text) for text in ("okapi", "narwhal", "axolotl", "output_text", secret))

    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        assert ok(server.http.get(f"/v1/responses/{first['id']}")) == first
        second = ok(respond(server, previous_response_id=first["id"]))
        assert second["usage"]["input_tokens"] == usage["input_tokens"]
        ok(respond(server, input=[{"id": first["output"][0]["id"]}, {"role": "user", "content": "Hi"}]))
        for guess in (public, f"{public}sk{parts(second)[1]}"):
            for method in ("GET", "DELETE"):
                assert refusal(server.http.request(method, f"/v1/responses/{guess}")) == (
                    404,
                    "response_not_found",
                )

        stored = fresh.lines("audit", "export", "--subject", "ana")[-4]
        assert (stored["id"], stored["encrypted"], "content" in stored) == (public, True, False)
        assert fresh.json("audit", "erase", "--subject", "ana")["stored_responses"] == 4
        assert server.http.get(f"/v1/responses/{second['id']}").status_code == 404


@pytest.mark.parametrize("logging", ["none", "redacted", "full"])
def test_no_record_log_or_metric_holds_a_secret(governed, shared, logging):
    key = shared.key("--log-content", logging)
    first = ok(respond(governed, key))
    (public, secret), whole, item = parts(first), first["id"], first["output"][0]
    key.headers["x-pavio-run"] = whole
    said = {"type": "json_schema", "name": "s", "schema": {"const": whole}}
    later = [
        ok(respond(governed, key, previous_response_id=whole, metadata={whole: whole}, user=whole)),
        ok(respond(governed, key, input=[{"id": item["id"]}, item, {"role": "user", "content": whole}])),
        ok(respond(governed, key, text={"format": said}, max_output_tokens=80)),
    ]
    assert whole in later[-1]["output"][0]["content"][0]["text"]
    assert respond(governed, key, previous_response_id=whole[:-1]).status_code == 400
    for method, path in [("GET", whole), ("GET", f"{whole}/input_items"), ("PUT", whole), ("DELETE", whole)]:
        governed.http.request(method, f"/v1/responses/{path}", headers=key.headers)
    assert ok(governed.http.get(f"/admin/audit/records/{whole}"))["id"] == public
    assert len(ok(governed.http.get("/admin/audit/records", params={"id": whole}))["data"]) == 1
    assert len(shared.records("--subject", whole)) == 1 and len(shared.records("--run", whole)) == 8
    if logging == "full":
        assert "output: identical" in shared.run("audit", "replay", later[2]["id"]).stdout

    told = governed.stderr() + governed.http.get("/metrics").text
    for it in [secret, *(parts(response)[1] for response in later)]:
        assert not shared.holds(it[:-1]) and it[:-1] not in told
    assert shared.holds(public) and public in told


def test_a_key_that_fills_its_storage_is_refused_and_loses_nothing(serve, fresh):
    quiet, loud = fresh.key(), fresh.key()
    with serve(
        *SCRIPTED, *SMALL, "--response-storage", "1MiB", data_dir=fresh.path, api_key=quiet.secret
    ) as server:
        # A tool that may not be called costs no token, and its response repeats it.
        large = {
            "tools": [{"type": "function", "name": "f", "padding": "x" * 300_000}],
            "tool_choice": "none",
        }

        def post(path, **body):
            return server.http.post(path, json=body, headers=loud.headers)

        conversation = ok(post("/v1/conversations"))["id"]
        ids = [ok(respond(server, loud, **large))["id"] for _ in range(4)]
        for refused in (
            respond(server, loud),
            respond(server, loud, conversation=conversation),
            post("/v1/conversations"),
            post(f"/v1/conversations/{conversation}/items", items=[{"role": "user", "content": "Olá"}]),
        ):
            assert refusal(refused) == (429, "insufficient_quota") and "--response-storage" in refused.text
        for kept in ids:
            ok(server.http.get(f"/v1/responses/{kept}", headers=loud.headers))
        ok(respond(server, loud, store=False, previous_response_id=ids[0]))
        ok(respond(server, quiet, **large))
        ok(server.http.delete(f"/v1/responses/{ids[0]}", headers=loud.headers))
        ok(respond(server, loud))


def test_a_later_turn_copies_the_text_but_not_the_logprobs_and_long_integers_stay_exact(governed, shared):
    key, number = shared.key("--log-content", "full"), 2**70
    said = [{"role": "user", "content": "a\u2028b\x85c", "order": number}]
    first = ok(respond(governed, key, input=said, top_logprobs=5, metadata={"n": number}, user=number))
    assert ok(governed.http.get(f"/v1/responses/{first['id']}", headers=key.headers)) == first
    assert first["metadata"] == {"n": number} == shared.record(first["id"])["content"]["request"]["metadata"]
    ok(respond(governed, key, previous_response_id=first["id"]))
    question, answer, _ = shared.lines("audit", "export", "--subject", number)[-1]["content"]["input"]
    [part] = first["output"][0]["content"]
    assert question == said[0] and part["logprobs"]
    assert answer["content"] == [{"type": "output_text", "text": part["text"]}]


def test_retention_reaches_an_encrypted_response(serve, fresh):
    with serve(*SCRIPTED, *SMALL, "--retention", "2s", data_dir=fresh.path) as server:
        path = f"/v1/responses/{ok(respond(server))['id']}"
        eventually(lambda: server.http.get(path).status_code == 404)
    assert sum(it["counts"]["stored_responses"] for it in fresh.records() if it["kind"] == "erasure") == 1
