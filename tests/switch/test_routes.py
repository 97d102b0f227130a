"""Shares, fallbacks and shadows, and who may leave the machine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from folder import SCRIPTED, Folder, chat, eventually, ok, refusal, respond
from provider import CUT, HANG, completion, error


def destination(response):
    assert response.status_code == 200, response.text
    return response.headers["x-pavio-destination"]


def test_a_share_sticks_to_a_subject_and_grows_without_losing_any(gateway, provider, route):
    def local_people(text):
        with ThreadPoolExecutor(8) as pool:
            went = pool.map(
                lambda it: destination(chat(gateway, None, text, model=alias, user=f"p{it}", max_tokens=1)),
                range(100),
            )
            return {person for person, place in enumerate(went) if place == "local"}

    alias = route("--to", "own=20%", "--to", "hosted/big", alias="shared")
    few = local_people("Hi")
    assert 8 < len(few) < 32 and local_people("Bye") == few
    route("--to", "hosted/big=0.4", "--to", "own=0.6", alias=alias)
    assert few < (many := local_people("Hi")) and 45 < len(many) < 75


def test_without_a_subject_a_share_sticks_to_a_conversation(gateway, provider, route):
    output = [
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "A"}],
        }
    ]
    provider.answer = lambda body: (
        {"status": "completed", "output": output} if "input" in body else completion()
    )
    alias, seen = route("--to", "own", "--to", "hosted/big", alias="halved"), set()
    for topic in range(12):
        opening = [{"role": "user", "content": f"Topic {topic}"}]
        later = [*opening, {"role": "assistant", "content": "A"}, {"role": "user", "content": "More"}]
        first = respond(gateway, model=alias, input=f"Topic {topic}")
        second = respond(gateway, model=alias, input="More", previous_response_id=ok(first)["id"])
        turns = [chat(gateway, model=alias, messages=it) for it in (opening, later)]
        (place,) = {destination(it) for it in (first, second, *turns)}
        seen.add(place)
    assert seen == {"local", "hosted"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("first", "reply", "code"),
    [
        ("down/big", None, "upstream_unreachable"),
        ("hosted/big", error(503, "busy"), "upstream_failed"),
        ("hosted/big", error(429, "slow down"), "upstream_busy"),
        ("hosted/big", error(429, "pay", "insufficient_quota"), "insufficient_quota"),
        ("hosted/big", error(400, "too long", "context_length_exceeded"), "context_length_exceeded"),
        ("hosted/big", [CUT], "upstream_failed"),
        ("hosted/big", [error(0, "no provider is up")[1]], "upstream_failed"),
        ("gone", None, "model_not_found"),
    ],
)
def test_a_fallback_takes_over_before_the_first_byte(
    gateway, desk, provider, route, first, reply, code, stream
):
    provider.replies, key = [reply], desk.key()
    response = chat(gateway, key, model=route("--to", first, "--fallback", "own", "--force"), stream=stream)
    assert destination(response) == "local"
    (record,) = desk.records("--key", key.name)
    assert (record["model"], record["first_choice"]["model"], record["first_choice"]["error"]) == (
        "own",
        first,
        code,
    )
    assert desk.spent(key) == record["tokens"]["input"] + 2 * record["tokens"]["output"]
    assert desk.json("usage", "--json", "--key", key.name)["traffic"]["upstream_requests"] == (
        reply is not None
    )


def test_a_fallback_takes_a_long_prompt_and_no_bad_request_or_spent_budget(gateway, desk, provider, route):
    alias = route("--to", "own", "--fallback", "hosted/big")
    assert destination(chat(gateway, None, "word " * 2000, model=alias)) == "hosted"
    assert destination(chat(gateway, None, "word " * 950, model=alias, max_tokens=None)) == "hosted"
    assert destination(chat(gateway, None, "word " * 950, model=alias)) == "local"
    assert refusal(chat(gateway, model=alias, temperature=9)) == (400, "invalid_value")
    assert refusal(chat(gateway, desk.key("--budget", 1), model=alias)) == (429, "insufficient_quota")
    assert len(provider.requests) == 2

    provider.replies = [error(400, "no such voice"), HANG]
    back = route("--to", "hosted/big", "--fallback", "own")
    assert chat(gateway, model=back).status_code == 400 and destination(chat(gateway, model=back)) == "local"


def test_a_fallback_takes_what_a_full_queue_refuses(serve, pavio, provider, tmp_path):
    folder = Folder(pavio, tmp_path / "data")
    folder.run("routes", "set", "gpt", "--to", "own", "--fallback", "hosted/big")
    flags = ("--name=own", "--max-queue=1", "--max-context=256", "--kv-memory=8MiB")
    with (
        serve(*SCRIPTED, *flags, f"--upstream=hosted={provider.url}/v1", data_dir=folder.path) as server,
        ThreadPoolExecutor(24) as pool,
    ):
        ask = lambda it: chat(server, None, f"{it} " * 40, model="gpt", max_tokens=20)  # noqa: E731
        assert set(map(destination, pool.map(ask, range(24)))) == {"local", "hosted"}
    assert {it["first_choice"]["error"] for it in folder.records() if "first_choice" in it} == {"queue_full"}


def test_a_shadow_is_on_record_and_never_affects_the_reply(gateway, desk, provider, route):
    key = desk.key("--budget", 10_000)
    response = chat(gateway, key, model=route("--to", "hosted/big", "--shadow", "own"), user="bia")
    assert ok(response)["choices"][0]["message"]["content"] == "Hosted."
    (shadow,) = eventually(lambda: [it for it in desk.records("--key", key.name) if "copy_of" in it])
    assert (shadow["copy_of"], shadow["model"], shadow["subject"]) == (
        response.headers["x-request-id"],
        "own",
        "bia",
    )
    assert desk.record(shadow["id"])["content"]["output"][0]["text"]
    assert (
        desk.spent(key) == 250 and desk.json("usage", "--json", "--key", key.name)["traffic"]["requests"] == 1
    )

    spent, num_sent = desk.key("--budget", 0), len(provider.requests)
    assert chat(gateway, spent, model=route("--to", "own", "--shadow", "hosted/big")).status_code == 429

    provider.replies = [HANG]
    for candidate in ("hosted/big", "down/big", "gone"):
        alias = route("--to", "own", "--shadow", candidate, "--force")
        assert destination(chat(gateway, key, model=alias)) == "local"
    eventually(lambda: len(desk.records("--key", key.name)) == 8)
    assert (len(provider.requests), len(desk.records("--key", spent.name))) == (num_sent + 1, 1)
    traffic = desk.json("usage", "--json", "--key", key.name)["traffic"]
    assert (traffic["requests"], traffic["upstream_share"], traffic["upstream_copies"]) == (4, 0.25, 1)
    assert desk.json("audit", "erase", "--subject", "bia")["records"] == 2


def test_nothing_leaves_but_by_a_route_or_a_key_that_names_the_model(gateway, desk, provider, route):
    alias, plain, named = route("--to", "hosted/big"), desk.key(), desk.key("--model", "hosted/big,own")
    for key, model in [(None, "hosted/big"), (plain, "hosted/big"), (named, "hosted/other"), (named, alias)]:
        assert refusal(chat(gateway, key, model=model)) == (403, "model_not_allowed")
    assert refusal(chat(gateway, model="gpt-unknown")) == (404, "model_not_found")
    assert not provider.requests
    assert destination(chat(gateway, named, model="hosted/big")) == "hosted"
    assert destination(chat(gateway, desk.key("--model", alias), model=alias)) == "hosted"
    assert [it["id"] for it in ok(gateway.http.get("/v1/models", headers=named.headers))["data"]] == [
        "own",
        "hosted/big",
    ]


def test_a_local_only_key_stays_whatever_a_route_says(gateway, desk, provider, route):
    hosted, split = (
        route("--to", "hosted/big"),
        route("--to", "hosted/big=99", "--to", "own=1", "--shadow", "hosted/big"),
    )
    behind, ahead = (
        route("--to", "hosted/big", "--fallback", "own"),
        route("--to", "own", "--fallback", "hosted/big"),
    )
    key = desk.key("--local-only", "--model", f"hosted/big,{hosted},{split},{behind},{ahead}")
    for model in ("hosted/big", hosted):
        assert refusal(chat(gateway, key, model=model)) == (403, "local_only")
    for model in (split, behind, ahead):
        assert destination(chat(gateway, key, model=model)) == "local"
    assert refusal(chat(gateway, key, "word " * 2000, model=ahead)) == (400, "context_length_exceeded")
    assert {it["id"] for it in ok(gateway.http.get("/v1/models", headers=key.headers))["data"]} == {
        split,
        behind,
        ahead,
    }
    assert not provider.requests and "local only" in desk.run("keys", "list").stdout


def test_usage_shows_what_left_and_what_staying_saved(gateway, desk, provider, route):
    key, alias = desk.key(), route("--to", "hosted/big")
    ok(chat(gateway, key, model=alias))
    route("--to", "own", alias=alias)
    used = [ok(chat(gateway, key, model=alias))["usage"] for _ in range(3)]
    ok(chat(gateway, key, model="own"))
    saved = sum(9 * it["prompt_tokens"] + 18 * it["completion_tokens"] for it in used)
    traffic = desk.json("usage", "--json", "--key", key.name)["traffic"]
    assert (traffic["requests"], traffic["upstream_share"], traffic["saved"]) == (5, 0.2, {"USD": str(saved)})
    assert "1 of 5 requests left the machine: 20.0%" in desk.run("usage", "--key", key.name).stdout
    assert desk.run("audit", "replay", desk.records("--key", key.name)[1]["id"]).stdout.endswith(
        "identical\n"
    )


def test_each_undo_goes_one_further_back_and_all_is_on_record(gateway, desk, provider, route):
    alias = route("--to", "hosted/a", alias="team/gpt-4*")
    for model in ("hosted/b", "hosted/c"):
        route("--to", model, alias=alias)
    desk.run("routes", "delete", alias)
    assert refusal(chat(gateway, model="team/gpt-4o")) == (404, "model_not_found")
    for model in "cba":
        desk.run("routes", "undo", alias)
        ok(chat(gateway, model="team/gpt-4o"))
        assert provider.last.body["model"] == model
    assert "nothing to undo" in desk.run("routes", "undo", alias, status=1).stderr
    assert [it["version"] for it in desk.lines("routes", "history", alias, "--json")] == [1, 2, 3, 4, 5, 6, 7]
    kinds = [it["kind"] for it in desk.records() if it.get("name") == alias]
    assert kinds == [*["route_set"] * 3, "route_deleted", *["route_undone"] * 3]
    assert ok(gateway.http.get("/v1/models/team/gpt-4o"))["pricing"]["input"] == "10000000"
    assert json.dumps(alias) in gateway.http.get("/admin/routes").text
    desk.run("audit", "verify")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to", "onw"], "has no model `onw`; a route may lead to: own, hosted/MODEL"),
        (["--to", "own", "--fallback", "hostde/big"], "has no model `hostde/big`"),
        (["--to", "own=10"], "add up to 10%"),
        (["--to", "own=1", "--to", "hosted/big"], "write 1% with its sign"),
        (["--to", "own=0,1", "--to", "hosted/big"], "is not a share"),
        (["--to", "own", "--to", "own"], "two shares"),
        (["--to", "hosted/big,own"], "give each model apart"),
    ],
)
def test_a_mistaken_route_changes_nothing(gateway, desk, route, flags, message):
    alias = route("--to", "own")
    assert message in desk.run("routes", "set", alias, *flags, status=1).stderr
    assert len(desk.lines("routes", "history", alias, "--json")) == 1
