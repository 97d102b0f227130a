"""`pavio compare` and `pavio dataset`, on answers whose agreement can be worked out by hand."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from folder import Folder, chat, ok, refusal, respond
from provider import completion, providing

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("sky", "tide")]
FORM = {"type": "json_schema", "json_schema": {"name": "form", "schema": {"type": "object"}}}
MARKUP = "<script>alert(1)</script>"


def call(name, city):
    return f'<tool_call>[{{"name": "{name}", "arguments": {{"city": "{city}"}}}}]</tool_call>'


# Each question, with what the hosted model and the local one answer, and the rest of its request.
CASES = {
    "Q-same-call": (completion(calls=[("sky", '{ "city" : "Rio" }')]), call("sky", "Rio"), {"tools": TOOLS}),
    "Q-other-city": (completion(calls=[("sky", '{"city":"Rio"}')]), call("sky", "Natal"), {"tools": TOOLS}),
    "Q-other-tool": (completion(calls=[("sky", '{"city":"Rio"}')]), call("tide", "Rio"), {"tools": TOOLS}),
    "Q-no-call": (completion(calls=[("sky", '{"city":"Rio"}')]), "No.", {"tools": TOOLS}),
    "Q-same-form": (completion('{"b": 2, "a": 1.0}'), '{"a": 1, "b": 2}', {"response_format": FORM}),
    "Q-half-form": (completion('{"a": 1, "b": 2}'), '{"a": 1, "b": 3}', {"response_format": FORM}),
    "Q-same-text": (completion("Police killed the gunman."), "police killed the gunman", {}),
    f"Q-far-text {MARKUP}": (completion("police killed the gunman"), "the gunman kill police", {}),
}


@pytest.fixture
def bench(serve, pavio, tmp_path):
    folder, script = Folder(pavio, tmp_path / "data"), tmp_path / "script.json"
    script.write_text(
        json.dumps([{"when": when, "say": it[1]} for when, it in CASES.items()] + [{"say": "Own."}])
    )
    folder.run("routes", "set", "gpt", "--to", "hosted/big")
    flags = (
        "--script",
        script,
        "--name=own",
        "--max-context=1024",
        "--kv-memory=64MiB",
        "--log-content=full",
    )
    with (
        providing() as provider,
        serve(
            *(
                "smollm2-135m",
                *flags,
                f"--upstream=hosted={provider.url}/v1",
                "--price=hosted/big=1000000,2000000",
            ),
            data_dir=folder.path,
            api_key=folder.key("--admin").secret,
        ) as server,
    ):

        def record(text, reply=None, key=None, **fields):
            provider.replies = [reply or completion()]
            return ok(chat(server, key, text, model="gpt", max_tokens=None, **fields))

        def compare(*flags):
            report = folder.json("compare", "--to=own", "--json", *flags)
            return report | {it["name"]: (it["value"], it["count"]) for it in report["measures"]}

        yield SimpleNamespace(folder=folder, provider=provider, server=server, record=record, compare=compare)


def record_cases(bench):
    for question, (reply, _, fields) in CASES.items():
        bench.record(question, reply, user=question[:6], **fields)


def test_each_measure_is_counted_where_it_applies(bench, tmp_path):
    record_cases(bench)
    bench.record("Q-same-text", CASES["Q-same-text"][0], user="erased")
    bench.record("Q-same-text", CASES["Q-same-text"][0], bench.folder.key("--log-content=redacted"))
    bench.record("Q-same-text", CASES["Q-same-text"][0], bench.folder.key("--log-content=none"))
    bench.record("word " * 2000)
    bench.folder.run("audit", "erase", "--subject=erased")
    num_sent = len(bench.provider.requests)

    report = bench.compare("--from=hosted/big", "--gpu-price=0.5", "--html", page := tmp_path / "report.html")
    assert len(bench.provider.requests) == num_sent
    assert (report["requests"], report["failed"], report["verdict"]) == (9, 1, "not_ready")
    assert report["skipped"] == {
        "erased": 1,
        "redacted": 1,
        "not_logged": 1,
        "unfinished": 0,
        "unsupported": 0,
    }
    assert report["agreement"] == (3 / 9, 9)
    assert (report["same_tool"], report["same_arguments"]) == ((2 / 4, 4), (1 / 4, 4))
    assert (report["valid"], report["same_fields"], report["closeness"]) == ((1, 5), (0.75, 2), (0.5, 3))
    # Twelve requests in a day, each of 11 and 7 tokens.
    assert (report["cost"]["from"]["value"], report["cost"]["to"]["value"]) == (30 * 12 * 25, 360)
    assert all(
        it["low"] <= it["value"] <= it["high"] for it in [*report["measures"], *report["latency_ms"].values()]
    )
    assert {"question": "Q-no-call", "from": 'sky({"city":"Rio"})', "to": "No."}.items() <= next(
        it for it in report["worst"] if it["question"] == "Q-no-call"
    ).items()
    assert len(report["worst"]) == 6 and report["worst"][-1]["score"] == 0.5
    assert "<script" not in page.read_text() and "&lt;script&gt;" in page.read_text()
    assert page.stat().st_mode & 0o077 == 0

    text = bench.folder.run("compare", "--from=hosted/big", "--to=own", "--limit=3").stdout
    assert "1 erased, 1 redacted" in text and "more requests than --limit" in text
    assert text.splitlines()[-1].startswith(
        "Not ready: own agrees with hosted/big on 33% of 3 requests (6% to 79%)"
    )

    # What the console shows, and the replays' own records, go with their subject.
    assert ok(bench.server.http.get("/admin/comparisons/latest"))["report"]["requests"] == 3
    assert bench.folder.json("audit", "erase", "--subject=Q-far-")["records"] == 3
    assert ok(bench.server.http.get("/admin/comparisons/latest"))["report"] is None
    assert not bench.folder.holds("Q-far-")


def test_a_judge_sees_both_orders_and_nothing_of_a_local_only_key(bench, tmp_path):
    def judge(prefers, *file):
        def answer(body):
            pair = json.loads(body["messages"][1]["content"])
            return completion(json.dumps({"better": prefers(pair)}))

        bench.provider.answer, bench.provider.requests = answer, []
        return bench.compare(*file, "--from=hosted/big", "--judge=referee")

    bench.record("Hi", key=(key := bench.folder.key()))
    bench.record("Bye")
    refused = bench.folder.run("compare", "--from=hosted/big", "--to=own", "--judge=hosted/big", status=1)
    assert "only through a route" in refused.stderr
    bench.folder.run("routes", "set", "referee", "--to=hosted/wise")

    fair = judge(lambda pair: "A" if pair["A"] == "Own." else "B")
    assert (fair["judge"], fair["agreement"]) == ((1, 2), (1, 2)) and len(bench.provider.requests) == 4
    biased = judge(lambda _: "A")
    assert (biased["judge"], biased["agreement"]) == ((0.5, 2), (0, 2))
    bench.folder.run("keys", "update", key.name, "--local-only")
    ok(chat(bench.server, bench.folder.key("--model=own"), "Hi there", model="own", max_tokens=None))
    bench.folder.run("dataset", "export", "all", "--out", out := tmp_path / "all.jsonl")
    for file in ([], [out]):
        assert judge(lambda _: "tie", *file)["judge"] == (0.5, 1)
        assert not any("Hi" in it.body["messages"][1]["content"] for it in bench.provider.requests)


def test_neither_a_trained_turn_nor_a_repeated_request_makes_a_model_ready(bench, tmp_path):
    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Own."}]
    for person in range(20):
        bench.record("", messages=[*greeting, {"role": "user", "content": f"Q{person}"}], user=f"p{person}")
    bench.folder.run("dataset", "export", "t", "--out", tmp_path / "t.jsonl", "--holdout=50%")
    held_out = tmp_path / "t.holdout.jsonl"
    assert bench.compare(held_out)["agreement"] == (0, len(rows(held_out)))
    held_out.write_text((json.dumps({"messages": greeting}) + "\n") * 40)
    report = bench.compare(held_out)
    assert (report["agreement"], report["verdict"]) == ((1, 40), "undecided")


def test_conversations_that_open_alike_can_make_a_model_ready_and_one_long_one_cannot(bench, tmp_path):
    def verdict(lines):
        def turns(questions):
            for question in questions:
                yield from ({"role": "user", "content": question}, {"role": "assistant", "content": "Own."})

        file = tmp_path / "lines.jsonl"
        file.write_text("\n".join(json.dumps({"messages": list(turns(line))}) for line in lines))
        report = bench.compare(file)
        return report["agreement"], report["verdict"]

    assert verdict(["Hi", f"Hi {person}"] for person in range(40)) == ((1, 80), "ready")
    assert verdict([[f"Hi {turn}" for turn in range(40)]]) == ((1, 40), "undecided")


def test_a_frequent_request_does_not_hide_how_the_others_go(bench, tmp_path):
    def line(question, answer):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return json.dumps({"messages": messages}) + "\n"

    distinct = [line(f"Hi {number}", "Own." if number < 48 else "Another.") for number in range(60)]
    (file := tmp_path / "lines.jsonl").write_text("".join(distinct) + line("Hi", "Own.") * 540)
    report = bench.compare(file)
    assert (report["agreement"], report["verdict"]) == ((0.98, 600), "undecided")


def test_a_file_is_compared_turn_by_turn_with_any_key(bench, pavio, tmp_path):
    asked = {"role": "user", "content": "Q-same-call"}
    called = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "sky", "arguments": {"city": "Rio"}}}],
    }
    rest = [
        {"role": "tool", "name": "sky", "content": "Q-same-text"},
        {"role": "assistant", "content": "Rain."},
    ]
    lines = [
        {"messages": [asked, called, *rest], "tools": TOOLS},
        {"messages": [{"role": "user", "content": "Olá"}]},
    ]
    (file := tmp_path / "saved.jsonl").write_bytes(
        ("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))).encode()
    )
    key, bench.provider.replies = bench.folder.key("--model=own,gpt"), [completion("Own.")]

    def run(*flags):
        command = [
            pavio,
            "compare",
            *flags,
            "--to=own",
            "--base-url",
            bench.server.base_url,
            "--api-key",
            key.secret,
        ]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert "line 3 ends without an assistant's answer" in run(file).stderr
    report = json.loads(run(file, "--from=gpt", "--json").stdout)
    assert (report["requests"], report["measures"][0]["value"], len(bench.provider.requests)) == (3, 2 / 3, 1)
    assert [it["id"] for it in report["worst"]] == ["line 1, turn 2"]
    assert "admin key" in run("--from=hosted/big").stderr
    file.write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n{"messages": [')
    assert "line 2: the body is not valid JSON" in run(file, "--from=gpt").stderr


def test_what_cannot_be_compared_is_refused_with_what_can(bench):
    bench.record("Hi")
    for flags, message in [
        (["--from=gpt", "--to=own"], "not a route's alias; those that did are: hosted/big"),
        (["--from=hosted/big", "--to=hosted/big"], "only on a local one"),
        (["--from=hosted/big", "--to=onw"], "`onw` is not served here"),
    ]:
        assert message in bench.folder.run("compare", *flags, status=1).stderr
    assert refusal(bench.server.http.post("/admin/comparisons?from=a&to=own&limit=0")) == (
        400,
        "invalid_value",
    )


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_dataset_has_whole_conversations_once_with_their_tools(bench, tmp_path):
    first = bench.record("Weather?", completion(calls=[("sky", '{"city":"Rio"}')]), tools=TOOLS)
    turns = [{"role": "user", "content": "Weather?"}, first["choices"][0]["message"]]
    turns.append({"role": "tool", "tool_call_id": "call_0", "content": "Sunny"})
    for _ in range(2):
        bench.record("", completion("It is sunny."), messages=turns, tools=TOOLS)
    cut = completion("It i")
    cut["choices"][0]["finish_reason"] = "length"
    bench.record("Cut", cut)
    bench.record("Broken", completion(calls=[("sky", '{"x": 1,,')]), tools=TOOLS)
    bench.record("Mine is 111.444.777-35", key=bench.folder.key("--log-content=redacted"))
    earlier = ok(respond(bench.server, model="own", max_output_tokens=None))
    ok(
        respond(
            bench.server,
            model="own",
            input="More",
            max_output_tokens=None,
            previous_response_id=earlier["id"],
        )
    )

    exported = bench.folder.run("dataset", "export", "all", "--out", out := tmp_path / "all.jsonl")
    assert (
        "1 redacted, 1 failed or cut off, 1 unsupported" in exported.stderr
        and "3 records repeat" in exported.stderr
    )
    made = {"id": "call_0", "type": "function", "function": {"name": "sky", "arguments": {"city": "Rio"}}}
    with_tools = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "content": "Sunny", "tool_call_id": "call_0", "name": "sky"},
        {"role": "assistant", "content": "It is sunny."},
    ]
    assert rows(out)[0] == {"messages": with_tools, "tools": TOOLS}
    assert [[it["content"] for it in row["messages"]] for row in rows(out)[1:]] == [
        ["Hi", "Own.", "More", "Own."]
    ]
    assert out.stat().st_mode & 0o077 == 0 and list(tmp_path.glob("*.jsonl")) == [out]

    bench.folder.run("dataset", "export", "hosted", "--out", out, "--model=hosted/big", "--redacted")
    assert [row["messages"][0]["content"] for row in rows(out)] == ["Weather?", "Mine is [CPF]"]
    assert (
        "not a route's alias"
        in bench.folder.run("dataset", "export", "x", "--out", out, "--model=gpt", status=1).stderr
    )
    assert len(rows(out)) == 2


def test_a_holdout_is_by_subject_and_an_erased_person_leaves_the_next_export(bench, tmp_path):
    def export():
        bench.folder.run(
            "dataset", "export", "tickets", "--out", out := tmp_path / "t.jsonl", "--holdout=30%"
        )
        sides = (rows(out), rows(tmp_path / "t.holdout.jsonl"))
        return [[row["messages"][0]["content"] for row in side] for side in sides]

    people = [f"p{it}" for it in range(30)]
    for person in people:
        for text in (f"{person} one", f"{person} two", "Everyone asks this"):
            bench.record(text, user=person)
    training, held_out = export()
    trained, held = ({text.split()[0] for text in side} for side in (training, held_out))
    assert trained | held == {*people, "Everyone"} and not trained & held and 3 <= len(held) <= 16
    assert (len(training), len(held_out)) == (2 * len(trained) - 1, 2 * len(held))
    assert bench.compare(tmp_path / "t.holdout.jsonl")["requests"] == len(held_out)

    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    bench.server.process.terminate()
    bench.server.process.wait()
    bench.folder.run("adapters", "add", "support", adapter, "--dataset=tickets")
    learnt, unseen, first = min(trained - {"Everyone"}), min(held), {"name": "tickets", "version": 1}
    receipt = bench.folder.json("audit", "erase", "--subject", learnt)
    assert receipt["datasets"] == [first | {"records": 3, "held_out_records": 0}]
    assert receipt["adapters"] == [{"name": "support", "version": 1, "dataset": first}]
    receipt = bench.folder.json("audit", "erase", "--subject", unseen)
    assert (receipt["datasets"], receipt["adapters"]) == ([first | {"records": 2, "held_out_records": 2}], [])

    without = lambda side: [text for text in side if text.split()[0] not in (learnt, unseen)]  # noqa: E731
    assert list(map(sorted, export())) == [sorted(without(training)), sorted(without(held_out))]
    assert [
        (it["version"], it["erased_records"]) for it in bench.folder.lines("dataset", "list", "--json")
    ] == [(1, 5), (2, 0)]


def test_a_receipt_names_an_adapter_whose_file_two_exports_wrote(bench, tmp_path):
    for person in ("ana", "bob"):
        bench.record("Hi", user=person)
        bench.folder.run("dataset", "export", "t", "--out", tmp_path / "t.jsonl")
    bench.server.process.terminate()
    bench.server.process.wait()
    (tmp_path / "adapter_config.json").write_text("{}")
    bench.folder.run("adapters", "add", "support", tmp_path, "--dataset=t@1")
    assert [it["name"] for it in bench.folder.json("audit", "erase", "--subject=bob")["adapters"]] == [
        "support"
    ]
