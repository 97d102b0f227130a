import json
import threading
from decimal import Decimal

import pytest
from scripted_model import calls, in_order, last_text, says


def questions(agent, count):
    return agent.write("items.jsonl", "".join(json.dumps({"question": f"q{n}"}) + "\n" for n in range(count)))


def test_500_items_survive_a_kill_and_are_asked_once(agent, model):
    path = questions(agent, 500)
    model.reply = lambda request: process.kill() if last_text(request) == "q250" else says(last_text(request))
    with agent.start("batch", path) as process:
        process.communicate(timeout=240)
    assert 250 < len(model.requests) < 500

    model.reply = lambda request: says(last_text(request))
    results = agent.lines("batch", path)
    assert [(result["id"], result["answer"]) for result in results] == [
        (f"{n + 1}", f"q{n}") for n in range(500)
    ]
    asked = len(model.requests)
    assert asked <= 500 + 8, "only the requests in flight are repeated"
    assert agent.lines("batch", path) == results and len(model.requests) == asked


def test_eight_items_run_at_a_time(agent, model):
    together, running, peaks = threading.Barrier(8, timeout=60), [], []

    def meet(_):
        running.append(1)
        peaks.append(len(running))
        together.wait()
        running.pop()
        return says("ok")

    model.reply = meet
    agent("batch", questions(agent, 24))
    assert max(peaks) == 8


def test_the_total_cap_holds_across_attempts(agent, model):
    batch = ("batch", questions(agent, 40), "--no-tools", "--max-reply-tokens", 10, "--max-total-cost")
    for _ in range(2):
        results = agent.lines(*batch, "0.003", status=4)
        assert Decimal("0.0025") < sum(Decimal(result["cost"]) for result in results) <= Decimal("0.003")
        assert {result["outcome"] for result in results} == {"answered", "max_cost"}
    agent(*batch, "1")
    assert len(model.requests) == 40


def test_a_bad_item_fails_alone_and_is_tried_again(agent, model):
    lines = [b'"same"', b"{broken", b'{"text": "x"}', b'"\xe9"', b"[1]", b'"refused"', b'"same"']
    path = agent.write("items.jsonl", b"\n".join(lines))
    model.reply = lambda request: 400 if last_text(request) == "refused" else says("ok")
    results = agent.lines("batch", path, status=1)
    causes = ["", "line 2", 'no field "question"', "UTF-8", "neither", "scripted failure", ""]
    for result, cause in zip(results, causes, strict=True):
        assert cause in result["error"] if cause else result["answer"] == "ok"

    model.reply, model.requests = lambda _: says("ok"), []
    agent.write("items.jsonl", '"new"\n"same"\n"refused"\n"same"\n')
    agent("batch", path)
    assert sorted(map(last_text, model.requests)) == ["new", "refused"]
    agent("batch", path, "--name", "again")
    assert len(model.requests) == 6


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,question\n1,"Olá, você"\n2,b;c\n'),
        ("a.CSV", '\ufeffID ; Pergunta;\r\n1;Olá, você;\r\n;;\r\n\r\n2;"b;c";\r\n'),
        ("a.csv", 'sep=;\nReport of May\n\nquestion;id\nOlá, você;1\n"b;c";2'),
        ("a.tsv", "id\tquestion\n1\tOlá, você\n2\tb;c\n"),
        ("a.csv", "Question\nOlá, você\nb;c\n"),
        ("a.txt", '\ufeff{"ID": 1, "Question": "Olá, você"}\r\n\r\n"b;c"'),
    ],
)
def test_files_as_people_save_them(agent, name, content):
    results = agent.lines("batch", agent.write(name, content))
    assert [(result["id"], result["answer"]) for result in results] == [("1", "Olá, você"), ("2", "b;c")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "name,text\na,b\n", 'no field "question" among "name", "text"'),
        ("a.csv", 'id,question\n1,"open\n2,b\n', "line 2 opens a quote"),
        ("a.csv", "id,question\n1,a,b\n", "line 2: it has 3 cells"),
        ("a.csv", "question\nOlá\n".encode("cp1252"), "CSV UTF-8"),
        ("a.csv", "question\nOlá\n".encode("utf-16"), "CSV UTF-8"),
        ("a.json", '[{"question": "a"}]', "JSON array"),
        ("a.jsonl", "\n", "holds no items"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(agent, model, name, content, cause):
    assert cause in agent("batch", agent.write(name, content), status=1).stderr
    assert model.requests == []


def test_a_prompt_takes_columns_or_documents(agent):
    table = agent.write("a.csv", "Nome;cidade;subject\n{cidade};Recife;ana\n")
    record = agent.record("batch", table, "--prompt", 'Is {nome} in {cidade}? {"yes": true}')
    assert (record["question"], record["subject"]) == ('Is {cidade} in Recife? {"yes": true}', "ana")

    for name, content in {"b.txt": "dois", "a/x.md": "um", ".hidden": "no", "c.pdf": b"%PDF\0\xff"}.items():
        agent.write(f"docs/{name}", content)
    results = agent.lines("batch", "docs", "--prompt", "Resuma.", status=1)
    answers = {result["id"]: result["answer"] for result in results}
    assert answers == {"a/x.md": "Resuma.\n\num", "b.txt": "Resuma.\n\ndois", "c.pdf": None}


def test_a_parked_item_is_approved_and_then_collected(agent, model):
    model.reply = in_order(calls("write_file", path="out.txt", content="x"), says("ok"))
    batch = ("batch", questions(agent, 1), "--allow-write")
    parked = agent.record(*batch, status=3)
    agent("approve", parked["run_id"], parked["pending"][0]["id"])
    assert (agent.record(*batch)["answer"], len(model.requests)) == ("ok", 2)
