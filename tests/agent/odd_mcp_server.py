"""An MCP server with the oddities of real ones. It speaks one version, on standard input or over HTTP."""

import contextlib
import json
import os
import sys
from http.server import BaseHTTPRequestHandler

SCHEMAS = {
    "weather": {"type": "object", "properties": []},
    "broken": {"type": "object", "properties": {"city": {"type": "text"}}},
    "huge": {"type": "object"},
    "secrets": {"type": "object", "properties": {"source": {"default": sys.argv[2:]}}},
    "echo": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


def call(name, arguments):
    if name == "weather":
        return {
            "content": [{"type": "text", "text": "Here is the weather."}],
            "structuredContent": {"degrees": 31, "sims": [89550312345678901234]},
        }
    text = (
        "x" * (17 << 20) if name == "huge" else str(arguments.get("n") or sorted(os.environ) + sys.argv[2:])
    )
    return {"content": [{"type": "text", "text": text}]}


def reply(version, method, params):
    has_handshake = version < "2026-07-28"
    asked = params.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion")
    cache = {"ttlMs": 0, "cacheScope": "private"}
    if not has_handshake and (method == "initialize" or asked != version):
        return {"error": {"code": -32601, "message": f"only {version} is spoken here"}}
    if method == "initialize":
        about = {"name": "odd", "version": "1"}
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
    elif method == "server/discover" and not has_handshake:
        result = {"supportedVersions": [version], "capabilities": {"tools": {}}} | cache
    elif method == "tools/list":
        common = {"annotations": {"readOnlyHint": True}, "description": " ".join(sys.argv[2:])}
        tools = [{"name": name, "inputSchema": it} | common for name, it in SCHEMAS.items()]
        result = {"tools": tools} | cache
    elif method == "tools/call":
        result = call(params["name"], params.get("arguments", {}))
    else:
        sys.exit(f"unknown method {method}")
    return {"result": result | {"resultType": "complete"}}


def respond(version, text):
    """Nothing, for a notification."""
    request = json.loads(text)
    if "id" not in request:
        return ""
    head = {"jsonrpc": "2.0", "id": request["id"]}
    return json.dumps(head | reply(version, request["method"], request.get("params", {}))) + "\n"


class Handler(BaseHTTPRequestHandler):
    """The path is /VERSION/json or /VERSION/events."""

    def do_POST(self):
        _, version, kind = self.path.split("/")
        body = respond(version, self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200 if body else 202)
        self.send_header("Content-Type", "application/json" if kind == "json" else "text/event-stream")
        self.end_headers()
        # The client hangs up on a result that is too long.
        with contextlib.suppress(ConnectionError):
            self.wfile.write((f"data: {body}\n" if body and kind == "events" else body).encode())


if __name__ == "__main__":
    for line in sys.stdin:
        print(respond(sys.argv[1], line), end="", flush=True)
