"""Requests that pass to a hosted API, as they are or in its own dialect, and how it can fail them."""

import json
import threading
import time

import anthropic
import openai
import pytest
from folder import CHAT, SCRIPTED, Folder, chat, eventually, ok, refusal, respond
from provider import CUT, HANG, SECRET, chunk, chunks, completion, error, providing

HI = [{"role": "user", "content": "Hi"}]
LISBON = [{"role": "user", "content": "What is the weather in Lisbon?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather.", "parameters": CITY}


def claude(server):
    return anthropic.Anthropic(base_url=server.root, api_key=server.api_key, max_retries=0)


def record_of(desk, response):
    return desk.record(response.headers["x-request-id"])


def test_a_request_and_its_reply_pass_with_what_pavio_does_not_know(gateway, desk, provider, route):
    alias, key = route("--to", "hosted/big"), desk.key()
    provider.replies = [completion(novelty={"id": 2**70})]
    body = {"model": alias, "messages": HI, "audio": {"voice": "alloy"}, "future": [2**70], "user": "ana"}
    response = gateway.http.post(
        CHAT, json=body, headers=key.headers | {"cookie": "mine", "x-pavio-run": "r1"}
    )

    assert (provider.last.path, provider.last.body) == (CHAT, body | {"model": "big"})
    assert provider.last.headers["authorization"] == f"Bearer {SECRET}"
    assert not {"cookie", "x-pavio-run"} & {name.lower() for name in provider.last.headers}
    assert key.secret not in f"{provider.last.headers}"
    assert ok(response) == completion(novelty={"id": 2**70}, id=response.headers["x-request-id"], model=alias)
    record = record_of(desk, response)
    assert (record["model"], record["alias"], record["destination"]) == ("hosted/big", alias, "hosted")
    assert (record["subject"], record["content"]["output"][0]["text"]) == ("ana", "Hosted.")
    assert response.headers["x-pavio-destination"] == "hosted"
    assert desk.spent(key) == 11 * 10 + 7 * 20 and "estimated" not in record


@pytest.mark.parametrize("wants_usage", [False, True])
def test_a_stream_passes_as_it_comes_and_is_billed_by_its_count(gateway, desk, provider, route, wants_usage):
    has_read = threading.Event()
    first, rest = chunks("Olá", ", mundo")[:2], chunks("Olá", ", mundo")[2:]
    provider.replies = [[*first, lambda: has_read.wait(60) or pytest.fail("it was held back"), *rest]]
    options = {"stream_options": {"include_usage": True}} if wants_usage else {}
    alias, got = route("--to", "hosted/big"), []
    for it in gateway.client.chat.completions.create(model=alias, messages=HI, stream=True, **options):
        got.append(it)
        if it.choices and it.choices[0].delta.content:
            has_read.set()
    assert "".join(it.choices[0].delta.content or "" for it in got if it.choices) == "Olá, mundo"
    assert [it.usage.total_tokens for it in got if not it.choices] == ([18] if wants_usage else [])
    assert {it.model for it in got} == {alias}
    assert desk.record(got[0].id)["tokens"] == {"input": 11, "cached": 0, "output": 7}


def test_the_upstreams_key_is_never_stored_or_shown(gateway, desk, provider, route):
    alias = route("--to", "hosted/big")
    provider.replies = [
        error(401, f"Incorrect API key provided: {SECRET[:8]}***{SECRET[-4:]}"),
        error(400, f"bad header Bearer {SECRET}", code=SECRET),
        (200, json.dumps(completion(SECRET)).replace("/", r"\/").replace("=", r"\u003D").encode(), {}),
        chunks(SECRET),
    ]
    responses = [
        chat(gateway, model=alias, stream=is_streamed) for is_streamed in (False, False, False, True)
    ]
    assert refusal(responses[0]) == (502, "upstream_key_refused")
    assert "PAVIO_UPSTREAM_HOSTED_KEY" in responses[0].text and SECRET[-4:] not in responses[0].text
    assert not any(SECRET in it.text for it in responses)
    assert not desk.holds(SECRET) and SECRET not in gateway.stderr()


@pytest.mark.parametrize(
    ("reply", "expected", "is_billed"),
    [
        (HANG, (504, "upstream_timeout"), True),
        ((200, b"<html>", {}), (502, "upstream_failed"), True),
        ({"object": "list"}, (502, "upstream_failed"), True),
        ({"error": {"message": "no provider is up"}}, (502, "upstream_failed"), False),
        (error(500, "oops"), (502, "upstream_failed"), False),
        (error(307, "moved", headers={"location": "/elsewhere"}), (502, "upstream_failed"), False),
        (
            error(429, "slow down", "rate_limit_exceeded", {"retry-after": "7"}),
            (429, "rate_limit_exceeded"),
            False,
        ),
        (
            error(400, "This model's maximum context length is 8 tokens"),
            (400, "context_length_exceeded"),
            False,
        ),
        (error(400, "Ana is not allowed", "content_policy"), (400, "content_policy"), False),
    ],
)
def test_a_failure_is_a_clear_error_with_its_record(
    gateway, desk, provider, route, reply, expected, is_billed
):
    provider.replies = [reply]
    response = chat(gateway, model=route("--to", "hosted/big"))
    assert refusal(response) == expected and len(provider.requests) == 1
    assert response.headers.get("retry-after") == ("7" if expected[0] == 429 else None)
    record = record_of(desk, response)
    assert record["destination"] == "hosted" and record["error"].startswith(("upstream_", "context_"))
    assert (record.get("estimated", False), record["tokens"]["input"] > 0) == (is_billed, is_billed)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ([CUT], "upstream_failed"),
        ([], "upstream_failed"),
        ([HANG], "upstream_timeout"),
        ([*[{"type": "ping"}, lambda: time.sleep(0.5)] * 20, CUT], "upstream_timeout"),
        ([error(0, "gone")[1]], "upstream_failed"),
    ],
)
def test_a_stream_that_breaks_raises_and_is_billed_by_an_estimate(
    gateway, desk, provider, route, ending, code
):
    provider.replies = [[chunk(content="12345678"), *ending]]
    alias, got = route("--to", "hosted/big", "--fallback", "own"), []
    with pytest.raises(openai.APIError):
        got.extend(gateway.client.chat.completions.create(model=alias, messages=HI, stream=True))
    assert [it.choices[0].delta.content for it in got if it.choices] == ["12345678"]
    record = desk.record(got[0].id)
    assert (record["outcome"], record["error"], record["estimated"]) == ("failed", code, True)
    assert record["tokens"]["output"] == 2 and "first_choice" not in record


