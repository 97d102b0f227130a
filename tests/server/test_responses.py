import json

import openai
import pydantic
import pytest
from wire import CITIES, WEATHER, frames

QUESTION = "What is the weather in Lisbon?"
TOOL = {"type": "function", **WEATHER}


@pytest.fixture
def respond(server):
    def create(input=QUESTION, **options):
        options = {"temperature": 0, "max_output_tokens": 8} | options
        return server.client.responses.create(model=server.model, input=input, **options)

    return create


def events(server, **options):
    body = {
        "model": server.model,
        "input": QUESTION,
        "temperature": 0,
        "max_output_tokens": 60,
        "stream": True,
    }
    found = frames(server.http.post("/v1/responses", json=body | options))
    parsed = [json.loads(frame["data"]) for frame in found]
    assert [frame["event"] for frame in found] == [event["type"] for event in parsed]
    assert [event["sequence_number"] for event in parsed] == list(range(len(parsed)))
    return parsed


def steps(parsed):
    return [kind.removeprefix("response.") for kind in dict.fromkeys(event["type"] for event in parsed)]


def test_it_gives_the_answer_of_chat_completions(server, respond):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = server.client.chat.completions.create(
        model=server.model, messages=messages, temperature=0, max_tokens=4
    )
    reply = respond(instructions="Be brief.", max_output_tokens=4, metadata={"team": "a"}, top_logprobs=2)
    assert reply.output_text == chat.choices[0].message.content
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 4)
    assert (reply.instructions, reply.metadata) == ("Be brief.", {"team": "a"})
    assert "".join(token.token for token in reply.output[0].content[0].logprobs) == reply.output_text


def test_the_events_of_a_message(server):
    parsed = events(server, input="What is the capital of France?")
    assert steps(parsed) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    response = parsed[-1]["response"]
    [message] = response["output"]
    assert "".join(event.get("delta", "") for event in parsed) == message["content"][0]["text"]
    assert {event["item_id"] for event in parsed if "item_id" in event} == {message["id"]}
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response


def test_the_events_of_a_call(server):
    parsed = events(server, tools=[TOOL], tool_choice={"type": "function", "name": "get_weather"})
    assert steps(parsed) == [
        *("created", "in_progress", "output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    [call] = parsed[-1]["response"]["output"]
    assert "".join(event.get("delta", "") for event in parsed) == call["arguments"]
    assert json.loads(call["arguments"])["city"] in CITIES


def test_a_call_that_is_cut_off_is_incomplete(server):
    essay = {
        "type": "object",
        "properties": {"text": {"type": "string", "minLength": 900}},
        "required": ["text"],
    }
    tools = [{"type": "function", "name": "write", "parameters": essay}]
    last = events(server, tools=tools, tool_choice="required", max_output_tokens=24)[-1]
    assert (last["type"], last["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")


def test_a_stored_turn_a_reference_and_a_resent_history_are_the_same(respond):
    first = respond(tools=[TOOL], tool_choice="required", parallel_tool_calls=False, max_output_tokens=60)
    [call] = first.output
    question = {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}
    replies = [
        respond([result], tools=[TOOL], previous_response_id=first.id),
        respond([question, call, result], tools=[TOOL]),
        respond([question, {"type": "item_reference", "id": call.id}, result], tools=[TOOL]),
    ]
    assert len({(reply.output_text, reply.usage.input_tokens) for reply in replies}) == 1
    assert replies[0].usage.input_tokens > respond([question, result], tools=[TOOL]).usage.input_tokens


def test_a_chain_outlives_its_start_and_drops_old_instructions(server, respond):
    first = respond("One", instructions="Speak like a pirate.")
    second = respond("Two", previous_response_id=first.id)
    server.client.responses.delete(first.id)
    turns = ["One", first.output_text, "Two", second.output_text, "Three"]
    history = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    assert (
        respond("Three", previous_response_id=second.id).usage.input_tokens
        == respond(history).usage.input_tokens
    )


def test_a_deleted_or_unstored_response_is_gone(server, respond):
    deleted, unstored = respond(max_output_tokens=1), respond(max_output_tokens=1, store=False)
    assert server.client.responses.retrieve(deleted.id) == deleted
    server.client.responses.delete(deleted.id)
    for gone in (deleted.id, unstored.id):
        for action in (server.client.responses.retrieve, server.client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                action(gone)
        with pytest.raises(openai.BadRequestError) as raised:
            respond(previous_response_id=gone)
        assert raised.value.code == "previous_response_not_found"


def test_a_text_format_parses_into_the_sdks_model(server):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    reply = server.client.responses.parse(
        model=server.model, input=QUESTION, text_format=Forecast, temperature=0
    )
    assert isinstance(reply.output_parsed, Forecast)


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "name": "get_weather"}])
def test_a_call_names_its_namespace(respond, tool_choice):
    tools = [{"type": "namespace", "name": "sky", "description": "The sky.", "tools": [TOOL]}]
    [call] = respond(
        tools=tools, tool_choice=tool_choice, parallel_tool_calls=False, max_output_tokens=60
    ).output
    assert (call.namespace, call.name) == ("sky", "get_weather")


def test_another_providers_reasoning_is_passed_over(respond):
    reasoning = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "encrypted_content": "abc",
        "content": None,
    }
    options = {"include": ["reasoning.encrypted_content"], "reasoning": {"effort": "low", "summary": "auto"}}
    reply = respond([reasoning, {"role": "user", "content": QUESTION}], prompt_cache_key="k", **options)
    assert reply.output_text == respond().output_text
