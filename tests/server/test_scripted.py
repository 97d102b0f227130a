"""Replies that the small test model never gives, from a script, through every dialect."""

import json
from pathlib import Path

import pytest
from wire import WEATHER, chunks, error, tool

MODEL = "smollm2-135m"
TEXT = "São Paulo 🙂, e nada mais."
CALLS = [{"name": "get_weather", "arguments": {"city": city}} for city in ("Lisbon", "Porto")]
RULES = [
    {"say": TEXT},
    {"when": "Both cities?", "say": f"<tool_call>{json.dumps(CALLS)}</tool_call>"},
    {"when": "17 and 19", "say": "Porto is warmer."},
    {"when": "Think.", "say": "Two and two.\n</think>\n\n4"},
    {"when": "Break.", "fail": "the card fell out"},
]


def ask(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """As Windows saves it."""
    path = tmp_path_factory.mktemp("scripted") / "script.json"
    path.write_text(json.dumps(RULES, indent=1, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture(scope="module")
def scripted(serve, script):
    with serve(MODEL, "--script", script) as server:
        yield server


def test_every_dialect_gives_the_text_whole_and_streamed_at_any_temperature(scripted):
    client, options = scripted.client, {"model": MODEL, "temperature": 2}
    reply = client.chat.completions.create(messages=ask("Hi"), n=2, **options)
    assert [(it.message.content, it.finish_reason) for it in reply.choices] == [(TEXT, "stop")] * 2
    stream = client.chat.completions.create(messages=ask("Hi"), stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == TEXT
    assert client.completions.create(prompt="Hi", max_tokens=99, **options).choices[0].text == TEXT
    assert client.completions.create(prompt="Hi", stop=",", **options).choices[0].text == "São Paulo 🙂"
    assert client.responses.create(input="Hi", **options).output_text == TEXT


def test_parallel_calls_keep_their_order_and_the_newest_turn_picks_the_next_reply(scripted):
    options = {"model": MODEL, "tools": [tool(WEATHER)]}
    with scripted.client.chat.completions.stream(messages=ask("Both cities?"), **options) as stream:
        [choice] = stream.get_final_completion().choices
    made = choice.message.tool_calls
    assert [
        {"name": it.function.name, "arguments": json.loads(it.function.arguments)} for it in made
    ] == CALLS
    assert choice.finish_reason == "tool_calls" and made[0].id != made[1].id

    options = {"model": MODEL, "tools": [{"type": "function"} | WEATHER]}
    first = scripted.client.responses.create(input="Both cities?", **options)
    assert [json.loads(it.arguments)["city"] for it in first.output] == ["Lisbon", "Porto"]
    assert first.usage.input_tokens_details.cached_tokens > 0, "both dialects give one prompt"
    results = [
        {"type": "function_call_output", "call_id": it.call_id, "output": "17 and 19"} for it in first.output
    ]
    second = scripted.client.responses.create(input=results, previous_response_id=first.id, **options)
    assert second.output_text == "Porto is warmer."


def test_a_grammar_that_forbids_the_script_gets_a_short_valid_reply(scripted):
    create = scripted.client.chat.completions.create
    for seed in range(5):
        options = {"model": MODEL, "messages": ask("Hi"), "max_tokens": 100, "seed": seed}
        [answer] = create(response_format={"type": "json_object"}, **options).choices
        assert answer.finish_reason == "stop" and isinstance(json.loads(answer.message.content), dict)
        [call] = create(tools=[tool(WEATHER)], tool_choice="required", **options).choices
        assert call.finish_reason == "tool_calls"


def test_reasoning_is_an_item_that_ends_before_the_message_begins(serve, script):
    template = Path(__file__).with_name("thinking.jinja")
    with (
        serve(MODEL, "--script", script, "--chat-template", template) as server,
        server.client.responses.stream(model=MODEL, input="Think.") as stream,
    ):
        steps = [f"{it.output_index} {it.type}" for it in stream if hasattr(it, "output_index")]
        reasoning, message = stream.get_final_response().output
    assert (reasoning.content[0].text, message.content[0].text) == ("Two and two.", "4")
    assert list(dict.fromkeys(steps)) == [
        f"{index} response.{step}"
        for index, text in enumerate(["reasoning_text", "output_text"])
        for step in [
            *("output_item.added", "content_part.added", f"{text}.delta"),
            *(f"{text}.done", "content_part.done", "output_item.done"),
        ]
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_device_error_fails_the_request_then_health_then_the_process(
    serve, script, check, tmp_path, stream
):
    with serve(MODEL, "--script", script, data_dir=tmp_path) as server:
        reply = server.http.post(
            "/v1/completions", json={"model": MODEL, "prompt": "Break.", "stream": stream}
        )
        failure = chunks(reply)[-1]["error"] if stream else error(reply, 500)
        assert failure["message"] == "the device failed: the card fell out"
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(30) == 1 and "error: the device failed" in server.stderr()
    listed = check("list", "--json", "--data-dir", tmp_path, command="audit").stdout
    record = json.loads(listed.splitlines()[-1])
    assert (record["outcome"], record["fingerprints"]["precision"]) == ("failed", "scripted")


@pytest.mark.parametrize(
    ("text", "cause"),
    [('[{"says": "Hi"}]', "unknown field `says`"), ("Hi", "a script is a JSON file"), (None, "No such file")],
)
def test_a_bad_script_is_explained(check, tmp_path, text, cause):
    if text:
        (tmp_path / "script.json").write_text(text)
    result = check(MODEL, "--script", tmp_path / "script.json", "--port", 0, command="serve")
    assert result.returncode == 1 and "--script" in result.stderr and cause in result.stderr


def test_a_script_needs_no_weights(serve, script, smollm2, tmp_path):
    for file in smollm2.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    with serve(tmp_path, "--script", script) as server:
        assert server.client.responses.create(model=server.model, input="Hi").output_text == TEXT
