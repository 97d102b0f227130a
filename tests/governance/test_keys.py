import socket
import stat

import httpx
import openai
import pytest
from folder import MODEL, SCRIPTED, SMALL, Key, chat, complete, ok, refusal, respond


def test_a_server_is_open_to_local_programs_until_its_first_key(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        port = server.root.rsplit(":", 1)[1]

        def models(**headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return refusal(server.http.get("/v1/models", headers=headers))

        assert models() == models(origin=server.root) == models(host=f"localhost:{port}") == (200, None)
        for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
            assert models(origin=origin) == (403, "foreign_origin")
        assert models(sec_fetch_site="cross-site") == (403, "foreign_origin")
        assert models(host=f"example.com:{port}") == (403, "foreign_host")
        assert refusal(server.http.get("/admin/keys")) == (401, "invalid_api_key")
        assert fresh.record(ok(complete(server))["id"])["key"] is None

        key = fresh.key("--budget", 5)
        assert models() == (401, "invalid_api_key")
        assert models(**key.headers, origin="https://example.com", host="example.com") == (200, None)
        assert refusal(complete(server, key)) == (403, "price_not_set")
        fresh.run("keys", "revoke", key.name)
        assert models() == (401, "invalid_api_key")
        assert server.health()["status"] == "ok"


def test_a_server_without_keys_does_not_listen_on_a_network_unasked(fresh):
    result = fresh.run("serve", MODEL, "--host", "0.0.0.0", "--port", 0, status=1)
    assert "pavio keys create" in result.stderr and "--allow-anonymous" in result.stderr


def test_a_taken_port_is_reported_before_the_model_loads(fresh):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = fresh.run("serve", "no-such-model", "--port", taken.getsockname()[1], status=1)
    assert "--port" in result.stderr


def test_a_key_is_stored_only_as_a_hash_in_private_files(governed, shared):
    key = shared.key()
    ok(complete(governed, key))
    assert not shared.holds(key.secret.removeprefix("pavio-")) and key.secret not in governed.stderr()
    assert key.secret not in shared.run("keys", "list").stdout
    for path in [shared.path, *shared.path.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    assert "exists" in shared.run("keys", "create", key.name, status=1).stderr


ADMIN_ROUTES = [
    ("GET", "/admin/keys"),
    ("POST", "/admin/keys"),
    ("PATCH", "/admin/keys/k"),
    ("DELETE", "/admin/keys/k"),
    ("GET", "/admin/audit/records"),
    ("GET", "/admin/audit/records/x"),
    ("POST", "/admin/audit/records/x/replay"),
    ("GET", "/admin/audit/export"),
    ("GET", "/admin/audit/checkpoint"),
    ("POST", "/admin/audit/verify"),
    ("POST", "/admin/audit/erase"),
    ("GET", "/admin/usage"),
    ("GET", "/admin/adapters"),
    ("POST", "/admin/adapters"),
    ("DELETE", "/admin/adapters/a"),
]
ROUTES = [
    *(("POST", f"/v1/{name}") for name in ("chat/completions", "completions", "responses", "embeddings")),
    *(("GET", f"/v1/{name}") for name in ("models", f"models/{MODEL}", "responses/resp_1", "nothing")),
    ("DELETE", "/v1/responses/resp_1"),
    ("PUT", "/v1/models"),
    ("POST", "/tokenize"),
    ("POST", "/detokenize"),
]


def test_every_route_but_health_needs_a_key_and_admin_routes_an_admin_key(governed, shared):
    user = shared.key()
    with httpx.Client(base_url=governed.root, trust_env=False) as nobody:
        assert nobody.get("/health").status_code == 200
        for method, path in ROUTES + ADMIN_ROUTES:
            assert refusal(nobody.request(method, path)) == (401, "invalid_api_key"), path
        for method, path in ADMIN_ROUTES:
            assert refusal(nobody.request(method, path, headers=user.headers)) == (403, "admin_key_required")
    with pytest.raises(openai.AuthenticationError):
        governed.client.with_options(api_key=user.secret[:-1]).models.list()


def test_a_revoked_or_expired_key_is_refused_from_the_next_request(governed, shared):
    key = shared.key("--expires", "2999-12-31")
    ok(complete(governed, key))
    shared.run("keys", "update", key.name, "--expires", "2020-01-01")
    assert refusal(complete(governed, key)) == (401, "key_expired")
    shared.run("keys", "update", key.name, "--unset", "expires")
    ok(complete(governed, key))
    assert "revoked" in shared.run("keys", "revoke", key.name).stdout
    assert refusal(complete(governed, key)) == (401, "key_revoked")
    errors = [record.get("error") for record in shared.records("--key", key.name)]
    assert errors == [None, "key_expired", None, "key_revoked"]
    events = [record["kind"] for record in shared.records() if record.get("name") == key.name]
    assert events == ["key_created", "key_updated", "key_updated", "key_revoked"]


def test_a_key_sees_and_uses_only_its_models(governed, shared):
    key = shared.key("--model", "other-name")
    assert [model["id"] for model in ok(governed.http.get("/v1/models", headers=key.headers))["data"]] == [
        "other-name"
    ]
    ok(complete(governed, key, model="other-name"))
    assert refusal(complete(governed, key)) == (403, "model_not_allowed")
    embed = {"model": "all-MiniLM-L6-v2", "input": "Hi"}
    assert governed.http.post("/v1/embeddings", json=embed, headers=key.headers).status_code == 403
    assert MODEL not in complete(governed, key, model="unknown").text


def test_a_rate_limit_says_how_long_to_wait(governed, shared):
    key = shared.key("--rate-limit", 2)
    replies = [complete(governed, key, max_tokens=0) for _ in range(3)]
    assert [refusal(reply) for reply in replies] == [(200, None), (200, None), (429, "rate_limit_exceeded")]
    assert 1 <= int(replies[2].headers["retry-after"]) <= 60


def test_keys_share_neither_the_prefix_cache_nor_stored_responses(governed, shared):
    def cached(key):
        return ok(chat(governed, key))["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, second = shared.key(), shared.key("--log-content", "full")
    assert cached(first) == 0 and cached(first) > 0 and cached(second) == 0
    for owner, other in [(first, second), (second, first)]:
        stored = ok(respond(governed, owner))
        path = f"/v1/responses/{stored['id']}"
        for method in ("GET", "DELETE"):
            assert governed.http.request(method, path, headers=other.headers).status_code == 404
        assert respond(governed, other, previous_response_id=stored["id"]).status_code == 400
        assert respond(governed, other, input=[{"id": stored["output"][0]["id"]}]).status_code == 400
        assert ok(governed.http.get(path, headers=owner.headers)) == stored
        ok(respond(governed, owner, previous_response_id=stored["id"]))
        ok(governed.http.delete(path, headers=owner.headers))
        assert governed.http.get(path, headers=owner.headers).status_code == 404


def test_keys_over_http(governed, shared):
    made = ok(governed.http.post("/admin/keys", json={"name": "web", "budget": 6, "monthly": True}))
    key = Key("web", made["key"])
    assert refusal(complete(governed, key)) == (429, "insufficient_quota")
    changed = ok(governed.http.patch("/admin/keys/web", json={"budget": "7.50", "models": None}))
    assert (changed["budget"], changed["monthly"]) == ("7.50", True)
    ok(complete(governed, key))
    listed = next(row for row in ok(governed.http.get("/admin/keys"))["data"] if row["name"] == "web")
    assert (listed["spent"], listed["currency"]) == ("7", "BRL")

    assert refusal(governed.http.post("/admin/keys", json={"name": "web"})) == (409, "key_exists")
    for bad in ({"name": "x", "bugdet": 5}, {"name": "x", "budget": -1}, {"name": "a b"}, {"name": 1}, {}):
        assert governed.http.post("/admin/keys", json=bad).status_code == 400, bad
    assert refusal(governed.http.delete("/admin/keys/nobody")) == (404, "key_not_found")
    assert ok(governed.http.delete("/admin/keys/web"))["revoked"]
    assert refusal(complete(governed, key)) == (401, "key_revoked")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("keys", "create", "k", "--budget", "12,50"), "write it with a point"),
        (("keys", "create", "k", "--expires", "31/12/2030"), "2030-12-31"),
        (("keys", "create", "k", "--monthly"), "needs a `budget`"),
        (("keys", "list"), "there is no ledger"),
        (("audit", "verify"), "there is no ledger"),
        (("serve", "--price", "0,10,0,40"), "with decimal points"),
        (("serve", "--retention", "6m"), "`mo` for months"),
        (("serve", "--currency", "R$"), "such as BRL"),
        (("serve", "--redact", "("), "unclosed group"),
    ],
)
def test_a_mistake_is_named(fresh, args, words):
    result = fresh.run(*args, status=None)
    assert result.returncode != 0 and words in result.stderr


def test_no_adapter_is_loaded_without_a_folder_for_them(governed):
    assert refusal(governed.http.post("/admin/adapters", json={"name": "a"})) == (403, "no_adapter_folder")


def test_settings_are_read_as_an_operator_means_them(fresh):
    key = fresh.key("--budget", 5, "--monthly", "--model", "a, b", "--model", "c")
    fresh.run("keys", "update", key.name, "--unset", "budget")
    [row] = fresh.lines("keys", "list", "--json")
    assert (row["budget"], row["monthly"], row["models"]) == (None, False, ["a", "b", "c"])
    assert "too far off" in fresh.run("keys", "update", key.name, "--expires", "9999-12-31", status=2).stderr
    fresh.run("keys", "revoke", key.name)
    assert "revoked" in fresh.run("keys", "update", key.name, "--admin", status=1).stderr