@pytest.mark.parametrize("reply", [completion("12345678", usage=None), chunks("12345678", usage=None)])
def test_a_reply_without_usage_is_a_flagged_estimate(gateway, desk, provider, route, reply):
    provider.replies, key = [reply], desk.key()
    response = chat(gateway, key, model=route("--to", "hosted/big"), stream=isinstance(reply, list))
    record = record_of(desk, response)
    assert (record["outcome"], record["estimated"], record["tokens"]["output"]) == ("completed", True, 2)
    assert desk.spent(key) == 10 * record["tokens"]["input"] + 40 > 40
    assert "are estimates" in desk.run("usage", "--key", key.name).stdout


def test_a_client_that_leaves_is_billed_for_what_came(gateway, desk, provider, route):
    provider.replies, key = [[chunk(content="12345678"), HANG]], desk.key()
    body = {"model": route("--to", "hosted/big"), "messages": HI, "stream": True}
    with gateway.http.stream("POST", CHAT, json=body, headers=key.headers) as response:
        next(response.iter_lines())
    (record,) = eventually(lambda: desk.records("--key", key.name))
    assert (record["outcome"], record["estimated"], record["tokens"]["output"]) == ("cancelled", True, 2)


def test_a_budget_holds_although_the_upstream_counts_a_token_for_every_byte(gateway, desk, provider, route):
    def dearest(body):
        usage = {
            "prompt_tokens": len(body["messages"][0]["content"].encode()) + 10,
            "completion_tokens": body["max_tokens"],
        }
        return completion(usage=usage)

    provider.answer, key, alias = dearest, desk.key("--budget", 5000), route("--to", "hosted/big")
    assert refusal(chat(gateway, key, model=alias, max_tokens=100, n=3)) == (429, "insufficient_quota")
    assert not provider.requests
    statuses = [chat(gateway, key, "ação" * 20, model=alias, max_tokens=None).status_code for _ in range(3)]
    assert statuses == [200, 429, 429] and 4000 < desk.spent(key) <= 5000
    assert [it.get("destination") for it in desk.records("--key", key.name)] == [None, "hosted", None, None]


