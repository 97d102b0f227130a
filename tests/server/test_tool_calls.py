import json

import jsonschema
import pytest
from wire import PLACE, QUESTION, WEATHER, chunks, forced, json_schema, tool

CLOCK = {"name": "get_time", "description": "The time now."}


@pytest.fixture
def post(server):
    def send(**options):
        body = {"model": server.model, "messages": QUESTION, "temperature": 0, "max_tokens": 80} | options
        return server.http.post("/v1/chat/completions", json=body)

    return send


def choice(reply):
    return reply.raise_for_status().json()["choices"][0]


def names(reply):
    return [call["function"]["name"] for call in choice(reply)["message"].get("tool_calls", [])]


def test_a_streamed_call_joins_to_the_unstreamed_one(post):
    whole = choice(post(**forced(WEATHER)))
    [call] = whole["message"]["tool_calls"]
    assert (whole["finish_reason"], whole["message"]["content"]) == ("tool_calls", None)
    jsonschema.validate(json.loads(call["function"]["arguments"]), PLACE)

    choices = [chunk["choices"][0] for chunk in chunks(post(stream=True, **forced(WEATHER)))]
    first, *rest = [delta for each in choices for delta in each["delta"].get("tool_calls", [])]
    assert first.pop("id") not in ("", call["id"])
    assert first == {"index": 0, "type": "function", "function": {"name": "get_weather", "arguments": ""}}
    assert all(set(delta) == {"index", "function"} and delta["index"] == 0 for delta in rest)
    assert "".join(delta["function"]["arguments"] for delta in rest) == call["function"]["arguments"]
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_a_tool_without_parameters_gets_an_empty_object(post):
    choices = [chunk["choices"][0] for chunk in chunks(post(stream=True, **forced(CLOCK)))]
    deltas = [delta for each in choices for delta in each["delta"].get("tool_calls", [])]
    assert "".join(delta["function"]["arguments"] for delta in deltas) == "{}"


def test_a_call_that_is_cut_off_finishes_with_length(post):
    essay = {
        "type": "object",
        "properties": {"text": {"type": "string", "minLength": 900}},
        "required": ["text"],
    }
    cut = choice(post(max_tokens=24, **forced({"name": "write", "parameters": essay})))
    assert cut["message"]["tool_calls"][0]["function"]["name"] == "write"
    assert cut["finish_reason"] == "length"


def test_tool_choice_is_enforced(post):
    tools = [tool(WEATHER), tool(CLOCK)]
    only_clock = {"mode": "required", "tools": [tool({"name": "get_time"})]}
    single = {"tools": tools, "parallel_tool_calls": False}
    assert names(post(tool_choice="required", **single)) in (["get_weather"], ["get_time"])
    assert names(post(tool_choice=tool({"name": "get_time"}), tools=tools)) == ["get_time"]
    assert names(post(tool_choice={"type": "allowed_tools", "allowed_tools": only_clock}, **single)) == [
        "get_time"
    ]
    assert names(post(tool_choice="none", tools=tools, max_tokens=20)) == []


def test_tools_beside_a_format_give_a_call_or_the_formatted_answer(post):
    reply = post(tools=[tool(WEATHER)], response_format=json_schema(PLACE), parallel_tool_calls=False)
    message = choice(reply)["message"]
    answer = message["content"] or message["tool_calls"][0]["function"]["arguments"]
    jsonschema.validate(json.loads(answer), PLACE)


@pytest.mark.parametrize("arguments", ['{"city": "Porto"}', {"city": "Porto"}, "", '{"p":"ab'])
def test_tools_calls_and_results_reach_the_prompt(server, post, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "17 degrees"}]},
    ]
    request = {"messages": messages, "tools": [tool(WEATHER)]}
    tokens = server.http.post("/tokenize", json=request).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    before, after = prompt.split(QUESTION[0]["content"])
    assert WEATHER["description"] in before
    assert "get_weather" in after and "17 degrees" in after
    assert ('{"city": "Porto"}' in after) == ("Porto" in str(arguments))
    assert post(max_tokens=1, **request).json()["usage"]["prompt_tokens"] == len(tokens)
