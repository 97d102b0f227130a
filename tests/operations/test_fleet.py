"""Two replicas, each with a data folder of its own, on one PostgreSQL ledger behind the real vllm-router."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import jsonschema
import openai
import pytest
from folder import MODEL, PRICED, SCRIPTED, SMALL, Folder, chat, complete, eventually, ok, refusal, respond
from wire import PLACE, QUESTION, WEATHER, forced


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def routing(replicas, log):
    port = free_port()
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "cache_aware"]
    command += ["--worker-urls", *(it.root for it in replicas), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    # Its default leaves a replica to itself until it is 32 requests ahead.
    command += ["--balance-abs-threshold", "2", "--worker-startup-check-interval", "1"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):

        def is_up():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        try:
            eventually(is_up, timeout_s=120)
            yield SimpleNamespace(http=http, model=MODEL, base_url=f"http://127.0.0.1:{port}/v1")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def fleet(pavio, serve, new_database, tmp_path_factory):
    home = tmp_path_factory.mktemp("fleet")
    (home / "signing.key").write_bytes(bytes(range(32)))
    shared = ("--ledger", new_database(), "--signing-key", home / "signing.key")
    folder = Folder(pavio, home / "operator", *shared)
    admin = folder.key("--admin")
    flags = (*SCRIPTED, *SMALL, *PRICED, *shared, "--threads", 1, "--log-content", "full")
    with (
        serve(*flags, api_key=admin.secret) as first,
        serve(*flags, api_key=admin.secret) as second,
        routing([first, second], home / "router.log") as router,
    ):
        yield SimpleNamespace(folder=folder, replicas=[first, second], router=router)


def servers_of(fleet, ids):
    return {index for index, it in enumerate(fleet.replicas) if any(one in it.stderr() for one in ids)}


def test_a_streamed_tool_round_trip_passes_and_a_prefix_returns_to_its_replica(fleet):
    client = openai.OpenAI(base_url=fleet.router.base_url, api_key=fleet.folder.key().secret, max_retries=0)
    ask = {"model": MODEL, "temperature": 0, "max_tokens": 40, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(messages=QUESTION, **forced(WEATHER), **ask) as stream:
        first = stream.get_final_completion()
    [call] = first.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PLACE)
    with client.chat.completions.stream(messages=QUESTION, **forced(WEATHER), **ask) as stream:
        assert (
            stream.get_final_completion().usage.prompt_tokens_details.cached_tokens
            > first.usage.prompt_tokens - 17
        )

    made = {
        "id": call.id,
        "type": "function",
        "function": {"name": "get_weather", "arguments": call.function.arguments},
    }
    result = {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [made]}, result]
    pieces = [
        it.choices[0].delta.content
        for it in client.chat.completions.create(messages=messages, stream=True, **ask)
        if it.choices
    ]
    assert len(list(filter(None, pieces))) > 1
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(model=MODEL, messages=QUESTION)


def test_a_budget_holds_across_both(fleet):
    # Each costs 3 + 2 * 10, so the budget pays for twelve.
    key = fleet.folder.key("--budget", 12 * 23 + 22)
    with ThreadPoolExecutor(40) as pool:
        replies = list(
            pool.map(lambda n: complete(fleet.router, key, prompt=[500 + n] * 3, max_tokens=10), range(40))
        )
    answered = [reply.json()["id"] for reply in replies if reply.status_code == 200]
    assert {reply.status_code for reply in replies} == {200, 429}
    assert (len(answered), fleet.folder.spent(key)) == (12, 12 * 23)
    assert servers_of(fleet, [it["id"] for it in fleet.folder.records("--key", key.name)]) == {0, 1}
    for replica in fleet.replicas:
        assert refusal(complete(replica, key, max_tokens=10)) == (429, "insufficient_quota")
    fleet.folder.run("keys", "revoke", key.name)
    assert [refusal(complete(it, key)) for it in fleet.replicas] == [(401, "key_revoked")] * 2


def test_a_response_is_shared_and_an_erasure_reaches_both(fleet):
    first, second = fleet.replicas
    text = "My name is Quokka, and I live at the end of a long road, past the mill and the old stone bridge."
    stored = ok(respond(first, input=text, user="ana"))
    later = ok(respond(second, previous_response_id=stored["id"]))
    assert "output: identical" in fleet.folder.run("audit", "replay", later["id"]).stdout

    def cached():
        return [
            ok(chat(it, text=text))["usage"]["prompt_tokens_details"]["cached_tokens"]
            for it in fleet.replicas
        ]

    assert min(cached()) > 0
    receipt = fleet.folder.json("audit", "erase", "--subject", "ana")
    assert (receipt["complete"], receipt["servers_cleared"], receipt["stored_responses"]) == (True, 2, 2)
    assert cached() == [0, 0]
    assert {it.http.get(f"/v1/responses/{later['id']}").status_code for it in fleet.replicas} == {404}


def test_killing_one_loses_no_record_of_an_answered_request_and_its_reservations_expire(fleet):
    victim, survivor = fleet.replicas
    key, held, answered, is_over = (
        fleet.folder.key(),
        fleet.folder.key("--budget", 1003),
        [],
        threading.Event(),
    )

    def keep_asking(number):
        while not is_over.is_set():
            if (reply := complete(fleet.router, key, prompt=[600 + number] * 3)).status_code == 200:
                answered.append(reply.json()["id"])

    def hold_the_budget():
        with contextlib.suppress(httpx.TransportError):
            complete(victim, held, max_tokens=500)

    with ThreadPoolExecutor(9) as pool:
        askers = [pool.submit(keep_asking, number) for number in range(8)]
        try:
            eventually(lambda: servers_of(fleet, answered) == {0, 1})
            pool.submit(hold_the_budget)
            eventually(
                lambda: victim.health()["num_used_blocks"] > 1 and reservations(fleet.folder, held) == 1
            )
            victim.process.kill()
            assert refusal(complete(survivor, held)) == (429, "budget_reserved")
            num_before = len(answered)
            eventually(lambda: len(answered) > num_before + 20)
        finally:
            is_over.set()
        for asker in askers:
            asker.result()

    records = {it["id"] for it in fleet.folder.records("--key", key.name) if it["outcome"] == "completed"}
    assert records >= set(answered) and fleet.folder.json("audit", "verify", "--json")["ok"]
    eventually(lambda: complete(survivor, held).status_code == 200)

    # The survivor takes it for dead after a minute of silence.
    query(fleet.folder, f"UPDATE servers SET heartbeat = 0 WHERE url = '{victim.root}'")
    eventually(lambda: "interrupted" in [it["outcome"] for it in fleet.folder.records("--key", held.name)])


def reservations(folder, key):
    return int(query(folder, f"SELECT count(*) FROM reservations WHERE key_name = '{key.name}'"))


def query(folder, sql):
    url = folder.flags[folder.flags.index("--ledger") + 1]
    return subprocess.check_output(["psql", url, "-Atc", sql])
