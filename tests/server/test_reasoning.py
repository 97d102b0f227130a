"""A template that opens a think block makes the test model reason, until its budget closes the block."""

import json
from pathlib import Path

import jsonschema
import pytest
from wire import PLACE, json_schema

STORY = "Tell me a long story about a lighthouse."


@pytest.fixture(scope="module")
def thinker(server, serve):
    template = Path(__file__).with_name("thinking.jinja")
    with serve(server.model, "--dtype", "f32", "--chat-template", template) as running:
        yield running


@pytest.fixture
def chat(thinker):
    def create(**options):
        messages = [{"role": "user", "content": STORY}]
        options = {"temperature": 0, "max_tokens": 48, "response_format": json_schema(PLACE)} | options
        return thinker.client.chat.completions.create(model=thinker.model, messages=messages, **options)

    return create


def test_reasoning_is_apart_from_a_formatted_answer(chat):
    reply = chat(logprobs=True)
    [choice] = reply.choices
    jsonschema.validate(json.loads(choice.message.content), PLACE)
    assert "".join(token.token for token in choice.logprobs.content).strip() == choice.message.content
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    deltas = [chunk.choices[0].delta for chunk in chat(stream=True)]
    assert (
        "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        == choice.message.reasoning_content
    )


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(chat, off):
    reply = chat(extra_body=off)
    assert not hasattr(reply.choices[0].message, "reasoning_content")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


def test_responses_give_it_as_an_item(thinker):
    text = {"format": {"type": "json_schema", "name": "place", "schema": PLACE}}
    options = {
        "model": thinker.model,
        "input": STORY,
        "temperature": 0,
        "max_output_tokens": 48,
        "text": text,
    }
    with thinker.client.responses.stream(**options) as stream:
        thought = "".join(event.delta for event in stream if event.type == "response.reasoning_text.delta")
        response = stream.get_final_response()
    reasoning, message = response.output
    assert (reasoning.type, message.type) == ("reasoning", "message")
    assert thought and reasoning.content[0].text == thought
    assert response.usage.output_tokens_details.reasoning_tokens > 0
