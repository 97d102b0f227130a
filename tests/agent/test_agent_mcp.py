import shlex
import socket
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import odd_mcp_server
import pytest
from scripted_model import calls, in_order, last_text, says

WEATHER = (
    'Here is the weather.\n{"degrees":31,"sims":["about 8.95503123456789e+19; its last digits are lost"]}'
)


def test_the_reference_time_server_over_stdio(agent, model):
    zones = {"source_timezone": "America/Sao_Paulo", "target_timezone": "Asia/Tokyo"}
    wrong = calls("get_current_time", timezone="Nowhere/Town")
    model.reply = in_order(calls("convert_time", time="09:30", **zones), wrong, says("ok"))
    record = agent.record("run", "Go", "--mcp", shlex.join([sys.executable, "-m", "mcp_server_time"]))
    assert record["tools"] == ["convert_time", "get_current_time"]
    assert "T21:30:00+09:00" in last_text(model.requests[1])
    assert last_text(model.requests[2]).startswith("Error: ")


@pytest.fixture
def notes_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, Path(__file__).with_name("notes_mcp_server.py"), str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            process.kill()


def test_over_http_a_tool_not_marked_read_only_needs_approval(agent, model, notes_url):
    count = calls("my_notes_count")
    model.reply = in_order(count, calls("my_notes_add", text="olá"), count, says("ok"))
    config = agent.write("notes.toml", f'[agent.mcp_servers.notes]\nurl = "{notes_url}"\nprefix = "my_"\n')
    parked = agent.record("run", "Go", "--config", config, status=3)
    agent("approve", parked["run_id"], parked["pending"][0]["id"])
    assert [last_text(request) for request in model.requests[1:]] == ["0", "saved", "1"]


def test_the_user_can_mark_a_tool_read_only_so_that_it_is_called_again(agent, model, notes_url):
    add = calls("notes_add", text="a")
    model.reply = in_order(add, add, calls("notes_count"), says("ok"))
    table = f'[agent.mcp_servers.notes]\nurl = "{notes_url}"\nread_only = ["{{}}"]\n'
    agent("run", "Go", "--config", agent.write("a.toml", table.format("notes.add")))
    assert last_text(model.requests[3]) == "2"
    misspelt = agent.write("a.toml", table.format("add"))
    assert 'no tool "add"' in agent("run", "Go", "--config", misspelt, status=1).stderr


def test_a_secret_among_a_servers_arguments_is_hidden(agent, model):
    command = [*shlex.split(odd_server("2025-06-18")), "postgres://app:${PASSWORD}@db"]
    config = agent.write("db.toml", f"[agent.mcp_servers.db]\ncommand = {command}")
    model.reply = in_order(calls("secrets"), says("ok"))
    agent("run", "Go", "--config", config, env={"PASSWORD": "hunter2-S3cret"})
    assert "postgres://app:[secret]@db" in last_text(model.requests[1])
    assert "hunter2" not in str(model.requests)
    assert not any("hunter2" in path.read_text() for path in agent.data.rglob("*.jsonl"))


def odd_server(version):
    return shlex.join([sys.executable, str(Path(__file__).with_name("odd_mcp_server.py")), version])


@pytest.mark.parametrize("version", ["2025-06-18", "2026-07-28"])
def test_an_odd_server_works_in_either_protocol(agent, model, version):
    script = [calls(name) for name in ("weather", "huge", "secrets")] + [
        calls("echo", n=89550312345678901234)
    ]
    model.reply = in_order(*script, says("ok"))
    agent("run", "Go", "--mcp", odd_server(version), env={"HF_TOKEN": "hf_1", "PAVIO_LEDGER": "secret"})
    weather, huge, secrets, echo = map(last_text, model.requests[1:])
    assert weather == WEATHER
    assert huge == "Error: The tool ran, but its result is longer than 16 MiB. Ask for less."
    assert "PATH" in secrets and "HF_TOKEN" not in secrets and "PAVIO" not in secrets
    assert echo == "89550312345678901234"
    offered = {tool["function"]["name"]: tool["function"] for tool in model.requests[0]["tools"]}
    assert offered["weather"]["parameters"] == {"type": "object", "properties": {}}
    assert '"city":{"type":"text"}' in offered["broken"]["description"]


@pytest.mark.parametrize("version", ["2025-06-18", "2026-07-28"])
@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("json", "The tool ran, but its result is longer than 16 MiB. Ask for less."),
        ("events", "The reply broke off. The server stopped, or its result is longer than 16 MiB."),
    ],
)
def test_over_http_a_result_that_is_too_long_fails_alone(agent, model, version, kind, error):
    model.reply = in_order(calls("huge"), calls("weather"), says("ok"))
    with ThreadingHTTPServer(("127.0.0.1", 0), odd_mcp_server.Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        agent("run", "Go", "--mcp", f"http://127.0.0.1:{server.server_port}/{version}/{kind}")
        server.shutdown()
    assert list(map(last_text, model.requests[1:])) == [
        f"Error: {error}",
        WEATHER,
    ]


@pytest.mark.parametrize(("command", "cause"), [("no-such-program", "cannot start"), ("true", "MCP server")])
def test_a_server_that_does_not_start_is_named(agent, command, cause):
    stderr = agent("run", "Go", "--mcp", command, status=1).stderr
    assert cause in stderr and command in stderr and "rmcp::" not in stderr
