"""A stand-in for the Hugging Face hub on loopback, with its digests, redirects and error codes."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PAGE_SIZE = 400
MAX_SIBLINGS = 1000


def is_large(name):
    return name.endswith((".safetensors", ".gguf", ".bin"))


def etag(name, contents):
    if is_large(name):
        return hashlib.sha256(contents).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status, code=None):
        self.reply(status, b"<html>Sorry</html>", x_error_code=code)

    def do_GET(self):
        hub, (path, _, query) = self.server.hub, self.path.partition("?")
        hub.requests.append(f"{self.command} {path}")
        is_stranger = hub.token is not None and self.headers["authorization"] != f"Bearer {hub.token}"
        pattern = r"/(?:api/models/|stored/)?(\w+/\w+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        repository, verb, revision, name = map(unquote, re.fullmatch(pattern, path).groups())
        commit = hub.refs.get((repository, revision), revision)
        files = hub.commits.get((repository, commit))
        if self.server is hub.storage:
            assert "authorization" not in self.headers, "the token has left the hub"
            self.send_file(name, files[name])
        elif hub.outage:
            self.refuse(hub.outage)
        elif is_stranger and not hub.is_gated:
            self.refuse(401, "RepoNotFound")
        elif hub.is_mirror and verb != "resolve" and commit == revision:
            self.refuse(404)
        elif files is None:
            self.refuse(404, "RevisionNotFound")
        elif verb == "revision":
            siblings = [{"rfilename": it} for it in sorted(files)[:MAX_SIBLINGS]]
            self.reply(200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())
        elif verb == "tree":
            start = int(query.partition("cursor=")[2] or 0)
            page = [{"type": "file", "path": it} for it in sorted(files)[start : start + PAGE_SIZE]]
            link = f'<{hub.url}{path}?recursive=true&cursor={start + PAGE_SIZE}>; rel="next"'
            self.reply(200, json.dumps(page).encode(), link=link if start + PAGE_SIZE < len(files) else None)
        elif is_stranger:
            self.refuse(403 if "authorization" in self.headers else 401, "GatedRepo")
        elif name not in files:
            self.refuse(404, "EntryNotFound")
        elif is_large(name):
            about = {"x_linked_etag": f'"{etag(name, files[name])}"', "x_linked_size": len(files[name])}
            location = f"http://127.0.0.1:{hub.storage.server_port}/stored{path}"
            self.reply(302, b"Found", location=location, x_repo_commit=commit, **about)
        else:
            self.send_file(name, files[name], etag=f'"{etag(name, files[name])}"', x_repo_commit=commit)

    def send_file(self, name, contents, **headers):
        hub = self.server.hub
        if self.command == "HEAD":
            return self.reply(200, contents, **headers)
        start = int(re.search(r"\d+", self.headers.get("range", "0"))[0])
        status, rest, fault = 206 if start else 200, contents[start:], hub.faults.get(name)
        hub.fetched.append((name, start))
        if isinstance(fault, int):
            self.refuse(fault)
        elif fault == "garbled":
            self.reply(status, rest[:-1] + bytes([rest[-1] ^ 1]), **headers)
        elif fault:
            # A proxy may drop the length, and then a broken connection looks like the file's end.
            length = None if fault == "cut without a length" else len(rest)
            self.reply(status, rest[: len(rest) // 2], content_length=length, **headers)
            if fault == "stalled":
                self.rfile.read(1)
        else:
            self.reply(status, rest, **headers)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(contextlib.ExitStack):
    """Large files lie on a second port, as the hub's do on another host."""

    token = None
    is_gated = False
    # Some mirrors serve a commit's files, but describe only branches.
    is_mirror = False
    # The status of every answer.
    outage = None

    def __init__(self, home):
        super().__init__()
        self.front, self.storage = (self.start() for _ in range(2))
        self.url = f"http://127.0.0.1:{self.front.server_port}"
        self.refs, self.commits, self.requests, self.fetched = {}, {}, [], []
        # By a file's name: a status, "garbled", "cut", "cut without a length" or "stalled".
        self.faults = {}
        self.cache = home / "hub"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(self.cache)}
        self.env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "HF_TOKEN_PATH": ""}
        self.offline = self.env | {"HF_HUB_OFFLINE": "1"}

    def start(self):
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.hub = self
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.callback(server.shutdown)
        return server

    def push(self, repository, files, revision="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repository, commit], self.refs[repository, revision] = files, commit
        return commit

    def folder(self, repository):
        return self.cache / f"models--{repository.replace('/', '--')}"

    def take_fetched(self):
        fetched, self.fetched = self.fetched, []
        return sorted(name for name, _ in fetched)