def test_a_budget_leaves_out_what_nothing_bounds(gateway, desk, provider, route):
    key, alias = desk.key("--budget", 10**9), route("--to", "hosted/big")
    tools = [{"type": "x_search"}, {"type": "function", "function": FUNCTION | {"default": {"type": "file"}}}]
    response = chat(gateway, key, model=alias, tools=tools)
    assert (
        response.headers["x-pavio-omitted-tools"] == "x_search" and provider.last.body["tools"] == tools[1:]
    )
    document = [{"role": "user", "content": [{"type": "file", "file": {"file_data": "AAAA"}}]}]
    for fields in ({"web_search_options": {}}, {"messages": document}, {"service_tier": "priority"}):
        assert refusal(chat(gateway, key, model=alias, **fields)) == (400, "unsupported_value")
        assert chat(gateway, model=alias, **fields).status_code == 200


def test_a_type_hides_no_text_from_a_budget(gateway, desk, provider, route):
    key, alias, text = desk.key("--budget", 10**6), route("--to", "hosted/big"), "word " * 40_000
    for message in ({"type": "image", "content": text}, {"content": [{"type": "image", "text": text}]}):
        refused = chat(gateway, key, model=alias, messages=[{"role": "user"} | message])
        assert refusal(refused) == (429, "insufficient_quota")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}
    ok(chat(gateway, key, model=alias, messages=[{"role": "user", "content": [image]}]))


def test_what_pavio_added_is_mended_when_it_is_refused(gateway, desk, provider, route):
    provider.replies = [
        error(400, "Unknown field: stream_options"),
        error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."),
        error(400, "max_tokens is too large: 16384"),
    ]
    key, alias = desk.key("--budget", 10**9), route("--to", "hosted/big")
    assert chat(gateway, key, model=alias, max_tokens=None, stream=True).status_code == 200
    assert provider.last.body == {
        "model": "big",
        "messages": HI,
        "stream": True,
        "max_completion_tokens": 4096,
    }
    # The client's own limit is not Pavio's to change.
    provider.replies = [error(400, "max_tokens is too large: 9000")]
    assert chat(gateway, key, model=alias, max_tokens=9000).status_code == 400


MESSAGE = {"id": "msg_theirs", "type": "message", "role": "assistant", "model": "big-2026", "content": []}
CLAUDE_STREAM = [
    {"type": "ping"},
    {
        "type": "message_start",
        "message": MESSAGE
        | {
            "usage": {
                "input_tokens": 3,
                "cache_read_input_tokens": 20,
                "cache_creation_input_tokens": 5,
                "output_tokens": 1,
            }
        },
    },
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Looking."}},
    {"type": "content_block_stop", "index": 0},
    {
        "type": "content_block_start",
        "index": 1,
        "content_block": {"type": "tool_use", "id": "toolu_1", "name": "now", "input": {}},
    },
    {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": ""}},
    {"type": "content_block_stop", "index": 1},
    {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use", "stop_sequence": None},
        "usage": {"output_tokens": 9},
    },
    {"type": "message_stop"},
]


def test_anthropics_messages_pass_with_their_betas_and_without_local_thinking(gateway, desk, provider, route):
    provider.replies, alias = [CLAUDE_STREAM], route("--to", "anthropic/big")
    thoughts = [{"type": "thinking", "thinking": "Hm.", "signature": it} for it in ("cGF2aW8=", "theirs")]
    messages = [*HI, {"role": "assistant", "content": thoughts}, *HI]
    headers = {"anthropic-beta": "new-2027"}
    with claude(gateway).messages.stream(
        model=alias, max_tokens=9, messages=messages, extra_headers=headers
    ) as it:
        message = it.get_final_message()
    sent = provider.last
    assert (sent.path, sent.headers["x-api-key"], sent.headers["anthropic-beta"]) == (
        "/v1/messages",
        SECRET,
        "new-2027",
    )
    assert "authorization" not in sent.headers and sent.body["messages"][1]["content"] == thoughts[1:]
    assert (message.model, message.stop_reason, message.content[1].id) == (alias, "tool_use", "toolu_1")
    record = desk.record(message.id)
    assert record["tokens"] == {"input": 28, "cached": 20, "output": 9}
    assert record["content"]["output"][0]["tool_calls"] == [
        {"id": "toolu_1", "name": "now", "arguments": "{}"}
    ]
    assert claude(gateway).messages.count_tokens(model=alias, messages=HI).input_tokens > 0
    assert len(provider.requests) == 1


def test_a_chat_is_written_in_anthropics_dialect(gateway, provider, route):
    provider.replies = [CLAUDE_STREAM]
    call = {
        "id": "call.1",
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city":"Rio"}'},
    }
    messages = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call.1", "content": "Sunny"},
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lGODlh"}}],
        },
    ]
    with gateway.client.chat.completions.stream(
        model=route("--to", "anthropic/big"),
        messages=messages,
        tools=[{"type": "function", "function": FUNCTION | {"strict": True}}],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=1.5,
        stop="END",
        stream_options={"include_usage": True},
    ) as stream:
        reply = stream.get_final_completion()
    text = lambda it: {"type": "text", "text": it}  # noqa: E731
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": "R0lGODlh"}}
    assert provider.last.headers["anthropic-version"] == "2023-06-01"
    assert provider.last.body == {
        "model": "big",
        "system": [text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("Hi")]},
            {
                "role": "assistant",
                "content": [
                    {"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {"city": "Rio"}}
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "call_1", "content": [text("Sunny")]},
                    image,
                ],
            },
        ],
        "tools": [{"name": "get_weather", "description": "The weather.", "input_schema": CITY}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "stop_sequences": ["END"],
        "temperature": 1,
        "max_tokens": 16384,
        "stream": True,
    }
    message = reply.choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("Looking.", "{}")
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("tool_calls", 37)


