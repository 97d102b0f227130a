"""A hosted API that says what a test tells it to, in the shapes that OpenAI and Anthropic document."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

SECRET = "sk-upstream/0123456789abcdef="
USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
# In a stream's place: the connection is cut, or stays open and silent.
CUT, HANG = object(), object()


def completion(text="Hosted.", usage=USAGE, calls=None, **more):
    message = {"role": "assistant", "content": None if calls else text}
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for at, (name, arguments) in enumerate(calls)
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    reply = {"id": "chatcmpl-theirs", "object": "chat.completion", "created": 1, "model": "big-2026"}
    return reply | {"choices": [choice]} | ({"usage": usage} if usage else {}) | more


def chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "chatcmpl-theirs", "object": "chat.completion.chunk", "created": 1, "model": "big-2026"} | {
        "choices": [choice]
    }


def chunks(*texts, usage=USAGE):
    counts = [chunk() | {"choices": [], "usage": usage}] if usage else []
    return [chunk(role="assistant"), *(chunk(content=it) for it in texts), chunk("stop"), *counts, "[DONE]"]


def error(status, message, code=None, headers=None):
    return (
        status,
        {"error": {"message": message, "type": "invalid_request_error", "code": code}},
        headers or {},
    )


class Provider:
    """Each of `replies` answers one request: an object, a list of events, or (status, object, headers).

    An event may be a function, which the stream waits for. Without replies, `answer` makes one.
    """

    def __init__(self):
        self.requests, self.replies, self.released = [], [], threading.Event()
        self.answer = lambda body: chunks("Hosted", ".") if body.get("stream") else completion()

    @property
    def last(self):
        return self.requests[-1]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider, raw = self.server.provider, self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(raw)
        provider.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, raw=raw))
        reply = provider.replies.pop(0) if provider.replies else provider.answer(body)
        with contextlib.suppress(ConnectionError):
            if reply is HANG:
                provider.released.wait()
            elif isinstance(reply, list):
                self.stream(reply, provider)
            else:
                self.whole(*reply if isinstance(reply, tuple) else (200, reply, {}))

    def whole(self, status, reply, headers):
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (
            headers | {"content-type": "application/json", "content-length": len(data)}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events, provider):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in events:
            if event is HANG:
                provider.released.wait()
            if event is CUT or event is HANG:
                self.close_connection = True
                return
            if callable(event):
                event()
                continue
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")


@contextlib.contextmanager
def providing():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.provider = provider = Provider()
        provider.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield provider
        finally:
            provider.released.set()
            server.shutdown()
