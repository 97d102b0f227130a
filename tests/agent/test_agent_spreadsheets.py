"""A batch from a spreadsheet, and back into one."""

import csv
import io
import json

import pytest
from scripted_model import last_text

SHEET = "Pedido;Cliente;Pergunta;Answer;\r\n007;João;Preço “já”?;antiga;\r\n8;Zé;=1+1;;\r\n"


def rows(text, delimiter):
    assert text.startswith("\ufeff")
    return list(csv.reader(io.StringIO(text[1:]), delimiter=delimiter))


@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("cp1252", "windows-1252"), ("cp1252", "Latin1"), ("utf-16", "utf-16"), ("utf-8-sig", "windows-1252")],
)
def test_the_id_field_and_other_columns_reach_the_output(agent, saved_as, named):
    sheet = agent.write("a.csv", SHEET.encode(saved_as))
    first, second = agent.lines("batch", sheet, "--encoding", named, "--id-field", "pedido")
    assert (first["id"], first["answer"], second["id"]) == ("007", "Preço “já”?", "8")
    assert first["fields"] == {"Cliente": "João", "Pergunta": "Preço “já”?", "Answer": "antiga"}


def test_csv_comes_back_as_the_spreadsheet_wrote_it(agent):
    header, *items = rows(
        agent("batch", agent.write("a.csv", SHEET), "--id-field", "Pedido", "--csv").stdout, ";"
    )
    assert header == [
        "id",
        "Cliente",
        "Pergunta",
        "input_Answer",
        "answer",
        "outcome",
        "error",
        "cost",
        "run_id",
    ]
    assert [item[:-1] for item in items] == [
        ["'007", "João", "Preço “já”?", "antiga", "Preço “já”?", "answered", "", "0,00015"],
        ["8", "Zé", "'=1+1", "", "'=1+1", "answered", "", "0,00015"],
    ]


def test_no_cell_becomes_a_formula_or_loses_digits(agent):
    marked = ["=A1", " +5511999990000", "-2+3", "@SUM(A1)", "\t=A1", "89550312345678901234", "01310", "12e3"]
    marked += ["1-2", "3/4", "01/02/2026", "1:30"]
    plain = ["-5", "0", "0.25", "12,50", 'a "b",=c\nd']
    items = [{"question": "Go", "=cell": text} for text in marked + plain] + [{"question": "Go", "late": "x"}]
    path = agent.write("a.jsonl", "".join(json.dumps(item) + "\n" for item in items))
    header, *lines = rows(agent("batch", path, "--csv").stdout, ",")
    assert header[:4] == ["id", "question", "'=cell", "late"]
    assert [line[2] for line in lines] == [f"'{text}" for text in marked] + plain + [""]


def test_long_numbers_keep_their_digits(agent):
    ids = [89550312345678901234, 89550312345678901235]
    path = agent.write("a.jsonl", "".join(json.dumps({"id": n, "card": n}) + "\n" for n in ids))
    results = agent.lines("batch", path, "--prompt", "Check {card}")
    assert [(result["id"], result["answer"]) for result in results] == [(str(n), f"Check {n}") for n in ids]


def test_decimals_stay_as_written_and_half_an_emoji_is_no_obstacle(agent):
    lines = '{"id": 1.1, "v": 19.90}\n{"id": 1.10, "v": "vela \\ud83d \\ud83d\\udd6f \\\\ud83d"}\n'
    results = agent.lines("batch", agent.write("a.jsonl", lines), "--prompt", "{v}")
    assert [(result["id"], result["answer"]) for result in results] == [
        ("1.1", "19.90"),
        ("1.10", "vela \ufffd 🕯 \\ud83d"),
    ]


def test_a_blank_subject_fails_its_item(agent, model):
    batch = ("batch", agent.write("a.csv", "who,question\nana,One\n ,Two\n"), "--subject-field", "who")
    first, second = agent.lines(*batch, status=1)
    assert first["subject"] == "ana" and 'the field "who", is blank' in second["error"]
    assert second["fields"]["question"] == "Two" and list(map(last_text, model.requests)) == ["One"]
    assert [result["subject"] for result in agent.lines(*batch, "--subject", "shop")] == ["ana", "shop"]


def test_an_id_field_that_is_not_there_is_named(agent):
    stderr = agent("batch", agent.write("a.csv", SHEET), "--id-field", "order", status=1).stderr
    assert '--id-field is "order", but the fields are "Pedido"' in stderr
