"""`/v1/conversations`, through OpenAI's SDK."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from batches import client_of
from folder import MODEL, SCRIPTED, SMALL


def texts(client, conversation):
    return [
        it.content[0].text for it in client.conversations.items.list(conversation.id, order="asc", limit=3)
    ]


def test_a_response_continues_a_conversation_and_adds_its_turn(governed, shared):
    client = client_of(governed, shared.key())
    opening = [{"role": "user", "content": "Olá"}, {"role": "assistant", "content": "Bom dia"}]
    conversation = client.conversations.create(items=opening, metadata={"topic": "a"})
    first = client.responses.create(model=MODEL, conversation=conversation.id, input="21 degrees")
    with client.responses.stream(
        model=MODEL, conversation={"id": conversation.id}, input="7006652"
    ) as stream:
        second = stream.get_final_response()
    said = ["Olá", "Bom dia", "21 degrees", first.output_text, "7006652", second.output_text]
    assert texts(client, conversation) == said and second.conversation.id == conversation.id
    whole = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said[:-1])]
    assert client.responses.create(model=MODEL, input=whole).usage.input_tokens == second.usage.input_tokens

    client.responses.create(model=MODEL, conversation=conversation.id, input="Hi", store=False)
    (added,) = client.conversations.items.create(
        conversation.id, items=[{"role": "user", "content": "Tchau"}]
    ).data
    assert client.conversations.items.retrieve(added.id, conversation_id=conversation.id) == added
    client.conversations.items.delete(first.output[0].id, conversation_id=conversation.id)
    assert texts(client, conversation) == [*said[:3], *said[4:], "Tchau"]
    updated = client.conversations.update(conversation.id, metadata={"topic": "b"})
    assert client.conversations.retrieve(conversation.id) == updated and updated.metadata == {"topic": "b"}

    with pytest.raises(openai.BadRequestError, match="not both"):
        client.responses.create(model=MODEL, conversation=conversation.id, previous_response_id=first.id)
    with pytest.raises(openai.BadRequestError, match=r"items\[0\]"):
        client.conversations.items.create(conversation.id, items=[{"type": "computer_call"}])
    for who, wrong in [(governed.client, conversation.id), (client, conversation.id[:-24])]:
        with pytest.raises(openai.NotFoundError):
            who.conversations.retrieve(wrong)
    assert client.conversations.delete(conversation.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model=MODEL, conversation=conversation.id, input="Hi")


def test_turns_at_the_same_time_are_all_kept(governed):
    client, conversation = governed.client, governed.client.conversations.create()

    def ask(n):
        return client.responses.create(
            model=MODEL, conversation=conversation.id, input=f"q{n}", max_output_tokens=4
        )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, range(6)))
    assert sorted(texts(client, conversation)[::2]) == [f"q{n}" for n in range(6)]


def test_an_erasure_takes_the_whole_conversation_with_what_came_before_its_subject(governed, shared):
    client = client_of(governed, shared.key("--log-content", "none"))
    conversation = client.conversations.create(items=[{"role": "user", "content": "Olá"}])
    client.responses.create(
        model=MODEL, conversation=conversation.id, input="Hi", user="bia-9", max_output_tokens=2
    )
    client.conversations.items.create(conversation.id, items=[{"role": "user", "content": "Tchau"}])
    assert shared.json("audit", "erase", "--subject", "bia-9")["stored_responses"] == 2
    with pytest.raises(openai.NotFoundError):
        client.conversations.retrieve(conversation.id)
    assert not shared.holds("bia-9")


def test_it_outlives_a_crash_and_the_disk_holds_nothing_of_it(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        conversation = server.client.conversations.create(metadata={"who": "tapir"})
        server.client.responses.create(
            model=MODEL, conversation=conversation.id, input="capybara", max_output_tokens=2
        )
    assert not any(fresh.holds(it) for it in ("tapir", "capybara", conversation.id[-22:]))
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        assert texts(server.client, conversation)[0] == "capybara"
