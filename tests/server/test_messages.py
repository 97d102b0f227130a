"""Anthropic's Messages API, through its own SDKs."""

import json
import subprocess
from pathlib import Path

import anthropic
import pytest
from pydantic import BaseModel
from wire import CITIES, PLACE, QUESTION, WEATHER, frames, tool

MODEL = "smollm2-135m"
TOOL = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": PLACE}
CALLS = [{"name": "get_weather", "arguments": {"city": city}} for city in CITIES]
RULES = [
    {"say": "um, dois, três"},
    {"when": "Both cities?", "say": f"Let me look.<tool_call>{json.dumps(CALLS)}</tool_call>"},
    {"when": "Error: no signal", "say": "It failed."},
    {"when": "Think.<|im_end|>\n<|im_start|>assistant\n<think>\n", "say": "Hm. " * 50 + "\n</think>\n\n4"},
    {"when": "</think>\n\n", "say": "Four."},
    {"when": "Break.", "fail": "the card fell out"},
]


def ask(text):
    return [{"role": "user", "content": text}]


def client_of(server):
    return anthropic.Anthropic(base_url=server.root, api_key="unused", max_retries=0, timeout=300)


def post(server, **changes):
    return server.http.post(
        "/v1/messages", json={"model": MODEL, "messages": ask("Hi"), "max_tokens": 9} | changes
    )


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("messages") / "script.json"
    path.write_text(json.dumps(RULES))
    return path


@pytest.fixture(scope="module")
def scripted(serve, script):
    with serve(
        MODEL, "--script", script, "--name", MODEL, "--name", "claude-*", "--max-context", 1024
    ) as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def create(request):
    def create(server, **options):
        options = {"model": MODEL, "max_tokens": 300} | options
        if request.param == "whole":
            return client_of(server).messages.create(**options)
        with client_of(server).messages.stream(**options) as stream:
            return stream.get_final_message()

    return create


def test_the_real_model_gives_what_it_gives_to_the_same_chat(server, create):
    system, sampling = "Be brief.", {"max_tokens": 12, "extra_body": {"temperature": 0}}
    chat = server.client.chat.completions.create(
        model=MODEL, messages=[{"role": "system", "content": system}, *QUESTION], **sampling
    )
    message = create(server, system=system, messages=QUESTION, **sampling)
    assert [it.text for it in message.content] == [chat.choices[0].message.content]
    usage = message.usage
    assert usage.cache_read_input_tokens > 0 and usage.output_tokens == chat.usage.completion_tokens
    counted = client_of(server).messages.count_tokens(model=MODEL, system=system, messages=QUESTION)
    assert (
        counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens
    )


def test_a_prefilled_turn_is_continued(server, create):
    messages = [*ask("What is the capital of France?"), {"role": "assistant", "content": "The capital is"}]
    [block] = create(server, messages=messages, max_tokens=1, extra_body={"temperature": 0}).content
    assert block.text == " Paris"


def test_structured_output_fits_its_class(server):
    class Answer(BaseModel):
        is_sunny: bool

    message = client_of(server).messages.parse(
        model=MODEL, max_tokens=50, messages=QUESTION, output_format=Answer
    )
    assert isinstance(message.parsed_output, Answer)


def test_each_way_to_stop_is_named(scripted, create):
    def ending(**options):
        message = create(scripted, messages=ask("Hi"), **options)
        return [it.text for it in message.content], message.stop_reason, message.stop_sequence

    assert ending(stop_sequences=["quatro"]) == (["um, dois, três"], "end_turn", None)
    assert ending(stop_sequences=["três", "dois"]) == (["um, "], "stop_sequence", "dois")
    assert ending(max_tokens=1) == (["um"], "max_tokens", None)
    assert ending(max_tokens=0) == ([], "max_tokens", None)


def test_calls_and_a_failed_result_make_a_round_trip(scripted, create):
    messages = ask("Both cities?")
    first = create(scripted, messages=messages, tools=[TOOL])
    text, *calls = first.content
    assert (text.text, first.stop_reason) == ("Let me look.", "tool_use")
    assert [{"name": it.name, "arguments": it.input} for it in calls] == CALLS
    results = [
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "no signal", "is_error": True},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Sun"}]},
    ]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert create(scripted, messages=messages, tools=[TOOL]).content[0].text == "It failed."
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(create(scripted, messages=messages[:1], tools=[TOOL], tool_choice=one).content) == 2


