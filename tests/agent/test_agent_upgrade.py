"""What release 0.1.0 stored opens whole. released_data.py had that release write it."""

import json
import shutil

import pytest
from released_data import FIXTURE, PLACE, QUESTIONS, REFUNDS, SERVER, copy, refund
from scripted_model import Model, last_text, says


@pytest.fixture
def agent(agent, model):
    shutil.rmtree(PLACE, ignore_errors=True)
    copy(FIXTURE, PLACE, SERVER, model.root)
    agent.folder, agent.env["PAVIO_DATA_DIR"] = PLACE / "work", str(PLACE / "data")
    yield agent
    shutil.rmtree(PLACE)


def shown():
    return json.loads((PLACE / "shown.json").read_text())


def refunds():
    return (PLACE / "work/refunds.log").read_text().split()


def test_every_run_shows_the_record_that_it_had(agent):
    for old in shown().values():
        new = agent.record("show", old["run_id"])
        assert [step["step"] for step in new.pop("steps")] == [step["step"] for step in old.pop("steps")]
        assert new == old


def test_unfinished_runs_go_on(agent, model):
    model.reply = lambda _: says("New.")
    assert agent("resume", shown()["failed in a fetch"]["run_id"]).stdout == "New.\n"
    assert last_text(model.requests[0]) == "What does console.log do?"

    parked = shown()["parked"]
    assert agent("approve", parked["run_id"], parked["pending"][0]["id"]).stdout == "New.\n"
    assert (agent.folder / "out.txt").read_text() == "olá"
    assert model.requests[1]["messages"][1]["reasoning_content"] == "I should save it."


def test_a_session_keeps_its_summary_and_its_messages(agent, model):
    agent("run", "Who?", "--session", "s", "--no-tools")
    summary, *rest = [message["content"] for message in model.requests[0]["messages"]]
    assert summary.endswith("The user is Ana.") and rest[::2] == [
        "Fact 4",
        "Fact 5",
        "Fact 6",
        "Fact 7",
        "Who?",
    ]


def test_a_half_done_batch_resumes_on_its_own_server_alone(agent, model):
    with Model() as other:
        answers = agent.lines(*QUESTIONS, "--base-url", f"{other.root}/v1")
        assert [result["answer"] for result in answers] == ["One", "Two"]
        other.shutdown()
    assert [result["answer"] for result in agent.lines(*QUESTIONS)] == ["Old.", "Two"]
    assert len(model.requests) == 1


def test_a_half_done_batch_repeats_no_side_effect(agent, model):
    model.reply = refund
    assert refunds() == ["1", "2"]
    done, interrupted, new = agent.lines(*REFUNDS, status=3)
    assert (done["id"], done["answer"], new["answer"]) == ("89550312345678901234", "Done.", "Done.")
    assert interrupted["pending"][0]["interrupted"] and refunds() == ["1", "2", "3"]


@pytest.mark.parametrize(
    "change", [("--base-url", "{root}/other"), ("--model", "newer"), ("--temperature", "1")]
)
def test_a_half_done_batch_with_side_effects_refuses_other_settings(agent, model, change):
    flag, value = change
    same_model = ("--model", "m") if flag != "--model" else ()
    stderr = agent(*REFUNDS, *same_model, flag, value.format(root=model.root), status=1).stderr
    assert "could repeat it" in stderr and "--name" in stderr
    assert (refunds(), model.requests) == (["1", "2"], [])
