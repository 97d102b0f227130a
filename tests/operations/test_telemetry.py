"""JSON logs, and traces as a collector gets them."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from folder import MODEL, SCRIPTED, SMALL, chat, ok, respond
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response_only(200)
        self.end_headers()


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def attributes(holder):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in holder.attributes}


def spans_by_service(collector):
    found = {}
    for path, body in collector.posts:
        assert path == "/v1/traces"
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            spans = found.setdefault(attributes(group.resource)["service.name"], [])
            spans += [span for scope in group.scope_spans for span in scope.spans]
    return found


def stop(server):
    server.process.terminate()
    assert server.process.wait(60) == 0


def test_one_trace_joins_an_agents_run_to_the_servers_work_and_holds_no_content(
    pavio, serve, collector, tmp_path
):
    with serve(*SCRIPTED, "--log-content", "full", "--otlp-endpoint", collector.url) as server:
        command = [
            pavio,
            "agent",
            "run",
            "Use calculate: what is 1234 * 5678, quokka?",
            "--subject",
            "wombat",
        ]
        command += [
            "--protocol",
            "json",
            "--tools",
            "calculate",
            "--max-turns",
            "3",
            "--max-reply-tokens",
            "60",
        ]
        command += [
            "--base-url",
            server.base_url,
            "--otlp-endpoint",
            collector.url,
            "--data-dir",
            tmp_path,
            "--json",
        ]
        record = json.loads(subprocess.run(command, capture_output=True, cwd=tmp_path).stdout)
        stored = ok(respond(server))["id"]
        ok(server.http.get(f"/v1/responses/{stored}"))
        stop(server)

    public, secret = stored.encode().split(b"sk", 1)
    sent = b"".join(body for _, body in collector.posts)
    assert public in sent and secret not in sent
    spans = spans_by_service(collector)
    [run] = [it for it in spans["pavio-agent"] if it.name == "invoke_agent"]
    assert (
        attributes(run)["pavio.run"] == record["run_id"]
        and attributes(run)["pavio.outcome"] == record["outcome"]
    )
    children = [it for it in spans["pavio-agent"] if it.parent_span_id == run.span_id]
    assert [it.name for it in children if it.name != f"chat {MODEL}"] == [
        f"execute_tool {it}" for it in record["tools"]
    ]
    asked = {it.span_id for it in children if it.name == f"chat {MODEL}"}
    served = [it for it in spans["pavio"] if it.trace_id == run.trace_id]
    assert {it.parent_span_id for it in served} == asked and len(asked) == record["turns"] > 0
    assert sum(attributes(it)["gen_ai.usage.output_tokens"] for it in served) == record["output_tokens"]
    for span in served:
        [first_token] = span.events
        assert span.start_time_unix_nano < first_token.time_unix_nano <= span.end_time_unix_nano
    assert not any(word in body for _, body in collector.posts for word in (b"quokka", b"wombat", b"1234 *"))


def test_every_line_of_a_json_log_is_an_object_and_a_dead_collector_harms_no_request(serve, collector):
    collector.shutdown()
    collector.server_close()
    with serve(*SCRIPTED, *SMALL, "--log-format", "json", "--otlp-endpoint", collector.url) as server:
        server.http.headers["x-pavio-run"] = "run_1"
        reply, refused = ok(chat(server, text="quokka", user="wombat")), chat(server, temperature=9)
        stop(server)
        log = server.stderr()
    by_id = {line.get("id"): line for line in map(json.loads, log.splitlines())}
    done = by_id[reply["id"]]
    assert (done["message"], done["run"], done["status"], done["output_tokens"]) == (
        "request completed",
        "run_1",
        200,
        2,
    )
    assert by_id[refused.headers["x-request-id"]]["error"] == "invalid_value"
    assert "quokka" not in log and "wombat" not in log


def test_a_start_that_fails_says_why_in_json(check):
    result = check("./nothing", "--log-format", "json", "--port", 0, command="serve")
    last = [json.loads(line) for line in result.stderr.splitlines()][-1]
    assert (result.returncode, last["level"]) == (1, "ERROR") and "nothing" in last["message"]
