"""Text and numbers that must arrive as they were sent, and the model's own sampling settings."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import requests
from wire import QUESTION, json_schema, tool

LONG = 2**128 + 1
LINES = "ação\u0085e\u2028outra\u2029linha"


def prompt(server, body):
    """`json.dumps` writes half a pair as JavaScript does."""
    tokens = server.http.post("/tokenize", content=json.dumps(body)).raise_for_status().json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("encode", [json.dumps, dict])
def test_long_integers_and_half_pairs_reach_the_prompt(server, encode):
    calls = [
        {"id": name, "function": {"name": "pay", "arguments": encode({"wei": wei, "to": "\ud83d"})}}
        for name, wei in [("a", LONG), ("b", -LONG)]
    ]
    messages = [
        {"role": "user", "content": "candle \ud83d"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "refunded"},
        {"role": "tool", "tool_call_id": "a", "content": "paid"},
    ]
    parameters = {"properties": {"wei": {"type": "integer", "maximum": LONG}}}
    text = prompt(server, {"messages": messages, "tools": [tool({"name": "pay", "parameters": parameters})]})
    for part in [
        "candle \ufffd",
        f'{{"wei": {LONG}, "to": "\ufffd"}}',
        f": {-LONG},",
        f'"maximum": {LONG}}}',
    ]:
        assert part in text
    assert text.index("paid") < text.index("refunded")


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_integer_survives_a_response_and_the_next_turn(server, stream):
    parameters = {"properties": {"wei": {"const": LONG}}, "required": ["wei"]}
    call = {"type": "function_call", "call_id": "a", "name": "pay", "arguments": {"wei": LONG + 1}}
    result = {"type": "function_call_output", "call_id": "a", "output": "no"}
    ask = {"model": server.model, "tools": [{"type": "function", "name": "pay", "parameters": parameters}]}
    choice = {"tool_choice": {"type": "function", "name": "pay"}, "stream": stream}
    reply = server.http.post("/v1/responses", json=ask | choice | {"input": [*QUESTION, call, result]})
    first = json.loads(reply.text.rpartition("data: ")[2])["response"] if stream else reply.json()
    assert json.loads(first["output"][0]["arguments"]) == {"wei": LONG}
    assert first["tools"][0]["parameters"] == parameters
    assert server.http.get(f"/v1/responses/{first['id']}").json()["tools"] == first["tools"]

    def num_tokens(**history):
        body = ask | history | {"max_output_tokens": 1}
        return server.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"]

    whole = [*QUESTION, call, result, *first["output"], *QUESTION]
    assert num_tokens(previous_response_id=first["id"], input=QUESTION) == num_tokens(input=whole)


def test_a_stream_names_its_charset_and_has_no_bare_line_break(server):
    body = {"model": server.model, "prompt": LINES, "echo": True, "max_tokens": 0, "stream": True}
    with requests.post(f"{server.base_url}/completions", json=body, stream=True, timeout=300) as reply:
        *events, last = filter(None, reply.iter_lines(decode_unicode=True))
    assert last == "data: [DONE]"
    assert "".join(json.loads(line.removeprefix("data: "))["choices"][0]["text"] for line in events) == LINES


def test_a_password_is_generated_to_its_end(server):
    patterns = [{"pattern": pattern} for pattern in ["[a-z]", "[A-Z]", r"\d", "[^a-zA-Z0-9]"]]
    schema = {"type": "string", "minLength": 8, "maxLength": 64, "allOf": patterns}
    reply = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "Make up a password."}],
        response_format=json_schema(schema),
        n=2,
        seed=1,
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_the_generation_config_stands_in_for_fields_that_are_left_out(serve, smollm2, tmp_path):
    folder = shutil.copytree(
        smollm2, tmp_path / "model", copy_function=lambda file, link: Path(link).symlink_to(file)
    )
    (folder / "generation_config.json").unlink(missing_ok=True)
    settings = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    with serve(folder, "--max-context", 256, "--threads", 1) as server:

        def text(**fields):
            body = {"model": server.model, "prompt": "A list of words:", "seed": 5, "max_tokens": 24} | fields
            return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

        assert text() == text(**settings)
        assert text() != text(temperature=1, top_p=1, top_k=0, repetition_penalty=1)
        assert (
            text(temperature=0)
            == text(**settings | {"temperature": 0})
            != text(temperature=0, repetition_penalty=1)
        )
        response = server.client.responses.create(
            model=server.model, input="Hi", max_output_tokens=1, top_p=0.5
        )
        assert (response.temperature, response.top_p) == (0.7, 0.5)
