"""Downloads into an empty cache, from a stand-in for the Hugging Face hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

REPOSITORY = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34
SHARD = "model-00002-of-00003.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.removeprefix(f"/{REPOSITORY}/resolve/{COMMIT}/")
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            entries = [{"type": "file", "oid": "", "size": len(it), "path": n} for n, it in hub.files.items()]
            body = json.dumps(entries).encode()
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            body = json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode()
        elif name in hub.files:
            body = hub.files[name]
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        # A proxy may drop the length, and then a broken connection looks like the file's end.
        if self.command == "HEAD" or not hub.hides_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            hub.fetched.append(name)
            self.wfile.write(body[: len(body) // 2] if name == hub.cuts else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    cuts = None
    hides_length = False

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files["pytorch_model.bin"] = b"the same weights in a format that is not read"
        self.fetched = []
        self.snapshot = home / "hub/models--someone--tiny/snapshots" / COMMIT
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }

    def take_fetched_weights(self):
        fetched, self.fetched = self.fetched, []
        return sorted(name for name in fetched if name.endswith((".safetensors", ".bin")))


@pytest.fixture
def hub(tiny, tmp_path):
    with Hub(tiny, tmp_path / "huggingface") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def answer(serve, model, env=None):
    with serve(model, env=env) as server:
        reply = server.client.completions.create(model=server.model, prompt="Hi", temperature=0, logprobs=0)
        return reply.choices[0].logprobs.token_logprobs


def test_a_model_is_downloaded_once_and_then_serves_without_the_hub(serve, hub, tiny):
    expected = answer(serve, tiny)
    assert answer(serve, REPOSITORY, hub.env) == expected != []
    assert hub.take_fetched_weights() == sorted(path.name for path in tiny.glob("*.safetensors"))
    assert answer(serve, REPOSITORY, hub.env) == expected
    assert hub.take_fetched_weights() == []
    assert answer(serve, REPOSITORY, hub.env | {"HF_HUB_OFFLINE": "1"}) == expected
    assert hub.fetched == []


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_downloaded(refusal, hub):
    assert "does not fit" in refusal(REPOSITORY, "--kv-memory", "100TiB", env=hub.env)
    assert "config.json" in hub.fetched and hub.take_fetched_weights() == []


@pytest.mark.parametrize("hides_length", [False, True])
def test_a_download_that_is_cut_short_is_refused_and_mended_by_the_next_start(
    refusal, serve, hub, hides_length
):
    hub.cuts, hub.hides_length = SHARD, hides_length
    assert " again" in refusal(REPOSITORY, env=hub.env)
    hub.cuts = None
    assert answer(serve, REPOSITORY, hub.env)
    assert (hub.snapshot / SHARD).read_bytes() == hub.files[SHARD]


@pytest.mark.parametrize("name", [SHARD])
def test_a_file_that_was_truncated_in_the_cache_is_downloaded_again(refusal, serve, hub, name):
    expected = answer(serve, REPOSITORY, hub.env)
    (hub.snapshot / name).write_bytes(hub.files[name][:-9])
    assert name in refusal(REPOSITORY, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    hub.take_fetched_weights()
    assert answer(serve, REPOSITORY, hub.env) == expected
    assert hub.take_fetched_weights() == ([SHARD] if name == SHARD else [])