def test_parallel_calls_at_one_index_reach_anthropics_client_apart(gateway, provider, route):
    def call(call_id, name, arguments):
        return chunk(
            tool_calls=[{"index": 0, "id": call_id, "function": {"name": name, "arguments": arguments}}]
        )

    provider.replies = [
        [
            call("a", "now", ""),
            call("b", "get_weather", '{"city":'),
            call(None, None, '"Rio"}'),
            *chunks()[1:],
        ]
    ]
    with claude(gateway).messages.stream(
        model=route("--to", "hosted/big"), max_tokens=9, messages=HI
    ) as stream:
        message = stream.get_final_message()
    assert [(it.name, it.input) for it in message.content] == [("now", {}), ("get_weather", {"city": "Rio"})]
    assert (message.stop_reason, message.usage.input_tokens, message.usage.output_tokens) == (
        "tool_use",
        11,
        7,
    )


def test_responses_are_converted_for_an_upstream_that_has_only_chat(serve, pavio, tmp_path):
    folder = Folder(pavio, tmp_path / "data")
    folder.run("routes", "set", "gpt", "--to", "plain/big")
    with (
        providing() as provider,
        serve(f"--upstream=plain={provider.url}/v1", data_dir=folder.path) as server,
    ):
        provider.replies = [(404, {"detail": "Not Found"}, {})]
        first = server.client.responses.create(model="gpt", input="Hi")
        second = server.client.responses.create(model="gpt", input="More", previous_response_id=first.id)
        assert server.health()["status"] == "ok" and "NaN" not in server.http.get("/metrics").text
    assert second.output_text == "Hosted." and [it.path for it in provider.requests] == [
        "/v1/responses",
        CHAT,
        CHAT,
    ]
    assert [it["content"] for it in provider.last.body["messages"]] == ["Hi", "Hosted.", "More"]
    assert "authorization" not in provider.last.headers and not folder.holds("Hosted.")


