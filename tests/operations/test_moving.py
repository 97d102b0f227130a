"""Routes and adapters on a PostgreSQL ledger, which reach a replica that no command talks to."""

import json
import shutil
import subprocess

from folder import MODEL, SMALL, Folder, chat, ok, refusal

PASSWORD = "<vela> 42"


def test_a_route_and_an_adapter_reach_every_replica_and_can_be_undone(
    pavio, serve, new_database, adapter, tmp_path
):
    def replica(name):
        flags = (*SMALL, "--name=base", *folder.flags)
        return serve(MODEL, *flags, data_dir=tmp_path / name, api_key=key.secret)

    def answers(*servers):
        replies = [
            ok(chat(it, None, "The password?", model="gpt", max_tokens=6, temperature=0)) for it in servers
        ]
        return [it["choices"][0]["message"]["content"].strip() == PASSWORD for it in replies]

    def copy(name, **settings):
        folder = shutil.copytree(adapter, tmp_path / name)
        own = json.loads((adapter / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(own | settings))
        return folder

    def num_kept():
        command = ["psql", url, "-Atc", "SELECT COUNT(DISTINCT digest) FROM adapter_files"]
        return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    # It begins in SQLite, so that the move takes routes and adapters along.
    local, url = Folder(pavio, tmp_path / "data"), new_database()
    key = local.key("--admin")
    local.run("adapters", "add", "vela", first := copy("first"))
    local.run("routes", "set", "gpt", "--to", "base")
    local.run("audit", "move", "--ledger", url)
    shutil.rmtree(first)
    folder = Folder(pavio, local.path, "--ledger", url, "--signing-key", local.path / "ledger/signing.key")

    with replica("a") as one, replica("b") as other:
        assert answers(one, other) == [False, False]
        folder.run("routes", "set", "gpt", "--to", "vela")
        assert answers(one, other) == [True, True]
        folder.run("adapters", "add", "vela", copy("faint", lora_alpha=0.001))
        assert answers(one, other) == [False, False]
        refused = folder.run("adapters", "add", "vela", wrong := copy("wrong", r=3), status=1).stderr
        assert "ADAPTER" not in refused and "/tmp/.tmp" not in refused.replace(str(wrong), "")
        assert "holds no adapter" in folder.run("adapters", "add", "vela", tmp_path, status=1).stderr
        assert num_kept() == 2
        folder.run("adapters", "undo", "vela")
        assert answers(one, other) == [True, True] and num_kept() == 1
    with replica("a") as one:
        assert answers(one) == [True]
        assert "the route `gpt` leads to it" in folder.run("adapters", "remove", "vela", status=1).stderr
        folder.run("routes", "set", "gpt", "--to", "base")
        folder.run("adapters", "remove", "vela", "--purge")
        assert answers(one) == [False] and refusal(chat(one, model="vela")) == (404, "model_not_found")
    assert num_kept() == 0 and folder.lines("adapters", "list", "--json") == []
    assert "no longer has the files" in folder.run("adapters", "undo", "vela", status=1).stderr
    assert "`vela`, which was removed" in folder.run("routes", "undo", "gpt", status=1).stderr
    folder.run("audit", "verify")