def test_thinking_is_off_until_it_is_asked_for_and_keeps_to_its_budget(serve, script, create):
    with serve(
        MODEL, "--script", script, "--chat-template", Path(__file__).with_name("thinking.jinja")
    ) as server:
        assert [it.text for it in create(server, messages=ask("Think.")).content] == ["Four."]
        thinking, text = create(
            server, messages=ask("Think."), max_tokens=999, thinking={"type": "adaptive"}
        ).content
        assert (thinking.thinking, text.text) == (("Hm. " * 50).strip(), "4") and thinking.signature
        short = create(server, messages=ask("Think."), thinking={"type": "enabled", "budget_tokens": 10})
        assert 0 < short.content[0].thinking.count("Hm") <= 5


def test_a_stream_has_anthropics_events_in_their_order(scripted):
    events = frames(post(scripted, stream=True))
    assert all(json.loads(it["data"])["type"] == it["event"] for it in events)
    assert list(dict.fromkeys(it["event"] for it in events)) == [
        *("ping", "message_start", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]


def test_claude_codes_habits_keep_the_cache(scripted):
    def send(stamp):
        system = [f"x-anthropic-billing-header: cch={stamp};", "You write code. " * 50]
        messages = [*ask("Hi"), {"role": "system", "content": "It is Monday."}]
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system]
        return client_of(scripted).beta.messages.create(
            model="claude-opus-5-5", max_tokens=9, system=system, messages=messages
        )

    send("a1")
    message = send("b22")
    assert message.model == "claude-opus-5-5" and message.usage.input_tokens <= 16


def test_the_model_sees_a_deferred_tool_once_it_is_loaded(scripted):
    def count(tools, *blocks):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}, *blocks]}]
        body = {"model": MODEL, "messages": messages, "tools": tools}
        return scripted.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    deferred, named = TOOL | {"defer_loading": True}, {"type": "tool_reference", "name": TOOL["name"]}
    body = {"messages": ask("Hi"), "tools": [tool(WEATHER)]}
    shown, hidden = scripted.http.post("/tokenize", json=body).json()["count"], count([])
    assert count([TOOL]) == count([deferred], {"type": "tool_addition", "tool": named}) == shown > hidden
    assert count([deferred]) == count([TOOL], {"type": "tool_removal", "tool": named}) == hidden
    assert count([deferred], {"type": "tool_reference", "tool_name": TOOL["name"]}) > shown
    assert count([deferred, {"type": "tool_search_tool_regex_20251119", "name": "search"}]) == shown


def test_a_hosted_tool_is_left_out_and_named_unless_it_is_forced(scripted):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    assert post(scripted, tools=tools).headers["x-pavio-omitted-tools"] == "web_search_20250305"
    forced = post(scripted, tools=tools, tool_choice={"type": "tool", "name": "web_search"})
    assert forced.status_code == 400 and "a hosted tool" in forced.json()["error"]["message"]


def test_the_models_are_listed(scripted):
    models = list(client_of(scripted).models.list())
    assert [(it.type, it.id, it.max_input_tokens) for it in models] == [
        ("model", name, 1024) for name in (MODEL, "claude-*")
    ]
    assert client_of(scripted).models.retrieve("claude-haiku-4-5").created_at == models[0].created_at


@pytest.mark.parametrize(
    ("changes", "status", "kind", "words"),
    [
        ({"model": "gpt-4o"}, 404, "not_found_error", "use one of: smollm2-135m"),
        ({"messages": None}, 400, "invalid_request_error", "`messages` is required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "invalid_request_error", "messages[0].role"),
        ({"messages": ask([{"type": "image"}])}, 400, "invalid_request_error", "messages[0].content[0]"),
        ({"tools": [tool(WEATHER)]}, 400, "invalid_request_error", "input_schema"),
        ({"messages": ask("a " * 2000)}, 400, "invalid_request_error", "long: 2031 tokens > 1023 maximum"),
        ({"messages": ask("a " * 2_500_000)}, 400, "invalid_request_error", "prompt is too long"),
        ({"messages": ask("a " * 5_000_000)}, 413, "request_too_large", "8 MiB"),
    ],
)
def test_errors_have_anthropics_shape(scripted, changes, status, kind, words):
    reply = post(scripted, **changes)
    body = reply.json()
    assert (reply.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"] and body["request_id"] == reply.headers["request-id"]


def test_a_failure_in_a_stream_is_raised(serve, script):
    with (
        serve(MODEL, "--script", script) as server,
        pytest.raises(anthropic.APIStatusError, match="fell out"),
    ):
        list(
            client_of(server).messages.create(model=MODEL, max_tokens=9, messages=ask("Break."), stream=True)
        )


def test_the_node_sdk_makes_a_round_trip(server):
    script = Path(__file__).parent.parent / "node/messages.js"
    run = subprocess.run(["node", script, server.root, MODEL], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["city"] in CITIES and result["answer"]
