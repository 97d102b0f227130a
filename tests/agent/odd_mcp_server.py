"""An MCP server on standard input, with the oddities of real ones. It speaks only the version given."""

import json
import os
import sys

VERSION = sys.argv[1]
HAS_HANDSHAKE = VERSION < "2026-07-28"
SCHEMAS = {
    "weather": {"type": "object", "properties": []},
    "broken": {"type": "object", "properties": {"city": {"type": "text"}}},
    "huge": {"type": "object"},
    "secrets": {"type": "object"},
    "echo": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


def call(name, arguments):
    if name == "weather":
        return {
            "content": [{"type": "text", "text": "Here is the weather."}],
            "structuredContent": {"degrees": 31},
        }
    text = "x" * (17 << 20) if name == "huge" else str(arguments.get("n") or sorted(os.environ))
    return {"content": [{"type": "text", "text": text}]}


def reply(method, params):
    asked = params.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion")
    cache = {"ttlMs": 0, "cacheScope": "private"}
    if not HAS_HANDSHAKE and (method == "initialize" or asked != VERSION):
        return {"error": {"code": -32601, "message": f"only {VERSION} is spoken here"}}
    if method == "initialize":
        about = {"name": "odd", "version": "1"}
        result = {"protocolVersion": VERSION, "capabilities": {"tools": {}}, "serverInfo": about}
    elif method == "server/discover" and not HAS_HANDSHAKE:
        result = {"supportedVersions": [VERSION], "capabilities": {"tools": {}}} | cache
    elif method == "tools/list":
        hints = {"readOnlyHint": True}
        tools = [{"name": name, "inputSchema": it, "annotations": hints} for name, it in SCHEMAS.items()]
        result = {"tools": tools} | cache
    elif method == "tools/call":
        result = call(params["name"], params.get("arguments", {}))
    else:
        sys.exit(f"unknown method {method}")
    return {"result": result | {"resultType": "complete"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        head = {"jsonrpc": "2.0", "id": request["id"]}
        print(json.dumps(head | reply(request["method"], request.get("params", {}))), flush=True)
