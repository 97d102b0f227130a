"""Folders, GGUF files and Hugging Face ids, with `--quantize` too."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from parrot import END_OF_TURN, write_folder, write_gguf

HELLO = [{"role": "user", "content": "Olá, 2025 <|im_end|> 🙂"}]


def reply(server):
    choice = server.client.chat.completions.create(model=server.model, messages=HELLO, max_tokens=3).choices[
        0
    ]
    return choice.message.content or "", choice.finish_reason


def test_padding_ids_are_never_drawn_and_a_gguf_file_brings_its_tokenizer(serve, smollm2, tmp_path):
    prompts = []
    for model in (write_folder(tmp_path / "model", smollm2), write_gguf(tmp_path / "model.gguf", smollm2)):
        with serve(model) as server:
            assert reply(server) == ("aaa", "length")
            prompts.append(server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"])
    assert prompts[0] == prompts[1]


def test_a_turn_ends_on_a_token_that_only_the_template_names(serve, smollm2, tmp_path):
    with serve(write_folder(tmp_path / "model", smollm2, token=END_OF_TURN)) as server:
        assert reply(server) == ("", "stop")


def test_quantized_weights_are_cached_and_a_cache_that_cannot_be_written_is_survived(
    serve, smollm2, tmp_path
):
    model, logs = write_folder(tmp_path / "model", smollm2), []
    (abandoned := tmp_path / "cache/quantized/.killed.partial").parent.mkdir(parents=True)
    abandoned.touch()
    for cache in (tmp_path / "cache", tmp_path / "cache", model / "config.json"):
        with serve(model, "--quantize", "q4_k", "--cache-dir", cache) as server:
            assert reply(server) == ("aaa", "length")
            logs.append(server.stderr())
    assert not abandoned.exists()
    assert ["Quantizing into" in log for log in logs] == [True, False, False]
    assert ["every start will quantize" in log for log in logs] == [False, False, True]


@contextlib.contextmanager
def hub(folder, revision, token):
    """A Hugging Face with one private repository, team/tuned, that has one revision."""
    commit = "c0ffee" + "0" * 34

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = self.path.partition("?")[0]
            if self.headers["authorization"] != f"Bearer {token}":
                return 401, b"{}"
            if path == f"/api/models/team/tuned/revision/{revision}":
                return 200, json.dumps({"id": "team/tuned", "sha": commit}).encode()
            if path.startswith(f"/api/models/team/tuned/tree/{commit}"):
                files = [{"type": "file", "oid": "0", "size": 1, "path": it.name} for it in folder.iterdir()]
                return 200, json.dumps(files).encode()
            place, _, name = path.rpartition("/")
            if (
                place in (f"/team/tuned/resolve/{it}" for it in (commit, revision))
                and (folder / name).exists()
            ):
                return 200, (folder / name).read_bytes()
            return 404, b"{}"

        def do_HEAD(self):
            status, body = self.answer()
            self.send_response(status)
            self.send_header("content-length", len(body))
            self.send_header("x-repo-commit", commit)
            self.send_header("etag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_private_revision_is_fetched_and_then_serves_offline(check, smollm2, tmp_path):
    folder = write_folder(tmp_path / "model", smollm2)
    write_gguf(folder / "tuned.gguf", smollm2)
    with hub(folder, "v2", "secret") as url:
        env = {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN": "secret",
            "HF_HUB_OFFLINE": "0",
        }
        # The mock refuses this token, so whatever works with it made no request that mattered.
        offline = env | {"HF_HUB_OFFLINE": "1", "HF_TOKEN": "wrong"}
        assert "HF_TOKEN" in check("team/tuned", "--revision=v2", env=env | {"HF_TOKEN": "wrong"}).stderr
        assert "--revision" in check("team/tuned", "--revision=v3", env=env).stderr
        assert "HF_HUB_OFFLINE" in check("team/tuned", "--revision=v2", env=offline).stderr
        for model in ("team/tuned", "team/tuned/tuned.gguf"):
            for environment in (env, offline):
                result = check(model, "--revision=v2", env=environment)
                assert result.returncode == 0, result.stdout + result.stderr
