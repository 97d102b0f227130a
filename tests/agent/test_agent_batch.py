import json
import signal
import threading
from decimal import Decimal

import pytest
from scripted_model import Model, calls, cut, in_order, last_text, says


def questions(agent, count):
    return agent.write("items.jsonl", "".join(json.dumps({"question": f"q{n}"}) + "\n" for n in range(count)))


def test_500_items_survive_a_kill_and_are_asked_once(agent, model):
    path = questions(agent, 500)
    model.reply = lambda request: process.kill() if len(model.requests) > 250 else says(last_text(request))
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
    # The model bills 100 input tokens, which no honest server could for a request of fewer bytes.
    flags = ("--no-tools", "--system", "x" * 100, "--max-reply-tokens", 10)
    batch = ("batch", questions(agent, 40), *flags, "--max-total-cost")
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
        ("a.csv", 'id,question\n1,"Ok?\n2,Second?\n3,"Third?"\n4,Fourth', "line 2 opens a quote"),
        ("a.csv", "id,question\n1,a,b\n", "line 2: it has 3 cells"),
        ("a.csv", "question\nOlá\n".encode("cp1252"), "--encoding windows-1252"),
        ("a.csv", "question\nOlá\n".encode("utf-16"), "CSV UTF-8"),
        ("a.json", '[{"question": "a"}]', "JSON array"),
        ("a.jsonl", "\n", "a.jsonl is empty"),
        ("a.jsonl", "", "a.jsonl is empty"),
        ("a.csv", "question\r\n", "a.csv is empty"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(agent, model, name, content, cause):
    assert cause in agent("batch", agent.write(name, content), status=1).stderr
    assert model.requests == []


def test_a_prompt_takes_columns_or_documents(agent):
    table = agent.write("a.csv", "Nome;cidade;subject\n{cidade};Recife;ana\n")
    record = agent.record(
        "batch", table, "--prompt", 'Is {nome} in {cidade}? {"yes": true}', "--subject-field", "Subject"
    )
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
    assert "run the batch" in agent("approve", parked["run_id"], parked["pending"][0]["id"]).stderr
    assert "run the batch" in agent("resume", parked["run_id"], status=1).stderr
    assert len(model.requests) == 1 and not (agent.folder / "out.txt").exists()
    assert agent.record(*batch, "--max-total-cost", "0.0002", status=4)["outcome"] == "max_cost"
    assert (agent.folder / "out.txt").read_text() == "x"
    assert (agent.record(*batch)["answer"], len(model.requests)) == ("ok", 2)


@pytest.mark.parametrize(
    ("name", "content", "prompt", "asked"),
    [
        ("a.csv", "subject,body\nHi,Text\n", "Sort.", ["Sort.\n\nsubject: Hi\nbody: Text"]),
        ("a.txt", "one, two\n\nthree\n", "Sort.", ["Sort.\n\none, two", "Sort.\n\nthree"]),
        ("a.txt", "a,b\n1,2\n", "Is {b}?", ["Is 2?"]),
        (
            "a.csv",
            "Feedback, December\nid;feedback\n1;Good, thanks\n",
            "Is {feedback}?",
            ["Is Good, thanks?"],
        ),
        ("a.csv", "Feedback, December\nid;text\n1;Good, thanks\n", "Sort.", ["Sort.\n\nGood, thanks"]),
        ("a.csv", "Feedback;\nid;text\n1;Good\n", "Sort.", ["Sort.\n\nGood"]),
        ("a.csv", "text\na, b\nc\n", "Sort.", ["Sort.\n\na, b", "Sort.\n\nc"]),
        ("a.csv", "text\na, b\nc, d\n", "Sort {text}", ["Sort a, b", "Sort c, d"]),
        ("a.csv", "Feedback,\n,\nid,text\n1,Good\n", "Sort.", ["Sort.\n\nGood"]),
        ("a.csv", "Feedback\nid,text\n1,Good\n", "Sort.", ["Sort.\n\nGood"]),
        ("a.csv", "Feedback\nid,feedback\n1,Good\n", "Is {feedback}?", ["Is Good?"]),
        ("a.csv", "Feedback\nDecember\nid;text\n1;Good\n", "Sort.", ["Sort.\n\nGood"]),
        ("a.csv", ",Feedback,\n,id,text\n,1,Good\n", "Sort.", ["Sort.\n\nGood"]),
        ("a.csv", "Feedback\nid,text,\n1,Good\n2,Bad\n", "Sort.", ["Sort.\n\nGood", "Sort.\n\nBad"]),
        ("a.csv", ",text\n0,Good\n1,Bad\n", "Sort.", ["Sort.\n\nGood", "Sort.\n\nBad"]),
        ("a.csv", "text\nGood; but slow\nBad; very\n", "{text}", ["Good; but slow", "Bad; very"]),
        ("a.txt", "a\nb\tc\nd\te\n", "Sort.", ["Sort.\n\na", "Sort.\n\nb\tc", "Sort.\n\nd\te"]),
        ("a.csv", ",,text\na,0,Good\na,1,Bad\n", "Sort.", ["Sort.\n\nGood", "Sort.\n\nBad"]),
        ("a.csv", "Sales;;\na;b;c\nx;;\n", "Sort.", ["Sort.\n\na: x\nb: \nc: "]),
        (
            "a.csv",
            "Sales;;\na;b;c\nAna;OR;1\nBob;ID;2\n",
            "Sort.",
            ["Sort.\n\na: Ana\nb: OR\nc: 1", "Sort.\n\na: Bob\nb: ID\nc: 2"],
        ),
        ("a.csv", "email\nName, email\na,email\n", "{email}", ["Name, email", "a,email"]),
        ("a.txt", "a\nb, c\nd, e\n", "Sort.", ["Sort.\n\na", "Sort.\n\nb, c", "Sort.\n\nd, e"]),
        ("a.csv", "id,tags\n1,a;b\n2,c;d\n", "Sort.", ["Sort.\n\na;b", "Sort.\n\nc;d"]),
        ("a.csv", 'id,text\n1,"a\n""b"""\n2,5" disk\n', "{text}", ['a\n"b"', '5" disk']),
        ("a.csv", "Preços\nitem,Preço (R$)\npão,2\n", "Is {Preço (R$)} fair?", ["Is 2 fair?"]),
    ],
)
def test_what_is_asked_of_each_item(agent, name, content, prompt, asked):
    results = agent.lines("batch", agent.write(name, content), "--prompt", prompt)
    assert [(result["question"], result["subject"]) for result in results] == [(text, None) for text in asked]


@pytest.mark.parametrize(
    "content",
    [
        "Feedback\nwho,text\nAna,Good\n",
        "Feedback\nwho;text\nAna;Good\n",
        "Sales\ntext,2023,2024\nGood,1,2\n",
        "Feedback\n,text\n0,Good\n",
        ",Feedback,\n,who,text\n,Ana,Good\n",
        "Feedback\nDecember\nwho;text\nAna;Good\n",
        "Feedback\ntext,who\nGood,Ana\nGood\n",
        "Feedback\nwho,text,note\nAna,Good\nBia,Good\nEva,Good,late\n",
        "Feedback;\ntext;kind\nGood;\nGood;\n",
        "text,\nGood,urgent\nGood,low\n",
    ],
)
def test_a_first_row_that_may_be_a_title_or_a_header_is_refused_unless_the_prompt_decides(agent, content):
    table = agent.write("a.csv", content)
    assert "may be a title" in agent("batch", table, "--prompt", "Sort.", status=1).stderr
    assert {it["question"] for it in agent.lines("batch", table, "--prompt", "Sort {text}")} == {"Sort Good"}


@pytest.mark.parametrize(
    "content", ["Address\nBoise, ID\nReno, NV\n", "Address\nReno,NV\nBoise,ID\nWaco,TX\n"]
)
def test_a_cell_that_reads_id_does_not_make_its_row_the_header(agent, content):
    table = agent.write("a.csv", content)
    assert "may be a title" in agent("batch", table, "--prompt", "Sort.", status=1).stderr


@pytest.mark.parametrize("flag", ["--id-field", "--subject-field"])
def test_a_named_id_or_subject_tells_the_header_from_a_title(agent, flag):
    table = agent.write("a.csv", "Relatório\nPedido;Texto\n7;bom\n8;ruim\n")
    results = agent.lines("batch", table, "--prompt", "Sort.", flag, "Pedido")
    assert [it["question"] for it in results] == ["Sort.\n\nbom", "Sort.\n\nruim"]


def test_the_columns_are_printed_and_the_subjects_must_be_among_them(agent):
    table = agent.write("a.csv", "who;question\nana;Hi\n")
    assert 'the columns are "who", "question"' in agent("batch", table).stderr
    assert '--subject-field is "user"' in agent("batch", table, "--subject-field", "user", status=1).stderr


def test_what_shapes_the_answers_makes_the_items_new(agent, model):
    def run_id(*flags, **options):
        return agent.record("batch", questions(agent, 1), *flags, **options)["run_id"]

    other = agent.write("other/a.txt", "").parent
    tool = "[agent.command_tools.a]\ndescription = 'A.'\nread_only = true\ncommand = ['{}']"
    changes = [(), ("--root", other), ("--writer-model", "w"), ("--no-tools",), ("--temperature", 0)]
    changes += [("--keep-last", 1), ("--summarise-over", 9), ("--allow-hidden",), ("--protocol", "native")]
    changes += [("--config", agent.write(f"{name}.toml", tool.format(name))) for name in ("true", "false")]
    ids = [run_id(*flags) for flags in changes]
    assert run_id("--model", "m", "--root", "other/..", "--base-url", f"{model.root}/v1/") == ids[0]
    assert run_id("--max-turns", 20, "--price", "1,1", "--api-key", "new", "--concurrency", 1) == ids[0]
    assert run_id("--no-tools", cwd=other) == ids[3]
    model.name = "another"
    assert len({*ids, run_id()}) == len(changes) + 1


def test_a_variable_in_a_tools_address_makes_the_items_new_and_a_renewed_token_does_not(agent, model):
    tool = '[agent.http_tools.a]\ndescription = "A."\nurl = "${SHOP}/a"\nheaders.Authorization = "${TOKEN}"'
    batch = ("batch", questions(agent, 1), "--config", agent.write("a.toml", tool))
    first, renewed, moved = (
        agent.record(*batch, env={"SHOP": f"{model.root}/{shop}", "TOKEN": token})["run_id"]
        for shop, token in [("staging", "old"), ("staging", "new"), ("live", "new")]
    )
    assert first == renewed != moved


def test_another_server_with_the_same_model_name_is_asked(agent, model):
    batch = ("batch", questions(agent, 1), "--model", "m")
    assert agent.record(*batch)["answer"] == "q0"
    with Model() as other:
        other.reply = lambda _: says("other")
        assert agent.record(*batch, "--base-url", f"{other.root}/v1")["answer"] == "other"
        other.shutdown()
    assert agent.record(*batch)["answer"] == "q0" and len(model.requests) == 1


def test_other_settings_repeat_a_side_effect_only_under_a_new_name(agent, model):
    model.reply = in_order(calls("write_file", path="out.txt", content="x"), says("ok"))
    batch = ("batch", questions(agent, 1), "--allow-write", "--allow", "write_file")
    first = agent.record(*batch)
    (agent.folder / "out.txt").unlink()
    assert f"show {first['run_id']}" in agent(*batch, "--model", "other", status=1).stderr
    agent(*batch, "--model", "other", "--dry-run")
    assert agent.record(*batch) == first and not (agent.folder / "out.txt").exists()
    agent(*batch, "--model", "other", "--name", "again")
    assert (agent.folder / "out.txt").exists()


def test_a_hung_item_holds_up_no_other_and_the_order_is_kept(agent, model):
    last_asked = threading.Event()

    def reply(request):
        question = last_text(request)
        if question == "q299":
            last_asked.set()
        # Long enough that the lines which wait leave memory for a file.
        return says(question.ljust(20_000, ".") if question != "q0" or last_asked.wait(120) else "held up")

    model.reply = reply
    results = agent.lines("batch", questions(agent, 300), "--no-tools", "--no-journal")
    assert [result["answer"].rstrip(".") for result in results] == [f"q{n}" for n in range(300)]


def test_ctrl_c_prints_the_command_that_resumes_without_its_key(agent, model):
    def interrupt(request):
        if last_text(request) != "Say q2":
            return says("first")
        process.send_signal(signal.SIGINT)
        process.wait(60)

    model.reply = interrupt
    batch = ("batch", questions(agent, 4), "--prompt", "Say {question}", "--concurrency", 1)
    with agent.start(*batch, "--api-key", "sk-1", env={"PAVIO_SYSTEM": "Don't chat."}) as process:
        stderr = process.communicate(timeout=60)[1]
    assert "sk-1" not in stderr and process.returncode == 130
    model.reply = lambda _: says("second")
    results = map(json.loads, agent.go_on(stderr, {"API_KEY": "sk-1"}).splitlines())
    assert [result["answer"] for result in results] == ["first", "first", "second", "second"]
    assert model.requests[-1]["headers"]["Authorization"] == "Bearer sk-1"


@pytest.mark.parametrize("cap", ["--max-total-cost", "--max-cost"])
def test_a_cap_without_a_price_starts_no_item(agent, model, cap):
    model.pricing = None
    result = agent("batch", questions(agent, 2), cap, "10.00", status=1)
    assert "no price is known for m" in result.stderr and (result.stdout, model.requests) == ("", [])
    agent("batch", questions(agent, 2))


def test_an_answer_that_the_total_cap_cut_is_asked_for_again(agent, model):
    model.reply = lambda request: cut("It") if request["max_tokens"] < 4096 else says("It is.")
    batch = ("batch", questions(agent, 1), "--no-tools", "--max-total-cost")
    for total in ("0.001", "0"):
        record = agent.record(*batch, total, status=4)
        assert (record["outcome"], record["answer"]) == ("max_cost", "It")
    assert agent.record(*batch, "1")["answer"] == "It is."


def test_a_request_that_a_kill_lost_counts_against_the_total(agent, model):
    batch = ("batch", questions(agent, 1), "--no-tools", "--max-total-cost", "0.01")
    model.reply = lambda _: process.kill()
    with agent.start(*batch) as process:
        process.communicate(timeout=240)
    assert Decimal("0.0099") < Decimal(agent.record(*batch, status=4)["cost"]) <= Decimal("0.01")
    assert len(model.requests) == 1


def test_a_spent_quota_stops_the_batch(agent, model):
    model.reply = lambda _: {"error": {"message": "no credit", "type": "insufficient_quota"}}
    path = questions(agent, 50)
    assert len(agent.lines("batch", path, status=1)) == 50 and len(model.requests) <= 8
    model.reply = lambda _: says("ok")
    agent("batch", path)
