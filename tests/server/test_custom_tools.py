"""The tools and items of Responses that Codex uses."""

import json

import pytest
from wire import WEATHER, error

MODEL = "smollm2-135m"
SQL = 'SELECT "ação"\nFROM t'
GRAMMAR = 'start: "SELECT " ESCAPED_STRING LF "FROM " WORD\n%import common (ESCAPED_STRING, LF, WORD)'
QUERY = {
    "type": "custom",
    "name": "query",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
}
SKY = {
    "type": "namespace",
    "name": "sky",
    "description": "The sky.",
    "tools": [{"type": "function", "defer_loading": True} | WEATHER],
}


def call(name, **arguments):
    return (
        f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}], ensure_ascii=False)}</tool_call>"
    )


RULES = [
    {"say": "Olá"},
    {"when": "Query.", "say": call("query", input=SQL)},
    {"when": "3 rows", "say": "Three."},
    {"when": "Search.", "say": call("tool_search", query="weather")},
    {"when": "loaded: sky__get_weather", "say": call("sky__get_weather", city="Porto")},
]


@pytest.fixture(scope="module")
def scripted(serve, tmp_path_factory):
    (script := tmp_path_factory.mktemp("custom") / "script.json").write_text(json.dumps(RULES))
    with serve(MODEL, "--script", script) as server:
        yield server


def test_a_custom_tool_takes_text_and_gives_a_result(scripted):
    with scripted.client.responses.stream(model=MODEL, input="Query.", tools=[QUERY]) as stream:
        streamed = "".join(it.delta for it in stream if it.type == "response.custom_tool_call_input.delta")
        first = stream.get_final_response()
    [made] = first.output
    assert (made.type, made.name, made.input, streamed) == ("custom_tool_call", "query", SQL, SQL)
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "3 rows"}
    second = scripted.client.responses.create(
        model=MODEL, input=[result], previous_response_id=first.id, tools=[QUERY]
    )
    assert second.output_text == "Three."


def test_the_real_model_is_held_to_a_tools_regex(server):
    code = QUERY | {"format": {"type": "grammar", "syntax": "regex", "definition": r"^\d{3}\n[A-C]$"}}
    choice = {"type": "custom", "name": "query"}
    [made] = server.client.responses.create(model=MODEL, input="Hi", tools=[code], tool_choice=choice).output
    assert made.input[:3].isdigit() and made.input[3:] in ("\nA", "\nB", "\nC")


def test_a_deferred_tool_is_hidden_until_the_clients_search_finds_it(scripted):
    def create(tools, **options):
        return scripted.client.responses.create(model=MODEL, tools=tools, **{"input": "Search."} | options)

    first = create([SEARCH, SKY])
    [search] = first.output
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "weather"},
    )
    assert first.usage.input_tokens == create([SEARCH]).usage.input_tokens
    found = {
        "type": "tool_search_output",
        "call_id": search.call_id,
        "execution": "client",
        "tools": [SKY, SKY],
    }
    [made] = create([SEARCH, SKY], input=[found], previous_response_id=first.id).output
    assert (made.namespace, made.name, made.arguments) == ("sky", "get_weather", '{"city": "Porto"}')
    hosted, none = (
        create(tools, input="Hi").usage.input_tokens for tools in ([{"type": "tool_search"}, SKY], [])
    )
    assert hosted > none


def test_an_item_may_add_tools(scripted):
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [QUERY]},
        {"role": "user", "content": "Query."},
    ]
    assert scripted.client.responses.create(model=MODEL, input=items).output[0].input == SQL


@pytest.mark.parametrize("stream", [False, True])
def test_hosted_tools_are_left_out_and_named_unless_one_is_forced(scripted, stream):
    tools = [{"type": "web_search"}, QUERY, {"type": "code_interpreter", "container": {"type": "auto"}}]
    body = {"model": MODEL, "input": "Hi", "tools": tools, "stream": stream}
    reply = scripted.http.post("/v1/responses", json=body)
    assert reply.headers["x-pavio-omitted-tools"] == "code_interpreter, web_search"
    assert (
        "x-pavio-omitted-tools"
        not in scripted.http.post("/v1/responses", json=body | {"tools": [QUERY]}).headers
    )
    forced = error(scripted.http.post("/v1/responses", json=body | {"tool_choice": tools[0]}), 400)
    assert forced["param"] == "tool_choice" and "`web_search`, a hosted tool" in forced["message"]


def test_input_items_come_in_pages(scripted):
    responses = scripted.client.responses
    first = responses.create(
        model=MODEL, input=[{"role": "user", "content": str(n), "id": "same"} for n in range(5)]
    )
    second = responses.create(model=MODEL, input="fim", previous_response_id=first.id)
    texts = [*"01234", "Olá", "fim"]
    assert [it.content[0].text for it in responses.input_items.list(second.id, limit=2, order="asc")] == texts
    assert [it.content[0].text for it in responses.input_items.list(second.id)] == texts[::-1]
    assert (
        error(scripted.http.get(f"/v1/responses/{second.id}/input_items?limit=101"), 400)["param"] == "limit"
    )
    assert error(scripted.http.get("/v1/responses/resp_1/input_items"), 404)["code"] == "response_not_found"
