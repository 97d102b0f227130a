"""test_failures.py runs this, with SMALL_DISK naming a file system that it may fill."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

from folder import MODEL, SCRIPTED, SMALL, Folder, complete, eventually, ok, refusal, respond


def test_erasing_revoking_and_restarting_work(pavio, serve, monkeypatch):
    disk = Path(os.environ["SMALL_DISK"])
    folder = Folder(pavio, disk / "data")
    admin, first, second = folder.key("--admin"), folder.key(), folder.key()
    flags = (*SCRIPTED, *SMALL, "--log-content", "full")

    def fill():
        """Again before each step, as whatever filled the disk goes on."""
        with (disk / "filler").open("ab", buffering=0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(4096))

    with serve(*flags, data_dir=folder.path, api_key=admin.secret) as server:
        for subject in ("quokka", "wombat", "axolotl"):
            for _ in range(5):
                ok(respond(server, user=subject, padding=subject * 30_000))
        fill()
        eventually(lambda: refusal(complete(server)) == (503, "ledger_unavailable"))
        ok(server.http.delete(f"/admin/keys/{first.name}"))
        fill()
        assert ok(server.http.post("/admin/audit/erase", json={"subject": "quokka"}))["complete"]
        fill()
        assert folder.json("audit", "erase", "--subject", "wombat")["servers_cleared"] == 1
        assert not folder.holds("quokka") and not folder.holds("wombat") and folder.holds("axolotl")
        fill()
        server.process.terminate()
        assert server.process.wait(30) == 0

    fill()
    folder.run("keys", "revoke", second.name)
    fill()
    folder.run("audit", "verify")
    fill()
    # The fixture asks for the model's name, which a full disk may refuse.
    page = SimpleNamespace(data=[SimpleNamespace(id=MODEL)])
    monkeypatch.setattr("openai.resources.Models.list", lambda _: page)
    with serve(*flags, data_dir=folder.path, api_key=admin.secret) as server:
        fill()
        assert ok(server.http.post("/admin/audit/erase", json={"subject": "axolotl"}))["records"] == 5
        assert not folder.holds("axolotl")
        (disk / "filler").unlink()
        eventually(lambda: complete(server).status_code == 200)
        assert {refusal(complete(server, key)) for key in (first, second)} == {(401, "key_revoked")}
    assert (folder.path / "ledger/reserve").stat().st_size == (24 << 20) / 8
    folder.run("audit", "verify")
