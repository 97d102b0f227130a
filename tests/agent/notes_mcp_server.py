"""A server on the official MCP SDK, over streamable HTTP, listening on the descriptor that it is given."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("notes")
notes: list[str] = []


@server.tool(name="notes.add")
def add(text: str) -> str:
    """Save a note."""
    notes.append(text)
    return "saved"


@server.tool(name="notes.count", annotations=ToolAnnotations(read_only_hint=True))
def count() -> int:
    """Count the notes."""
    return len(notes)


config = uvicorn.Config(server.streamable_http_app(), log_level="warning")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
