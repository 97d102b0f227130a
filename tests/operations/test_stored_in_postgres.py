"""Files, batches and conversations in a ledger that replicas share."""

from batches import cost, ended, line, results, start, when
from folder import MODEL, PRICED, SCRIPTED, SMALL, Folder


def test_they_move_to_postgres_and_another_replica_finishes_a_batch(pavio, serve, new_database, tmp_path):
    local, ids = Folder(pavio, tmp_path / "data"), [f"n{n}" for n in range(300)]
    key, flags = local.key("--budget", 10_000_000), (*SCRIPTED, *SMALL, *PRICED)
    with serve(*flags, data_dir=local.path, api_key=key.secret) as server:
        conversation = server.client.conversations.create(items=[{"role": "user", "content": "Olá"}])
        batch = start(server.client, [*(line(it, max_tokens=8, user=it) for it in ids), "{"])
        when(server.client, batch, lambda now: now.request_counts.completed)

    ledger = ("--ledger", new_database())
    shared = Folder(pavio, local.path, *ledger)
    shared.run("audit", "move")
    with serve(*flags, *ledger, data_dir=local.path, api_key=key.secret) as first:
        num_done = first.client.batches.retrieve(batch.id).request_counts.completed
        when(first.client, batch, lambda now: now.request_counts.completed > num_done)
        first.process.terminate()
        first.process.wait()
    with serve(*flags, *ledger, data_dir=local.path, api_key=key.secret) as second:
        client = second.client
        batch = ended(client, batch)
        outputs = results(client, batch.output_file_id)
        assert [it["custom_id"] for it in outputs] == ids and shared.spent(key) == cost(outputs)
        assert [it.id for it in client.batches.list()] == [batch.id] and batch.request_counts.failed == 1
        shared.run("audit", "erase", "--subject", "n7")
        assert len(results(client, batch.output_file_id)) == 299
        client.files.delete(batch.input_file_id)
        assert {it.id for it in client.files.list()} == {batch.output_file_id, batch.error_file_id}

        client.responses.create(model=MODEL, conversation=conversation.id, input="Hi", max_output_tokens=2)
        assert len(list(client.conversations.items.list(conversation.id))) == 3
