"""Anthropic's clients, and names that a pattern matches, on the governed path."""

import json

import anthropic
import pytest
from folder import MODEL, SCRIPTED, SMALL, chat, ok, refusal


def send(server, text="Hi", user_id=None, **credentials):
    client = anthropic.Anthropic(base_url=server.root, max_retries=0, **credentials)
    messages = [{"role": "user", "content": text}]
    return client.messages.create(model=MODEL, max_tokens=2, messages=messages, metadata={"user_id": user_id})


def test_a_message_takes_a_key_in_either_header_and_is_billed_and_replayed(governed, shared):
    key = shared.key("--budget", 10_000, "--log-content", "full")
    messages = [send(governed, api_key=key.secret), send(governed, auth_token=key.secret)]
    assert shared.spent(key) == sum(
        it.usage.input_tokens + it.usage.cache_read_input_tokens + 2 * it.usage.output_tokens
        for it in messages
    )
    assert shared.record(messages[0].id)["route"] == "POST /v1/messages"
    assert ok(governed.http.post(f"/admin/audit/records/{messages[0].id}/replay"))["output_matches"]
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        send(governed, api_key="wrong")
    with pytest.raises(anthropic.RateLimitError, match="billing_error"):
        send(governed, api_key=shared.key("--budget", 1).secret)


def test_the_user_id_is_the_subject_and_claude_codes_device_outlasts_its_sessions(governed, shared):
    secret = shared.key("--log-content", "full").secret
    plain = send(governed, "numbat", "ivo-7", api_key=secret)
    assert shared.record(plain.id)["subject"] == "ivo-7"
    for session in "ab":
        send(governed, "dugong", json.dumps({"device_id": "d-91", "session_id": session}), api_key=secret)
    for subject, word in [("ivo-7", "numbat"), ("d-91", "dugong")]:
        assert shared.holds(word)
        shared.run("audit", "erase", "--subject", subject)
        assert not shared.holds(word) and not shared.holds(subject)


def test_a_matched_name_is_kept_and_priced_as_its_pattern(serve, fresh):
    names = ("--name", "gpt-4o*", "--name", "gpt-4o-mini*", "--price", "gpt-4o-mini*=0,3000000")
    key = fresh.key("--model", "gpt-4o-mini*", "--budget", 100)
    with serve(*SCRIPTED, *SMALL, *names, data_dir=fresh.path, api_key=key.secret) as server:
        reply = ok(chat(server, model="gpt-4o-mini-2024-07-18"))
        assert (reply["model"], fresh.record(reply["id"])["model"]) == (
            "gpt-4o-mini-2024-07-18",
            "gpt-4o-mini*",
        )
        assert fresh.spent(key) == 6 and not fresh.holds("2024-07-18")
        assert refusal(chat(server, model="gpt-4o-2024-08-06")) == (403, "model_not_allowed")
        for name in ("gpt-5", "gpt-4o-mini" + "x" * 300):
            assert refusal(chat(server, model=name)) == (404, "model_not_found")
