"""Uploads: what a key can do with them, and what the disk holds."""

import random

import openai
import pytest
from batches import client_of, line
from folder import SCRIPTED, SMALL, eventually, ok, refusal

BINARY = random.Random(0).randbytes(3_000_000)


def test_a_file_comes_back_as_it_was_sent_and_only_to_its_key(governed, shared):
    client, stranger = client_of(governed, shared.key()), client_of(governed, shared.key())
    lines = (
        b"\xef\xbb\xbf\r\n" + "".join(line(f"n{n}") + "\r\n\n" for n in range(3000)).encode() + b"\xff \n\n"
    )
    sent = [
        ("relatório.bin", BINARY, "user_data"),
        ("a.jsonl", lines, "batch"),
        ("empty.txt", b"", "user_data"),
    ]
    files = [client.files.create(file=(name, content), purpose=purpose) for name, content, purpose in sent]
    for file, (name, content, purpose) in zip(files, sent, strict=True):
        assert (file.filename, file.bytes, file.purpose) == (name, len(content), purpose)
        assert file.expires_at - file.created_at == 30 * 24 * 3600
        assert client.files.retrieve(file.id) == file and client.files.content(file.id).content == content
    assert list(client.files.list(limit=2)) == files[::-1]
    assert list(client.files.list(purpose="user_data", order="asc")) == files[::2]
    assert list(stranger.files.list()) == [] and not shared.holds("relatório")

    wrong_secret = files[0].id[:-22] + "x" * 22
    for who, file_id in [(stranger, files[0].id), (client, wrong_secret)]:
        for attempt in (who.files.retrieve, who.files.content, who.files.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(file_id)
    assert client.files.delete(files[0].id).deleted and list(client.files.list()) == files[:0:-1]


def test_the_file_may_come_before_its_purpose_as_nodes_sdk_sends_it(governed):
    def upload(name):
        form = [("file", (name, line("a").encode())), ("purpose", (None, "batch"))]
        return governed.http.post("/v1/files", files=form)

    assert ok(upload("A.JSONL"))["purpose"] == "batch"
    assert ".jsonl" in upload("a.txt").json()["error"]["message"]


def test_a_refused_upload_says_why_and_takes_no_room(serve, fresh):
    with serve(*SCRIPTED, *SMALL, "--response-storage", "16MiB", data_dir=fresh.path) as server:

        def upload(content, purpose="batch"):
            return server.http.post("/v1/files", data={"purpose": purpose}, files={"file": ("a", content)})

        def fits_again():
            return upload(bytes(12 << 20), "user_data").status_code == 200

        assert refusal(server.http.post("/v1/files", json={})) == (400, "invalid_value")
        assert refusal(upload(b"{}", "other")) == (400, "invalid_value")
        assert "UTF-16" in upload(line("a").encode("utf-16")).text
        assert "50000 requests" in upload(b"1\n" * 50_001).text
        assert "request 2 " in upload(b"1\n" + b"x" * (9 << 20)).text
        assert refusal(upload(bytes(20 << 20), "user_data")) == (429, "insufficient_quota")
        eventually(fits_again)
        assert not fits_again()
        (kept,) = server.client.files.list()
        server.client.files.delete(kept.id)
        eventually(fits_again)


def test_without_keys_a_restart_leaves_the_secret_to_the_id_alone(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        file = server.client.files.create(file=("a.txt", b"numbat"), purpose="user_data")
        assert list(server.client.files.list()) == [file]
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        (listed,) = server.client.files.list()
        assert (listed.id, listed.filename) == (file.id[:-24], "") and not fresh.holds("numbat")
        with pytest.raises(openai.BadRequestError, match="whole id"):
            server.client.files.content(listed.id)
        assert server.client.files.content(file.id).content == b"numbat"
        assert server.client.files.delete(listed.id).deleted


def test_an_expired_file_is_gone_at_once_and_swept_at_the_next_start(serve, fresh):
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path) as server:
        hour = {"anchor": "created_at", "seconds": 3600}
        file = server.client.files.create(file=("a", BINARY), purpose="user_data", expires_after=hour)
        assert file.expires_at - file.created_at == 3600
        fresh.sql("UPDATE objects SET expires = expires - 3600 * 1000")
        assert refusal(server.http.get(f"/v1/files/{file.id}/content")) == (404, "file_not_found")
    with serve(*SCRIPTED, *SMALL, data_dir=fresh.path):
        eventually(lambda: fresh.count("sealed") + fresh.count("objects") == 0)
