"""What older programs and vLLM's clients send."""

import json
import re

import pytest
from wire import CITIES, PLACE, QUESTION, WEATHER


def answer(server, messages=QUESTION, **fields):
    options = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 30}
    return server.client.chat.completions.create(**options, extra_body=fields).choices[0]


def test_functions_are_answered_in_their_own_shape(server):
    forced = {"functions": [WEATHER], "function_call": {"name": WEATHER["name"]}}
    choice = answer(server, **forced, max_tokens=100)
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == (
        "function_call",
        "get_weather",
        None,
    )
    assert json.loads(call.arguments)["city"] in CITIES

    options = {"model": server.model, "messages": QUESTION, "temperature": 0, "stream": True}
    deltas = [
        it.choices[0].delta.function_call for it in server.client.chat.completions.create(**options, **forced)
    ]
    assert "".join(it.arguments for it in deltas if it) == call.arguments

    made = {"id": "1", "type": "function", "function": call.model_dump()}
    old = [
        {"role": "assistant", "function_call": made["function"]},
        {"role": "function", "content": "17 degrees"},
    ]
    new = [
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": "17 degrees"},
    ]
    replies = [
        answer(server, QUESTION + history, functions=[WEATHER], function_call="none")
        for history in (old, new)
    ]
    assert replies[0].message.content == replies[1].message.content != ""


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("regex", r"\d\d°C", r"\d\d°C"),
        ("choice", ["chuva", "sol"], "chuva|sol"),
        ("json", PLACE, r'\{"city": "(Lisbon|Porto)"\}'),
        ("json", json.dumps(PLACE), r'\{"city": "(Lisbon|Porto)"\}'),
        ("grammar", 'root ::= "It is " sky\nsky ::= "wet" | "dry"', "It is (wet|dry)"),
        ("grammar", 'start: "It is " SKY\nSKY: "wet" | "dry"', "It is (wet|dry)"),
    ],
)
def test_vllms_formats_are_enforced_under_both_names(server, kind, value, expected):
    for fields in ({f"guided_{kind}": value}, {"structured_outputs": {kind: value}}):
        choice = answer(server, **fields)
        assert choice.finish_reason == "stop" and re.fullmatch(expected, choice.message.content)
        raw = server.client.completions.create(
            model=server.model, prompt="Sky:", max_tokens=30, extra_body=fields
        )
        assert re.fullmatch(expected, raw.choices[0].text)


def test_a_stop_token_ends_the_reply_and_is_left_out(server):
    [comma] = server.http.post("/tokenize", json={"prompt": ","}).json()["tokens"]
    options = {"model": server.model, "prompt": "one, two, three,", "temperature": 0}
    [choice] = server.client.completions.create(**options, extra_body={"stop_token_ids": [comma]}).choices
    assert (choice.text, choice.finish_reason) == (" four", "stop")


def test_the_final_message_is_continued(server):
    messages = [*QUESTION, {"role": "assistant", "content": "It is "}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    tokens = server.http.post("/tokenize", json={"messages": messages} | fields).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.endswith("Lisbon?<|im_end|>\n<|im_start|>assistant\nIt is ")
    raw = server.client.completions.create(model=server.model, prompt=tokens, temperature=0, max_tokens=30)
    assert answer(server, messages, **fields).message.content == raw.choices[0].text
