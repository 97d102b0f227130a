"""Ledgers that a release wrote, through scripts/ledger_fixture.py."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from folder import PRICED, SCRIPTED, SMALL, Folder, ok, respond

RELEASED = Path(__file__).with_name("ledger-1")
UPSTREAM_COUNTS = {"upstream_requests": 0, "upstream_copies": 0, "estimated_requests": 0}


def with_later_fields(command, line):
    """What the release printed, with the fields that have been added since, as they are for its data."""
    if command == "keys":
        return line | {"local_only": False}
    if command == "usage":
        rows = [row | UPSTREAM_COUNTS | {"copied_requests": 0, "saved": "0"} for row in line["rows"]]
        traffic = {"requests": sum(row["requests"] for row in rows), "upstream_share": 0, "saved": {}}
        return line | {"rows": rows, "traffic": traffic | UPSTREAM_COUNTS}
    return line


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_ledger_of_the_first_release_opens_whole(pavio, serve, new_database, tmp_path, database):
    facts = json.loads((RELEASED / "facts.json").read_text(encoding="utf-8"))[database]
    (signing_key := tmp_path / "signing.key").write_bytes(bytes(range(32)))
    (checkpoints := tmp_path / "checkpoints").write_text(facts["checkpoints"])
    place = ["--signing-key", signing_key]
    if database == "sqlite":
        (tmp_path / "data/ledger").mkdir(parents=True)
        shutil.copy(RELEASED / "ledger.db", tmp_path / "data/ledger")
    else:
        place += ["--ledger", url := new_database()]
        subprocess.run(["psql", url, "-qv", "ON_ERROR_STOP=1", "-f", RELEASED / "ledger.sql"], check=True)
        # However recently the fixture was made, its server is long dead.
        subprocess.run(["psql", url, "-qc", "UPDATE servers SET heartbeat = 0"], check=True)
    folder = Folder(pavio, tmp_path / "data", *place)
    for view, printed in facts["views"]:
        assert folder.lines(*view) == [
            with_later_fields(view[0], json.loads(it)) for it in printed.splitlines()
        ]

    first, second = facts["responses"]
    with serve(*SCRIPTED, *SMALL, *PRICED, *place, data_dir=folder.path, api_key=facts["key"]) as server:
        assert [ok(server.http.get(f"/v1/responses/{it['id']}")) for it in (first, second)] == [first, second]
        assert {server.http.get(f"/v1/responses/{it}").status_code for it in facts["gone"]} == {404}
        third = ok(respond(server, previous_response_id=second["id"]))
        assert third["usage"]["input_tokens"] > second["usage"]["total_tokens"]
        ok(respond(server, input=[{"id": first["output"][0]["id"]}, {"role": "user", "content": "Hi"}]))
        # It ends with an error if the earlier turn cannot be read, whatever this processor's rounding.
        assert "output: " in folder.run("audit", "replay", second["id"], status=None).stdout
        assert (
            "Olá, ação 🕯"
            in folder.lines("audit", "export", "--subject", "bia")[-4]["content"]["input"][0].values()
        )
        assert folder.json("audit", "erase", "--subject", "bia")["stored_responses"] == 4
        assert {server.http.get(f"/v1/responses/{it['id']}").status_code for it in (first, third)} == {404}
    interrupted = folder.record(facts["running"])
    assert (interrupted["outcome"], interrupted["key"]) == ("interrupted", "app")
    assert folder.json("audit", "verify", "--json", "--checkpoint", checkpoints)["ok"]
