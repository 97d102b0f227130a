import json

import pytest
from wire import QUESTION, WEATHER, error, json_schema, tool

CHAT, TEXT, RESPONSES, EMBEDDINGS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
)
VALID = {
    CHAT: {"messages": QUESTION, "max_tokens": 1},
    TEXT: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    EMBEDDINGS: {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [100]},
}
INVALID, MISSING, UNSUPPORTED = "invalid_value", "missing_required_parameter", "unsupported_value"
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def user(content):
    return [{"role": "user", "content": content}]


# The route, what is wrong with the request, and the error's param and code.
REFUSALS = [
    (CHAT, {"model": None}, "model", MISSING),
    (CHAT, {"messages": None}, "messages", MISSING),
    (CHAT, {"messages": []}, "messages", "empty_array"),
    (CHAT, {"messages": "Hi"}, "messages", INVALID),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role", MISSING),
    (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role", INVALID),
    (CHAT, {"messages": user(7)}, "messages[0].content", INVALID),
    (CHAT, {"messages": user([{"type": "text"}])}, "messages[0].content[0].text", MISSING),
    (
        CHAT,
        {"messages": user([{"type": "input_audio", "input_audio": {}}])},
        "messages[0].content[0]",
        UNSUPPORTED,
    ),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities", UNSUPPORTED),
    (CHAT, {"web_search_options": {}}, "web_search_options", UNSUPPORTED),
    (CHAT, {"functions": [WEATHER], "tools": [tool(WEATHER)]}, "functions", INVALID),
    (CHAT, {"guided_regex": "a+", "guided_choice": ["a"]}, "guided_regex", INVALID),
    (CHAT, {"guided_regex": "(a"}, "structured_outputs", INVALID),
    (
        CHAT,
        {"structured_outputs": {"structural_tag": "{}"}},
        "structured_outputs.structural_tag",
        UNSUPPORTED,
    ),
    (CHAT, {"stop_token_ids": [1] * 257}, "stop_token_ids", INVALID),
    (CHAT, {"continue_final_message": True}, "messages", INVALID),
    (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", UNSUPPORTED),
    (RESPONSES, {"max_tokens": 5}, "max_tokens", UNSUPPORTED),
    (CHAT, {"messages": user("1, 2. " * 600_000)}, "messages", "context_length_exceeded"),
    (TEXT, {"prompt": "1, 2. " * 600_000}, "prompt", "context_length_exceeded"),
    ("/tokenize", {"prompt": "1, 2. " * 600_000}, "prompt", INVALID),
    (CHAT, {"temperature": 2.1}, "temperature", INVALID),
    (CHAT, {"temperature": 1e300}, "temperature", INVALID),
    (CHAT, {"temperature": "hot"}, "temperature", INVALID),
    (CHAT, {"top_p": 1.1}, "top_p", INVALID),
    (CHAT, {"top_k": -2}, "top_k", INVALID),
    (CHAT, {"min_p": -0.1}, "min_p", INVALID),
    (CHAT, {"presence_penalty": 3}, "presence_penalty", INVALID),
    (CHAT, {"frequency_penalty": -3}, "frequency_penalty", INVALID),
    (CHAT, {"repetition_penalty": 0}, "repetition_penalty", INVALID),
    (CHAT, {"n": 0}, "n", INVALID),
    (CHAT, {"n": 129}, "n", INVALID),
    (CHAT, {"max_tokens": 0}, "max_tokens", INVALID),
    (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens", INVALID),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias", INVALID),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias", INVALID),
    (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias", INVALID),
    (CHAT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias", INVALID),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", INVALID),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", INVALID),
    (CHAT, {"stop": [1]}, "stop", INVALID),
    (CHAT, {"stop": list("abcdefghijklmnopq")}, "stop", "array_above_max_length"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort", INVALID),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type", UNSUPPORTED),
    (CHAT, {"tools": [{"type": "function", **WEATHER}]}, "tools[0].function", MISSING),
    (CHAT, {"tools": [tool(WEATHER)], "tool_choice": tool({"name": "other"})}, "tool_choice", INVALID),
    (CHAT, {"tool_choice": "required"}, "tool_choice", INVALID),
    (CHAT, {"tool_choice": "always"}, "tool_choice", INVALID),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", INVALID),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", MISSING),
    (CHAT, {"response_format": json_schema(None)}, "response_format.json_schema.schema", MISSING),
    (
        CHAT,
        {"response_format": json_schema(UNIQUE)},
        "response_format",
        "unsupported_schema_keyword",
    ),
    (TEXT, {"prompt": None}, "prompt", MISSING),
    (TEXT, {"prompt": ""}, "prompt", INVALID),
    (TEXT, {"prompt": []}, "prompt", INVALID),
    (TEXT, {"prompt": [1, -1]}, "prompt[1]", INVALID),
    (TEXT, {"prompt": [999999]}, "prompt", INVALID),
    (TEXT, {"prompt": [999999], "echo": True}, "prompt", INVALID),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt", INVALID),
    (TEXT, {"suffix": "end"}, "suffix", UNSUPPORTED),
    (TEXT, {"best_of": 2}, "best_of", UNSUPPORTED),
    (RESPONSES, {"input": None}, "input", MISSING),
    (RESPONSES, {"input": []}, "input", "empty_array"),
    (RESPONSES, {"input": ["Hi"]}, "input[0]", INVALID),
    (RESPONSES, {"input": user([{"type": "input_file"}])}, "input[0].content[0]", UNSUPPORTED),
    (RESPONSES, {"input": [{"type": "computer_call"}]}, "input[0].type", UNSUPPORTED),
    (RESPONSES, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", MISSING),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "item_not_found"),
    (RESPONSES, {"tools": [{"type": "functoin"}]}, "tools[0].type", UNSUPPORTED),
    (RESPONSES, {"tools": [{"type": "function", "name": ""}]}, "tools[0].name", INVALID),
    (RESPONSES, {"background": True}, "background", UNSUPPORTED),
    (RESPONSES, {"reasoning": {"effort": "some"}}, "reasoning.effort", INVALID),
    (
        RESPONSES,
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": UNIQUE, "strict": True}}},
        "text.format.schema",
        "unsupported_schema_keyword",
    ),
    (EMBEDDINGS, {"input": ""}, "input", INVALID),
    (EMBEDDINGS, {"input": []}, "input", INVALID),
    (EMBEDDINGS, {"input": ["a"] * 2049}, "input", INVALID),
    (EMBEDDINGS, {"input": ["a", 1]}, "input[1]", INVALID),
    (EMBEDDINGS, {"input": [[9906, 999999]]}, "input[0]", INVALID),
    (EMBEDDINGS, {"dimensions": 385}, "dimensions", INVALID),
    (EMBEDDINGS, {"encoding_format": "int8"}, "encoding_format", INVALID),
    ("/tokenize", {"prompt": None}, "prompt", INVALID),
    ("/detokenize", {"tokens": [999999]}, "tokens", INVALID),
]


def post(server, route, changes):
    return server.http.post(route, json={"model": server.model} | VALID[route] | changes)


@pytest.mark.parametrize(("route", "changes", "param", "code"), REFUSALS)
def test_a_refusal_names_its_field_before_any_stream_starts(server, route, changes, param, code):
    found = error(post(server, route, changes | {"stream": True}), 400)
    assert (found["param"], found["code"], found["type"]) == (param, code, "invalid_request_error")


def test_a_keyword_that_cannot_be_enforced_is_named_or_relaxed(server):
    assert (
        "uniqueItems" in error(post(server, CHAT, {"response_format": json_schema(UNIQUE)}), 400)["message"]
    )
    assert post(server, CHAT, {"response_format": json_schema(UNIQUE, strict=False)}).status_code == 200


@pytest.mark.parametrize("route", VALID)
def test_an_unknown_model_lists_the_served_ones(server, route):
    assert post(server, route, {}).status_code == 200
    found = error(post(server, route, {"model": "gpt-9"}), 404)
    assert (found["code"], found["param"]) == ("model_not_found", "model")
    assert all(model.id in found["message"] for model in server.client.models.list())


def test_models_are_listed_and_retrieved(server):
    models = server.client.models.list().data
    assert [(model.id, model.max_model_len) for model in models] == [
        (server.model, 4096),
        ("gpt-4o-mini", 4096),
        ("sentence-transformers/all-MiniLM-L6-v2", 256),
        ("text-embedding-*", 256),
    ]
    for model in models:
        assert server.client.models.retrieve(model.id) == model
        assert server.http.get(f"/v1/models/{model.id}").json()["id"] == model.id
    assert error(server.http.get("/v1/models/gpt-9"), 404)["code"] == "model_not_found"
    assert "only makes embeddings" in error(post(server, CHAT, {"model": models[2].id}), 400)["message"]


@pytest.mark.parametrize(("route", "param"), [(CHAT, "messages"), (TEXT, "prompt"), (RESPONSES, "input")])
def test_a_prompt_past_the_context_gives_both_counts(server, route, param):
    text = "word " * 5000
    counted = {"prompt": text} if route == TEXT else {"messages": user(text)}
    count = server.http.post("/tokenize", json=counted).json()["count"]
    found = error(post(server, route, {param: text if route == TEXT else user(text)}), 400)
    assert (found["code"], found["param"]) == ("context_length_exceeded", param)
    assert str(count) in found["message"] and "4096" in found["message"]


@pytest.mark.parametrize("body", [b"", b'{"model": ', b"[]", b'{"model": "\xe7"}', b"[" * 10_000])
def test_a_body_that_is_no_json_object(server, body):
    assert error(server.http.post(CHAT, content=body), 400)["code"] == "invalid_json"


def test_a_file_saved_on_windows_and_sent_without_a_content_type(server):
    body = json.dumps({"model": server.model} | VALID[CHAT], indent=2).replace("\n", "\r\n")
    assert server.http.post(CHAT, content=body.encode("utf-8-sig")).status_code == 200


def test_a_body_that_is_too_large(server):
    assert error(post(server, CHAT, {"messages": user("a" * (20 << 20))}), 413)["code"] == "request_too_large"


def test_unknown_routes_and_methods(server):
    assert "/v1" in error(server.http.post("/chat/completions", json={}), 404)["message"]
    wrong = server.http.get(CHAT)
    assert (error(wrong, 405)["code"], wrong.headers["allow"]) == ("method_not_allowed", "POST")
    error(server.http.get("/v1/responses/%ff"), 400)
