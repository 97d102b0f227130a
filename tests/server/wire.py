"""What the server's tests share: a tool that a tiny model can be made to call, and readers of raw replies."""

import json

QUESTION = [{"role": "user", "content": "What is the weather in Lisbon?"}]
CITIES = ["Lisbon", "Porto"]
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": PLACE}


def tool(function):
    return {"type": "function", "function": function}


def forced(function):
    return {"tools": [tool(function)], "tool_choice": tool({"name": function["name"]})}


def json_schema(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def frames(reply):
    """Each server-sent event as a dict of its fields."""
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    blocks = [block for block in reply.text.split("\n\n") if block and not block.startswith(":")]
    return [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]


def chunks(reply):
    """The chunks of a stream that must end with [DONE]."""
    *events, last = frames(reply)
    assert last == {"data": "[DONE]"}
    return [json.loads(event["data"]) for event in events]


def error(reply, status):
    """The error of a reply that must have this status and OpenAI's shape."""
    assert reply.status_code == status, reply.text[:500]
    assert reply.headers["content-type"] == "application/json"
    found = reply.json()["error"]
    assert set(found) == {"message", "type", "param", "code"}
    assert found["message"] and found["type"] and found["code"]
    return found
