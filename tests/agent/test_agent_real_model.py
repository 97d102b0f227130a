"""Against our own server. SmolLM2-135M is not trained for tools, so its choice of them is not checked."""

import json

import pytest


def test_a_single_call_gets_a_real_answer(agent, server):
    question = "What is the capital of France?"
    flags = ("--base-url", server.base_url, "--model", server.model, "--max-reply-tokens", 40)
    flags += ("--temperature", 0)
    record = agent.record("run", question, "--no-tools", *flags, status=None)
    messages = [{"role": "user", "content": question}]
    direct = server.client.chat.completions.create(
        model=server.model, messages=messages, temperature=0, max_tokens=40
    )
    assert "Paris" in record["answer"] and record["answer"] == direct.choices[0].message.content.strip()
    assert (record["input_tokens"], record["usage_estimated"]) == (direct.usage.prompt_tokens, False)
    assert agent("chat", "--no-tools", *flags, stdin=question, status=None).stdout == record["answer"] + "\n"


@pytest.mark.parametrize("protocol", ["native", "json"])
def test_both_protocols_are_accepted_and_end_in_a_typed_answer(agent, server, protocol):
    schema = {"type": "object", "properties": {"even": {"type": "boolean"}}, "required": ["even"]}
    agent.write("schema.json", json.dumps(schema | {"additionalProperties": False}))
    flags = ("--base-url", server.base_url, "--model", server.model, "--max-reply-tokens", 150)
    flags += ("--temperature", 0)
    flags += ("--protocol", protocol, "--tools", "calculate", "--answer-schema", "schema.json")
    record = agent.record("run", "Is 17 * 3 even?", *flags)
    assert record["answer"] in ({"even": True}, {"even": False})
    steps = agent.record("show", record["run_id"])["steps"]
    assert not {"refused", "lost"} & {step["step"] for step in steps}