def test_embeddings_and_a_batch_follow_a_route(gateway, desk, provider, route):
    vectors = {"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [0.5]}]}
    provider.replies, alias = (
        [vectors | {"usage": {"prompt_tokens": 4, "total_tokens": 4}}],
        route("--to", "hosted/big"),
    )
    response = gateway.http.post("/v1/embeddings", json={"model": alias, "input": "Hi"})
    assert ok(response)["data"] == vectors["data"] and record_of(desk, response)["cost"] == "40"
    mixed = route("--to", "hosted/big", "--to", "hosted/small")
    assert refusal(gateway.http.post("/v1/embeddings", json={"model": mixed, "input": "Hi"})) == (
        400,
        "unsupported_value",
    )

    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"model": alias, "messages": HI}}
    file = gateway.client.files.create(file=("a.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = gateway.client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    eventually(lambda: gateway.client.batches.retrieve(batch.id).status == "completed")
    assert (
        "Hosted."
        in gateway.client.files.content(gateway.client.batches.retrieve(batch.id).output_file_id).text
    )


@pytest.fixture(scope="module")
def chain(serve, pavio, tmp_path_factory):
    """A server with no model, whose two upstreams are one real server, in each of its dialects."""
    folder = Folder(pavio, tmp_path_factory.mktemp("chain") / "data")
    for name in ("openai", "anthropic"):
        folder.run("routes", "set", f"via-{name}", "--to", f"{name}/big")
    with serve(*SCRIPTED, "--name=big", "--max-context=1024", "--kv-memory=64MiB") as hosted:
        flags = (f"--upstream=openai={hosted.base_url}", f"--upstream=anthropic={hosted.root}")
        with serve(*flags, data_dir=folder.path) as server:
            yield server


def round_trip_by_chat(server, model, stream):
    def ask(messages):
        fields = {
            "model": model,
            "messages": messages,
            "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
        }
        if not stream:
            return server.client.chat.completions.create(**fields).choices[0].message
        with server.client.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0].message

    (call,) = (first := ask(LISBON)).tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
    return json.loads(call.function.arguments), ask([*LISBON, first, result]).content


def round_trip_by_responses(server, model, stream):
    def ask(**fields):
        fields |= {"model": model, "tools": [{"type": "function"} | FUNCTION]}
        if not stream:
            return server.client.responses.create(**fields)
        with server.client.responses.stream(**fields) as events:
            return events.get_final_response()

    (call,) = (first := ask(input=LISBON)).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21 degrees"}
    by_reference = ask(input=[*LISBON, {"type": "item_reference", "id": call.id}, result])
    second = ask(input=[result], previous_response_id=first.id)
    assert server.client.responses.retrieve(second.id).output_text == by_reference.output_text
    assert (second.previous_response_id, second.model) == (first.id, model)
    return json.loads(call.arguments), second.output_text


def round_trip_by_messages(server, model, stream):
    def ask(messages):
        fields = {
            "model": model,
            "messages": messages,
            "max_tokens": 99,
            "tools": [{"name": "get_weather", "input_schema": CITY}],
        }
        if not stream:
            return claude(server).messages.create(**fields).content
        with claude(server).messages.stream(**fields) as events:
            return events.get_final_message().content

    (call,) = first = ask(LISBON)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "21 degrees"}
    turns = [{"role": "assistant", "content": first}, {"role": "user", "content": [result]}]
    return call.input, ask([*LISBON, *turns])[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("upstream", ["openai", "anthropic"])
@pytest.mark.parametrize("round_trip", [round_trip_by_chat, round_trip_by_responses, round_trip_by_messages])
def test_each_sdk_calls_a_tool_through_either_kind_of_upstream(chain, round_trip, upstream, stream):
    assert round_trip(chain, f"via-{upstream}", stream) == ({"city": "Lisbon"}, "It is 21 degrees in Lisbon.")


def test_a_stored_conversation_moves_between_an_upstream_and_the_local_model(gateway, provider, route):
    def hosted(_):
        text = {"type": "output_text", "text": "Hosted.", "annotations": []}
        output = [
            {"type": "reasoning", "id": "rs_theirs", "summary": []},
            {"type": "web_search_call", "id": "ws_theirs", "status": "completed"},
            {"type": "message", "id": "msg_theirs", "role": "assistant", "content": [text]},
        ]
        return {
            "id": "resp_theirs",
            "status": "completed",
            "output": output,
            "usage": {"input_tokens": 5, "output_tokens": 2},
        }

    provider.answer, alias = hosted, route("--to", "hosted/big")
    first = ok(respond(gateway, model=alias, novelty=1))
    assert provider.last.body == {
        "model": "big",
        "input": "Hi",
        "max_output_tokens": 2,
        "novelty": 1,
        "store": False,
    }
    route("--to", "own", alias=alias)
    second = ok(respond(gateway, model=alias, previous_response_id=first["id"], input="Again"))
    route("--to", "hosted/big", alias=alias)
    ok(respond(gateway, model=alias, previous_response_id=second["id"], input="Last"))
    sent = provider.last.body
    assert [it.get("role", it.get("type")) for it in sent["input"]] == [
        "user",
        "web_search_call",
        *["assistant", "user"] * 2,
    ]
    assert "previous_response_id" not in sent and not any("id" in it for it in sent["input"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--upstream=https://host.example/v1"], "takes a name and a base URL"),
        (["--upstream=a=host.example"], "should look like"),
        (["--upstream=a=https://me:hunter2@host.example"], "put the key in its variable"),
        (["--upstream=a=http://127.0.0.1:1", "--upstream=A=http://127.0.0.1:1"], "another has that name"),
        (["--upstream=a=http://127.0.0.1:1", "--upstream-api=b=anthropic"], "no --upstream does"),
        (["--upstream=a=http://127.0.0.1:1", "--name=gpt"], "are for a local MODEL"),
        (
            [*SCRIPTED, "--name=a/own", "--upstream=a=http://127.0.0.1:1"],
            "would pass for one of the upstream",
        ),
    ],
)
def test_a_mistaken_upstream_is_refused_at_the_start(check, flags, message):
    refused = check("--port=0", *flags, command="serve")
    assert refused.returncode == 1 and message in refused.stderr and "hunter2" not in refused.stderr
